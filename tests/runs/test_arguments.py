import re
import subprocess
import sys
from pathlib import Path

import pytest
import timm
import yaml
from safetensors.torch import save_file

from rgc_lightning.cli import arguments, main
from rgc_lightning.finetune import ImageClassifier
from rgc_lightning.runs.settings import PRESETS, flatten
from tests.photos import error_of, fit, metrics, photos

CONFIGS = Path(__file__).parents[2] / "configs"
COMMANDS = ["fit", "validate", "test", "predict", "export", "compare", "dashboard", "demo"]
# Prints "torch" and stops, at the moment when torch would be imported.
UNTIL_TORCH = """
import os, shlex, sys
from rgc_lightning.cli import main
sys.addaudithook(lambda event, args: event == "import" and args[0] == "torch" and (os.write(1, b"torch"), os._exit(0)))
for line in sys.argv[1:]:
    try:
        main(shlex.split(line))
    except SystemExit:
        pass
"""


def until_torch(*lines):
    command = [sys.executable, "-c", UNTIL_TORCH, *lines]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True).stdout


def output_of(capsys, *args, **classes):
    with pytest.raises(SystemExit) as stop:
        main([*map(str, args)], **classes)
    assert stop.value.code == 0
    return capsys.readouterr().out


def test_help_and_mistyped_flags_are_answered_without_torch():
    needs = {"predict": "--ckpt_path best --data.root x", "export": "--ckpt_path best --output x"}
    lines = [f"{name} {rest}" for name in COMMANDS for rest in ("--help", f"{needs.get(name, '')} --data.rot x")]
    printed = until_torch(*lines, "test --ckpt_path best --data.rot x", f"fit -c '{CONFIGS}/fcos.yaml' --model.mixup=1")
    assert printed.count("usage: rgc-lightning") == len(COMMANDS)
    assert printed.count("error: ") == len(COMMANDS) + 2
    assert "There is no flag --data.rot. Did you mean --data.root" in printed
    assert "Loading" not in printed
    assert not printed.endswith("torch")


@pytest.mark.parametrize("line", ["fit --data.root x", "predict --ckpt_path best --data.root x", "demo", "dashboard"])
def test_a_command_prints_something_before_it_imports_torch(line):
    assert until_torch(line) == "Loading PyTorch...\ntorch"


@pytest.mark.parametrize("config", ["rand", "fcos", "gated_softmax"])
def test_help_read_from_source_is_that_of_the_real_classes(config, capsys, monkeypatch):
    args = ["fit", "--config", CONFIGS / f"{config}.yaml", "--help"]
    from_source = output_of(capsys, *args)
    monkeypatch.setattr(arguments, "stub_class", arguments.pkgutil.resolve_name)
    assert from_source == output_of(capsys, *args)


def test_help_is_short(capsys):
    text = output_of(capsys, "fit", "--help")
    assert "--data.root" in text
    assert len(text.splitlines()) < 200
    # These fail if argparse renames the formatter's private methods that cli/help.py overrides.
    assert text.startswith("usage: rgc-lightning fit [--config FILE]")
    assert re.search(r"--trainer\.devices\s+How many devices to train on\. Default: 1\.\n", text)


class Tempered(ImageClassifier):
    def __init__(self, temperature: float = 2.0, **options):
        """A classifier with one more argument.

        Args:
            temperature: Divides the logits.
        """
        super().__init__(**options)


def test_a_subclass_has_its_own_flags_and_its_parents(capsys):
    flags = ["fit", "--model.temperature", 3, "--model.lr", 0.5, "--print_config"]
    given = flatten(yaml.safe_load(output_of(capsys, *flags, model_class=Tempered)))
    named = flatten(yaml.safe_load(output_of(capsys, *flags, "--model", f"{__name__}.Tempered")))
    assert given["model.temperature"] == named["model.temperature"] == 3
    assert given["model.lr"] == named["model.lr"] == 0.5
    assert {"--model.temperature", "--model.lr"} < set(output_of(capsys, "fit", "-h", model_class=Tempered).split())
    assert "no flag --model.temperature" in error_of(capsys, *flags)


def test_lightning_clis_syntax_for_callbacks_and_dictionaries():
    stop = ["--trainer.callbacks+=EarlyStopping", "--trainer.callbacks.monitor", "val/acc"]
    stop += ["--trainer.callbacks.patience=1", "--trainer.callbacks.mode=max"]
    folder = fit(photos("data"), *stop, "--model.backbone_args.drop_rate", 0.25, "--seed_everything", "true", epochs=9)
    assert metrics(folder)["final"]["step"] < 27
    config = yaml.safe_load((folder / "config.yaml").read_text())
    assert config["model"]["backbone_args"] == {"drop_rate": 0.25}
    assert config["seed_everything"] is not True


@pytest.mark.parametrize("name", ["rand", "paper"])
def test_a_preset_applies_where_it_stands_among_configs_and_flags(name, capsys):
    def settings(*args):
        return flatten(yaml.safe_load(output_of(capsys, "fit", *args, "--print_config")))

    Path("earlier.yaml").write_text(output_of(capsys, "fit", "--model.head_lr_multiplier", 3, "--print_config"))
    for flags in (["--config", CONFIGS / f"{name}.yaml"], ["--preset", name]):
        assert settings("--config", "earlier.yaml", *flags).items() >= PRESETS[name].items()
        assert settings(*flags, "--config", "earlier.yaml")["model.head_lr_multiplier"] == 3
    save_file(timm.create_model("test_resnet").state_dict(), "weights.safetensors")
    fit(photos("data"), "--config", CONFIGS / f"{name}.yaml", "--model.weights", "weights.safetensors")
    assert ("ridge 0.1," if name == "paper" else "(head x10)") in capsys.readouterr().out


def test_a_command_that_fails_ends_on_its_own_message():
    command = [sys.executable, "-m", "rgc_lightning", "predict", "--ckpt_path", "absent.ckpt", "--data.root", "x"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.stderr.splitlines()[-1].startswith("rgc-lightning: error: ")
