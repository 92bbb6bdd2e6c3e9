"""Run each page's code blocks in order, on tiny data and with nothing to download.

Benchmarks take hours, so their commands are only parsed. `make` and `pip` are what CI itself runs.
"""

import argparse
import functools
import importlib
import re
import runpy
import shlex
import shutil
import struct
import sys
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import timm
import torch
from torch.utils.data import DataLoader
from transformers import DistilBertConfig

import rgc_lightning
from rgc_lightning.cli import main
from tests.detectors import Detecting, batches, detector
from tests.photos import SMALL, photos
from tests.scenes import coco_folder, tiny_flags
from tests.toys import Toy, loader

PROJECT = Path(__file__).parents[1]
PAGES = [*sorted(PROJECT.glob("*.md")), *sorted(PROJECT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
# What a block asks for that needs a download or a GPU, and what stands in for it.
STAND_INS = {
    'create_model("resnet18", pretrained=True)': 'create_model("test_resnet")',
    '"resnet18"': '"test_resnet", pretrained=False, image_size=32',
    '"faster_rcnn"': '"faster_rcnn", "test_resnet", pretrained=False, fpn_channels=64, image_size=64',
    '"tu-resnet18"': '"tu-test_resnet", encoder_weights=None',
    'from_pretrained("distilbert-base-uncased", num_labels=77)': "from_config(tiny_encoder)",
    ".cuda()": "",
    'strategy="fsdp"': "",
}
PREFIXES = re.compile(r"^(\w+=\S+ |taskset -c \S+ )*")


def write_pixels():
    pixels, labels = np.random.default_rng(0).integers(0, 256, (24, 784), np.uint8), np.arange(24, dtype=np.uint8) % 2
    for folder in ("data/MNIST/raw", "rectangles"):
        Path(folder).mkdir(parents=True)
    for split, short in (("train", "train"), ("test", "t10k")):
        np.savetxt(f"rectangles/rectangles_{split}.amat", np.column_stack([pixels / 255, labels]))
        Path(f"data/MNIST/raw/{short}-images-idx3-ubyte").write_bytes(
            struct.pack(">4I", 2051, 24, 28, 28) + bytes(pixels)
        )
        Path(f"data/MNIST/raw/{short}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 2049, 24) + bytes(labels))


def shrinking_flags(args):
    line = " ".join(args)
    if args[0] not in ("solve", "fit", "compare", "demo") or "--ckpt_path" in args:
        return []
    if args[0] == "solve":
        return SMALL[2:] if "--model.weights" in args else SMALL  # a checkpoint brings its backbone
    flags = ["--seeds", "0", "--lrs", "0.001"] if args[0] != "fit" else []
    if "gated_softmax.yaml" in line:
        return ["--trainer.max_epochs=1", *(["--model.pretrain_steps=2"] if "pretrain" in line else [])]
    if found := re.search("detr|faster_rcnn|fcos|retinanet", line):
        return [*tiny_flags(found[0]), *flags]
    return [*SMALL, "--trainer.max_epochs=1", *flags]


class Parsed(Exception):
    pass


def parse_benchmark(module, args, monkeypatch):
    if not args:
        importlib.import_module(module)
        return
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser):
        raise Parsed(parse(parser))

    with monkeypatch.context() as patch:
        patch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
        patch.setattr(sys, "argv", [module, *args])
        patch.delitem(sys.modules, module, raising=False)
        with pytest.raises(Parsed):
            runpy.run_module(module, run_name="__main__")


def run_line(line, monkeypatch):
    match shlex.split(PREFIXES.sub("", line).replace("DATA/flowers102", "photos"), comments=True):
        case [] | ["make" | "pip" | "export" | ".ci/run", *_]:
            pass
        case ["rgc-lightning", "dashboard", *_]:
            pass  # it needs a server; tests/compare runs it against a stand-in
        case ["rgc-lightning", *args]:
            shutil.rmtree("study", ignore_errors=True)
            main([*args, *shrinking_flags(args)])
            for best in sorted(Path("runs").glob("*/best.ckpt"), key=lambda path: path.stat().st_mtime_ns)[-1:]:
                shutil.copy(best, ".")
        case ["python", "-m", module, *args]:
            parse_benchmark(module, args, monkeypatch)
        case _:
            pytest.fail(f"No rule runs this line: {line}")


def givens():
    """Return the names that the pages leave to the reader."""
    data = L.LightningDataModule()
    data.train_dataloader = loader
    names = {name: getattr(rgc_lightning, name) for name in rgc_lightning.__all__}
    names |= {"timm": timm, "Trainer": functools.partial(L.Trainer, max_epochs=1, accelerator="cpu")}
    names |= {"module": Detecting("fcos"), "detector": detector("fcos"), "loader": batches("fcos")}
    tokens, masks = torch.randint(8, (64, 4)), torch.randint(11, (8, 1, 1)).expand(-1, 32, 32)
    names["tiny_encoder"] = DistilBertConfig(vocab_size=8, dim=16, hidden_dim=16, n_layers=1, n_heads=2, num_labels=77)
    names["tokenized_batches"] = DataLoader([{"input_ids": each, "labels": each[0]} for each in tokens], 32)
    names["images_and_masks"] = loader(masks[:, None] + torch.randn(8, 3, 32, 32), masks)
    return names | {"model": Toy(), "datamodule": data, "MyModule": Forwarding, "train_loader": loader()}


class Forwarding(Toy):
    forward = Toy.logits


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_code_blocks_run(page, monkeypatch):
    monkeypatch.setenv("RGC_LIGHTNING_DEBUG", "1")
    Path("configs").symlink_to(PROJECT / "configs")
    photos("photos"), photos("new", each=1), coco_folder("cells"), write_pixels()
    names = givens()
    for language, code in BLOCK.findall(page.read_text()):
        assert language in ("python", "bash", "text"), f"Say which language this block is in:\n{code}"
        if language == "python":
            exec(functools.reduce(lambda text, pair: text.replace(*pair), STAND_INS.items(), code), names)
        for line in code.replace("\\\n", "").splitlines() if language == "bash" else ():
            run_line(line, monkeypatch)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
