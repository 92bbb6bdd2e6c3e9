"""The `rgc-lightning` command. Each subcommand imports what it needs, so that `--help` is instant."""

import argparse
import gc
import importlib
import logging
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

_DEBUG = "RGC_LIGHTNING_DEBUG"
# Lightning's advice on things that are deliberate here.
_NEEDLESS_WARNINGS = (
    r".*does not have many workers",
    r".*module\(s\) in eval mode at the start of training",
    r".*is smaller than the logging interval",
    r"Total length of `list` across ranks is zero",
    r"Using `DistributedSampler` with the dataloaders",
    r"Be aware that when using `ckpt_path`",
    r".*isinstance\(treespec, LeafSpec\)",
    r".*is not supported by the model summary",
)


Classes = dict[str, Any]


class _Parser(argparse.ArgumentParser):
    def __init__(self, command: str, **settings: Any) -> None:
        super().__init__(f"rgc-lightning {command}", description=_COMMANDS[command][0], allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def _train(command: str, args: Sequence[str], classes: Classes) -> None:
    _import_libraries()
    import rgc_lightning.detection  # noqa: F401  # so that `--model ObjectDetector` needs no module's name
    from rgc_lightning.runs import FineTuneCLI

    FineTuneCLI(command, args, **classes).run()


def _predict(command: str, args: Sequence[str], classes: Classes) -> None:
    parser = _checkpoint_parser(command)
    parser.add_argument(
        "--data.root", dest="sources", metavar="PATH", nargs="+", required=True, help="files or folders"
    )
    parser.add_argument("--output", type=Path, default=Path("predictions.csv"), help="default: %(default)s")
    parser.add_argument("--top_k", type=int, help="a classifier's classes to give for each image; default: 3")
    parser.add_argument("--threshold", type=float, help="the least probability of a detector's boxes; default: 0.5")
    parser.add_argument("--draw", type=Path, metavar="FOLDER", help="where to save the images with a detector's boxes")
    parser.add_argument("--data.batch_size", dest="batch_size", type=int, help="default: 32, and 4 for a detector")
    parser.add_argument("--trainer.accelerator", dest="accelerator", choices=["auto", "cpu"], help="default: auto")
    parser.add_argument("--trainer.precision", dest="precision", help="such as 32-true; default: the fastest")
    options = vars(parser.parse_args(args))
    _import_libraries()
    from rgc_lightning.detection import ObjectDetector
    from rgc_lightning.detection import predict as detecting
    from rgc_lightning.devices import default_device
    from rgc_lightning.finetune import predict as classifying

    model = _load(options, classes).to("cpu" if options.pop("accelerator") == "cpu" else default_device())
    given = {name: value for name, value in options.items() if value is not None}
    is_detector = isinstance(model, ObjectDetector)
    if unsuited := sorted(given.keys() & ({"top_k"} if is_detector else {"threshold", "draw"})):
        raise ValueError(f"--{unsuited[0]} does not apply to the checkpoint's {type(model).__name__}.")
    if is_detector:
        detecting.predict_to_csv(model, drawings=given.pop("draw", None), **given)
    else:
        classifying.predict_to_csv(model, **given)


def _export(command: str, args: Sequence[str], classes: Classes) -> None:
    parser = _checkpoint_parser(command)
    parser.add_argument("--output", type=Path, required=True, help="the folder to write")
    parser.add_argument("--format", choices=["timm", "onnx", "both"], default="timm", help="default: %(default)s")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier export")
    options = vars(parser.parse_args(args))
    _import_libraries()
    from rgc_lightning.finetune import ImageClassifier
    from rgc_lightning.finetune.export import export

    if not isinstance(model := _load(options, classes), ImageClassifier):
        raise ValueError("`export` writes classifiers only. For a detector, use `predict` or `ObjectDetector.load`.")
    export(model, **options)


def _compare(command: str, args: Sequence[str], classes: Classes) -> None:
    parser = _Parser(command, epilog="Every option of `rgc-lightning fit` applies too, and to all arms alike.")
    parser.add_argument("--output", type=Path, help="the study's folder; give it again to continue. Default: a new one")
    parser.add_argument("--seeds", type=int, nargs="+", help="the seeds to run; default: 0 1 2, and 0 1 for the demo")
    parser.add_argument("--lrs", type=float, nargs="+", default=[], help="learning rates to choose from for each arm")
    parser.add_argument("--arms", nargs="+", choices=["rand", "rgc", "paper", "probe"], default=[], help="more arms")
    # Lists may also be written as LightningCLI writes them, "[0,1,2]".
    words = [part for before, arg in zip(["", *args], args, strict=False) for part in _items(before, arg)]
    options, fit_args = parser.parse_known_args(words)
    _import_libraries()
    from rgc_lightning.compare import compare, demo

    (demo if command == "demo" else compare)(fit_args, **vars(options), **classes)


def _items(before: str, arg: str) -> list[str]:
    lists = ("--seeds", "--lrs", "--arms")
    if before in lists or arg.startswith(tuple(f"{flag}=" for flag in lists)):
        return arg.translate(str.maketrans("[],=", "    ")).split()
    return [arg]


def _dashboard(command: str, args: Sequence[str], classes: Classes) -> None:
    parser = _Parser(command)
    parser.add_argument("--wandb", metavar="[ENTITY/]PROJECT", help="default: rgc-lightning, under your own entity")
    parser.add_argument("--detection", action="store_true", help="plot a detector's mAP in place of accuracy")
    options = parser.parse_args(args)
    _import_libraries()
    from rgc_lightning.compare.dashboard import save_dashboard
    from rgc_lightning.compare.measures import ACCURACY, MAP

    print(save_dashboard(options.wandb, MAP if options.detection else ACCURACY))


def _checkpoint_parser(command: str) -> _Parser:
    parser = _Parser(command)
    parser.add_argument("--ckpt_path", required=True, help='a checkpoint, a run\'s folder, "best" or "last"')
    parser.add_argument("--trainer.default_root_dir", dest="root", type=Path, help="where runs are; default: runs")
    return parser


def _load(options: dict[str, Any], classes: Classes) -> Any:
    """Return the model that `options` name, and take those options out."""
    from rgc_lightning.detection import ObjectDetector
    from rgc_lightning.finetune import ImageClassifier
    from rgc_lightning.runs.folder import BEST, DEFAULT_ROOT, find_checkpoint
    from rgc_lightning.training.checkpoints import kind_of, read_checkpoint

    path = find_checkpoint(options.pop("ckpt_path"), options.pop("root") or DEFAULT_ROOT, BEST)
    print(f"Checkpoint: {path}")
    built_in = ObjectDetector if kind_of(read_checkpoint(path)) == ObjectDetector.kind else ImageClassifier
    return classes.get("model_class", built_in).load(path)


def _import_libraries() -> None:
    """Import Lightning and timm, and quieten them."""
    if "lightning" not in sys.modules:
        # The collector would spend a third of a short command on the libraries' objects, which are never garbage.
        gc.disable()
        importlib.import_module("lightning")
        importlib.import_module("timm")
        gc.freeze()
        gc.enable()
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for name in ("torch.onnx", "transformers"):
        logging.getLogger(name).setLevel(logging.ERROR)
    for message in _NEEDLESS_WARNINGS:
        warnings.filterwarnings("ignore", message)


_COMMANDS: dict[str, tuple[str, Callable[[str, Sequence[str], Classes], None]]] = {
    "fit": ("Fine-tune a classifier on a folder or a CSV of images, or a detector on COCO JSON or VOC XML.", _train),
    "validate": ("Score a checkpoint on the validation split.", _train),
    "test": ("Score a checkpoint on the test split, and report its mistakes.", _train),
    "predict": ("Label image files or folders, or find the objects in them, into a CSV.", _predict),
    "export": ("Write a classifier's checkpoint for plain timm, or as ONNX.", _export),
    "compare": ("Train from a random head and from RGC on your data, and report which is better.", _compare),
    "dashboard": ("Save the RAND against RGC workspace to a W&B project.", _dashboard),
    "demo": ("Run compare on a bundled sample of Fashion-MNIST.", _compare),
}


def main(args: Sequence[str] | None = None, **classes: Any) -> None:
    """Run a command line. An error ends in one line, or in a traceback if RGC_LIGHTNING_DEBUG is set.

    `classes` may give a `model_class` and a `datamodule_class` to use in place of the built-in ones.
    """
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
