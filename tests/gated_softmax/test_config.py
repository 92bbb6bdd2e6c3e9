import json
from pathlib import Path

import pytest

from rgc_lightning.cli import main
from rgc_lightning.gated_softmax.classifier import GatedSoftmaxClassifier

CONFIG = Path(__file__).parents[2] / "configs" / "gated_softmax.yaml"
SMALL = "--data.dataset bars --model.in_features 36 --model.num_classes 2 --model.hidden 12 --trainer.max_epochs 6"
RECIPES = {
    "adamw": "--data.batch_size 8 --model.lr 0.3 --model.hidden_bias -4",
    "rbm-lbfgs": "--data.batch_size null --model.optimizer lbfgs --model.dropout 0 --model.weight_decay 0 "
    "--model.pretrain_steps 50 --model.hidden_bias -2 --trainer.precision 32-true",
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_config_runs_through_the_command(recipe, bars_root, monkeypatch, capsys):
    monkeypatch.chdir(bars_root)
    monkeypatch.setenv("RGC_LIGHTNING_DEBUG", "1")
    main(["fit", "--config", str(CONFIG), "--data.root", str(bars_root), *f"{SMALL} {RECIPES[recipe]}".split()])

    [best] = bars_root.glob("runs/*/best.ckpt")
    metrics = json.loads(best.with_name("metrics.json").read_text())
    assert metrics["final"]["val/acc"] > max(metrics["initial"]["val/acc"], 0.9)
    assert GatedSoftmaxClassifier.load_from_checkpoint(best, weights_only=True).initialized

    main(["test", "--ckpt_path", str(best)])
    assert "test/acc" in capsys.readouterr().out
