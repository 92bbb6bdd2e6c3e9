"""Write a checkpoint in forms that need none of this package."""

import json
import tempfile
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import torch
from timm.models import save_for_hf

from rgc_lightning.console import say
from rgc_lightning.finetune.classifier import ImageClassifier
from rgc_lightning.images.decoding import Decoding

ExportFormat = Literal["timm", "onnx", "both"]


def export(model: ImageClassifier, output: Path, format: ExportFormat | None = None, overwrite: bool = False) -> None:
    """Write config.json and model.safetensors for timm, model.onnx, or both into the folder `output`.

    The default is timm's format, or ONNX for a multi-depth model.
    """
    format = format or ("onnx" if model.hparams["multi_depth"] else "timm")
    targets = {"timm": ["config.json", "model.safetensors"], "onnx": ["model.onnx"]}
    formats = list(targets) if format == "both" else [format]
    if not overwrite and (taken := [name for each in formats for name in targets[each] if (output / name).exists()]):
        raise FileExistsError(f"{output / taken[0]} exists. Choose another --output, or pass --overwrite.")
    if "onnx" in formats and not find_spec("onnxscript"):
        raise ModuleNotFoundError("ONNX needs an extra: pip install onnx onnxscript")
    for setting, head in (("gated_hidden", "gated softmax"), ("multi_depth", "multi-depth")):
        if "timm" in formats and model.hparams[setting]:
            raise ValueError(f"timm has no {head} head, so it could not load this model. Use --format onnx.")
    model.to(memory_format=torch.contiguous_format)  # safetensors holds no other layout
    output.mkdir(parents=True, exist_ok=True)
    # An earlier export is replaced only once all of this one is written.
    with tempfile.TemporaryDirectory(prefix=".export-", dir=output) as partial:
        if "timm" in formats:
            described, preprocessing = {"label_names": model.label_names}, model.preprocessing.for_timm()
            save_for_hf(
                model.objective.folded_into(model.network),
                partial,
                described | _notes(model),
                safe_serialization=True,
                data_config=preprocessing,
            )
        if "onnx" in formats:
            _export_onnx(model, Path(partial, "model.onnx"))
        for path in Path(partial).iterdir():
            path.replace(output / path.name)
    if "timm" in formats:
        say(f'Wrote {output}. Load it with timm.create_model("local-dir:{output}", pretrained=True).')
    if "onnx" in formats:
        say(f"Wrote {output / 'model.onnx'}. Its metadata holds the labels and the preprocessing.")
    if pixel_range := _notes(model)["pixel_range"]:
        say("First scale each image's values from {:g} to {:g} into 0-255: see `pixel_range`.".format(*pixel_range))


def _notes(model: ImageClassifier) -> dict[str, Any]:
    """Return what users of an export need beside the labels and timm's preprocessing."""
    return {"task": model.task or "multiclass", "pixel_range": (model.decoding or Decoding()).pixel_range}


def _export_onnx(model: ImageClassifier, path: Path) -> None:
    size = model.preprocessing.size
    say("Converting to ONNX...")
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        warnings.filterwarnings("ignore", "While compiling, we found certain side effects")  # multi-depth hooks
        program = torch.onnx.export(
            torch.nn.Sequential(model.network, model.objective).eval(),
            (torch.zeros(2, 3, size, size),),  # a batch of one would be taken for a constant
            input_names=["images"],
            output_names=[model.objective.output_name],
            dynamic_shapes=({0: torch.export.Dim("batch", min=1)},),
            verbose=False,
        )
    assert program is not None
    metadata = {"labels": model.label_names, "preprocessing": model.preprocessing.for_timm(), **_notes(model)}
    program.model.metadata_props.update({name: json.dumps(value) for name, value in metadata.items()})
    program.save(path)
