"""The `rgc-lightning` command. It only parses, and imports torch after that, so that `--help` answers at once."""

import argparse
import io
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import yaml

from rgc_lightning.cli.arguments import parse
from rgc_lightning.cli.startup import import_libraries
from rgc_lightning.compare.arms import ARMS
from rgc_lightning.runs.schema import Classes

_DEBUG = "RGC_LIGHTNING_DEBUG"


class _Parser(argparse.ArgumentParser):
    """Leaves out the options that are not given, so that each default stands only in the function that takes it."""

    def __init__(self, command: str, epilog: str | None = None) -> None:
        described: dict[str, Any] = {"description": _COMMANDS[command][0], "epilog": epilog}
        super().__init__(
            f"rgc-lightning {command}", allow_abbrev=False, argument_default=argparse.SUPPRESS, **described
        )

    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def _run(command: str, args: Sequence[str], classes: Classes) -> None:
    if command == "solve" and any(arg.endswith(("ObjectDetector", "GatedSoftmaxClassifier")) for arg in args):
        raise ValueError("`solve` makes an image classifier. For another model, use `fit --trainer.max_epochs 0`.")
    settings = parse(command, ["--preset", "solve", *args] if command == "solve" else args, classes)
    from rgc_lightning.runs.run import Run

    Run(settings, "fit" if command == "solve" else command, **classes).execute()


def _use_checkpoint(command: str, args: Sequence[str], classes: Classes) -> None:
    parser = _Parser(command)
    add = parser.add_argument
    add("--ckpt_path", required=True, help='a checkpoint, a run\'s folder, "best" or "last"')
    add("--trainer.default_root_dir", dest="root", help="where runs are; default: runs")
    if command == "predict":
        add("--data.root", dest="sources", metavar="PATH", nargs="+", required=True, help="files or folders")
        add("--output", type=Path, default=Path("predictions.csv"), help="default: %(default)s")
        add("--top_k", type=int, help="a classifier's classes to give for each image; default: 3")
        add("--threshold", type=float, help="the least probability of a box, or of one of several labels; default: 0.5")
        add("--draw", type=Path, metavar="FOLDER", help="where to save the images with a detector's boxes")
        add("--data.batch_size", dest="batch_size", type=int, help="default: 32, and 4 for a detector")
        add("--trainer.accelerator", dest="accelerator", help="such as cpu or gpu; default: auto")
        add("--trainer.devices", dest="devices", type=yaml.safe_load, help='which GPU, as in "[1]"; default: the first')
        add("--trainer.precision", dest="precision", help="such as 32-true; default: the fastest")
    else:
        add("--output", type=Path, required=True, help="the folder to write")
        add("--format", choices=["timm", "onnx", "both"], help="default: timm, and onnx for a multi-depth model")
        add("--overwrite", action="store_true", help="replace an earlier export")
    options = vars(parser.parse_args(args))
    import_libraries()
    from rgc_lightning.runs import inference

    model = inference.load_model(options.pop("ckpt_path"), options.pop("root", None), classes.get("model_class"))
    getattr(inference, command)(model, **options)


def _compare(command: str, args: Sequence[str], classes: Classes) -> None:
    parser = _Parser(command, epilog="Every option of `rgc-lightning fit` applies too, and to all arms alike.")
    add = parser.add_argument
    add("--output", type=Path, help="the study's folder; give it again to continue. Default: a new one")
    add("--seeds", type=int, nargs="+", help="the seeds to run; default: 0 1 2 3 4")
    add("--lrs", type=float, nargs="+", help="learning rates for each arm to try, in place of its three settings")
    add("--arms", nargs="+", choices=list(ARMS), help="more arms than rand, rgc and multi_depth")
    words = [part for before, arg in zip(["", *args], args, strict=False) for part in _split_list(before, arg)]
    options, fit_args = parser.parse_known_args(words)
    if command == "demo" and any(arg.startswith("--data.root") for arg in fit_args):
        raise ValueError("The demo runs on its own sample. For your data, use `rgc-lightning compare`.")
    settings = parse("fit", fit_args, classes, {"data.root": "the sample"} if command == "demo" else {})
    from rgc_lightning.compare.demo import demo
    from rgc_lightning.compare.study import compare

    (demo if command == "demo" else compare)(settings, **vars(options), **classes)


def _split_list(before: str, arg: str) -> list[str]:
    """Let a study's lists be written as LightningCLI writes them too, "[0,1,2]"."""
    lists = ("--seeds", "--lrs", "--arms")
    if before in lists or arg.startswith(tuple(f"{flag}=" for flag in lists)):
        return arg.translate(str.maketrans("[],=", "    ")).split()
    return [arg]


def _dashboard(command: str, args: Sequence[str], classes: Classes) -> None:
    parser = _Parser(command)
    add = parser.add_argument
    add("--wandb", dest="project", metavar="[ENTITY/]PROJECT", help="default: rgc-lightning, under your own entity")
    add("--study", type=Path, metavar="FOLDER", help="show only this study; default: all, each apart from the others")
    add("--detection", action="store_true", help="without --study, plot a detector's mAP in place of accuracy")
    options = vars(parser.parse_args(args))
    import_libraries(announce=False)
    from rgc_lightning.compare.dashboard import save_dashboard

    print(save_dashboard(**options))


_COMMANDS: dict[str, tuple[str, Callable[[str, Sequence[str], Classes], None]]] = {
    "solve": ("Make a classifier from one pass over a folder or a CSV of images, with no training.", _run),
    "fit": ("Fine-tune a classifier on a folder or a CSV of images, or a detector on COCO JSON or VOC XML.", _run),
    "validate": ("Score a checkpoint on the validation split.", _run),
    "test": ("Score a checkpoint on the test split, and report its mistakes.", _run),
    "predict": ("Label image files or folders, or find the objects in them, into a CSV.", _use_checkpoint),
    "export": ("Write a classifier's checkpoint for plain timm, or as ONNX.", _use_checkpoint),
    "compare": ("Train from a random head and from RGC on your data, and report which is better.", _compare),
    "dashboard": ("Save the RAND against RGC workspace to a W&B project.", _dashboard),
    "demo": ("Run compare on a bundled sample of Fashion-MNIST.", _compare),
}


def main(args: Sequence[str] | None = None, **classes: Any) -> None:
    """Run a command line. An error ends in one line, or in a traceback if RGC_LIGHTNING_DEBUG is set.

    `classes` may give a `model_class` and a `datamodule_class` to use in place of the built-in ones.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the console cannot show must not end a run
    command, *rest = list(sys.argv[1:] if args is None else args) or ["--help"]
    if command in ("-h", "--help"):
        listing = "\n".join(f"  {name:<11}{summary}" for name, (summary, _) in _COMMANDS.items())
        print(f"usage: rgc-lightning COMMAND [--help] [options]\n\n{listing}")
        return
    try:
        if command not in _COMMANDS:
            raise ValueError(f"There is no command {command!r}. Choose from {', '.join(_COMMANDS)}.")
        _COMMANDS[command][1](command, rest, classes)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        if os.environ.get(_DEBUG):
            raise
        message = " ".join(str(error).split())
        if not isinstance(error, ValueError | OSError | ImportError | argparse.ArgumentError):
            message = f"{type(error).__name__}: {message} (set {_DEBUG}=1 for the traceback)"
        print(f"rgc-lightning: error: {message}", file=sys.stderr)
        sys.exit(1)
