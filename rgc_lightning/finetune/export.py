"""Write a checkpoint in forms that need none of this package."""

import json
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import torch
from timm.models import save_for_hf

from rgc_lightning.finetune.classifier import ImageClassifier
from rgc_lightning.output.console import say

ExportFormat = Literal["timm", "onnx", "both"]


def export(model: ImageClassifier, output: Path, format: ExportFormat = "timm", overwrite: bool = False) -> None:
    """Write config.json and model.safetensors for timm, model.onnx, or both into the folder `output`."""
    targets = {"timm": ["config.json", "model.safetensors"], "onnx": ["model.onnx"]}
    formats = list(targets) if format == "both" else [format]
    if not overwrite and (taken := [name for each in formats for name in targets[each] if (output / name).exists()]):
        raise FileExistsError(f"{output / taken[0]} exists. Choose another --output, or pass --overwrite.")
    if "onnx" in formats and not find_spec("onnxscript"):
        raise ModuleNotFoundError("ONNX needs an extra: pip install onnx onnxscript")
    if "timm" in formats and model.hparams["gated_hidden"]:
        raise ValueError("timm has no gated softmax head, so it could not load this model. Use --format onnx.")
    model.to(memory_format=torch.contiguous_format)  # safetensors holds no other layout
    output.mkdir(parents=True, exist_ok=True)
    if "timm" in formats:
        labels, preprocessing = {"label_names": model.label_names}, model.preprocessing.for_timm()
        save_for_hf(model.network, str(output), labels, safe_serialization=True, data_config=preprocessing)
        say(f'Load it with timm.create_model("local-dir:{output}", pretrained=True).')
    if "onnx" in formats:
        _export_onnx(model, output / "model.onnx")
        say(f"Wrote {output / 'model.onnx'}. Its metadata holds the labels and the preprocessing.")


def _export_onnx(model: ImageClassifier, path: Path) -> None:
    size = model.preprocessing.size
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        program = torch.onnx.export(
            model.network,
            (torch.zeros(2, 3, size, size),),  # a batch of one would be taken for a constant
            input_names=["images"],
            output_names=["logits"],
            dynamic_shapes=({0: torch.export.Dim("batch", min=1)},),
            verbose=False,
        )
    assert program is not None
    program.model.metadata_props["labels"] = json.dumps(model.label_names)
    program.model.metadata_props["preprocessing"] = json.dumps(model.preprocessing.for_timm())
    program.save(path)
