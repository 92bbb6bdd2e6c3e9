"""Check results and speed on a GPU, with untrained backbones and generated images, so that nothing is downloaded.

make gpu-check              # writes benchmarks/results/gpu_check.json
make gpu-check DEVICE=cpu   # a miniature of the same code, whose timings mean nothing
"""

import argparse
import copy
import itertools
import re
import subprocess
import sys
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import timm
import torch
from PIL import Image
from torch import nn

from benchmarks import measuring, stock
from benchmarks.measuring import epoch_seconds, now, race
from rgc_lightning import init_head
from rgc_lightning.devices import best_precision
from rgc_lightning.finetune import ImageClassifier, ImageDataModule

AUTOCAST = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
CLASSES = 10


class Plan(NamedTuple):
    tests: str  # pytest's -k
    speedups: dict[str, float]  # the target of each backbone, as a multiple of the stock script's speed
    image_size: int
    batch_size: int
    images: int  # in an epoch
    pass_batches: int
    solve: tuple[int, int, int]  # rows, width, classes


PLANS = {
    "cuda": Plan(
        tests="",
        speedups={"resnet18": 3, "resnet50": 2, "vit_small_patch16_224": 2},
        image_size=224,
        batch_size=64,
        images=6400,
        pass_batches=600,
        solve=(1_280_000, 2048, 1000),
    ),
    "cpu": Plan(
        tests="test_statistics_are_the_cpus",
        speedups={"test_resnet": 1},
        image_size=32,
        batch_size=10,
        images=20,
        pass_batches=4,
        solve=(2000, 16, 10),
    ),
}


def tests(plan, device, record):
    options = ["--device", device.type, "-k", plan.tests, "-q", "-rfEs", "--tb=short"]
    command = [sys.executable, "-m", "pytest", "tests/accelerator", *options]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=False)
    print(output := done.stdout + done.stderr)
    failed = re.findall(r"^(?:FAILED|ERROR) (\S+)", output, re.MULTILINE)
    summary = (done.stdout or done.stderr).splitlines()[-1]
    record("tests", summary=summary, failed=failed, correct=done.returncode == 0)


def head(plan, device, record):
    """The default head of the first backbone in fp32, on the device and on the CPU."""
    on_cpu = untrained(next(iter(plan.speedups)), plan.image_size, num_classes=CLASSES)
    on_device = copy.deepcopy(on_cpu).to(device)
    batches = random_batches(4 * CLASSES, (3, 32, 32), CLASSES, 8, "cpu")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for model in (on_cpu, on_device):
            solve_head(model, batches)
    expected, found = (model.get_classifier().weight.detach().cpu() for model in (on_cpu, on_device))
    error = float((found - expected).norm() / expected.norm())
    record("head against the CPU's", relative_error=error, correct=error < 0.01)


def solve(plan, device, record):
    """All of `init_head` on features that are on the device already. They repeat after 64 batches, to fit any GPU."""
    rows, width, classes = plan.solve
    size = min(4000, rows)
    batches = list(itertools.islice(itertools.cycle(random_batches(size, (width,), classes, 64, device)), rows // size))

    def whole():
        solve_head(nn.Linear(width, classes, device=device), batches)

    seconds = race(whole=whole)[0]["whole"]
    record(
        f"statistics and solve, {rows} x {width}, {classes} classes", seconds=seconds, target=1.5, met=seconds <= 1.5
    )


def feature_pass(plan, device, record):
    """All of `init_head`, the solve included, over a forward loop in the same mode and precision."""
    shape, dtype = (3, plan.image_size, plan.image_size), AUTOCAST.get(best_precision(device))
    distinct = random_batches(plan.batch_size, shape, CLASSES, 8, device)
    distinct = [(images.contiguous(memory_format=torch.channels_last), labels) for images, labels in distinct]
    batches = list(itertools.islice(itertools.cycle(distinct), plan.pass_batches))
    for backbone in plan.speedups:
        model = untrained(backbone, plan.image_size, num_classes=CLASSES).to(device)

        @torch.no_grad()
        def bare():
            for images, _ in batches:
                model(images)

        ours = partial(solve_head, model, batches)
        with torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False):
            seconds, _ = race(repeats=2, bare=bare, ours=ours)
        ratio = seconds["ours"] / seconds["bare"]
        record(f"feature pass, {backbone}", bare_seconds=seconds["bare"], ratio=ratio, target=1.1, met=ratio <= 1.1)


def training(plan, device, record):
    """Images a second in the fastest of three epochs, and in the first, which includes our decoding."""
    size, settings = plan.image_size, {"precision": best_precision(device), "accelerator": device.type}
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(stock, "pretrained", untrained):
        root = write_jpegs(Path(folder, "images"), plan.images)
        for backbone, target in plan.speedups.items():
            ours = ImageClassifier(backbone, CLASSES, image_size=size, pretrained=False)
            data = ImageDataModule(root, size, plan.batch_size, val_fraction=0, cache_dir=Path(folder, backbone))
            our_first, our_best = epoch_seconds(ours, data, 3, **settings)
            theirs = stock.StockClassifier(backbone, CLASSES, size)
            crops = {"scale": (data.min_crop_area, 1.0)}
            loader = stock.stock_loader(root, theirs.model, size, plan.batch_size, train=True, **crops)
            first, best = epoch_seconds(theirs, loader, 3, **settings)
            speeds = {"ours": plan.images / our_best, "stock": plan.images / best}
            ratios = {"first_epoch_ratio": first / our_first, "ratio": best / our_best}
            record(f"training, {backbone}", **speeds, **ratios, target=target, met=ratios["ratio"] >= target)


def solve_head(model, batches):
    report = init_head(model, batches, max_samples=None, overwrite=True, verbose=False)
    if report.status != "solved":
        raise RuntimeError(str(report))


def untrained(backbone, size, **arguments):
    return timm.create_model(backbone, **arguments).to(memory_format=torch.channels_last)


def random_batches(size, shape, classes, count, device):
    """Return batches of noise around a mean for each class."""
    means = 0.2 * torch.randn(classes, *shape, device=device)
    labels = torch.randint(classes, (count, size), device=device)
    return [(means[each] + torch.randn(size, *shape, device=device), each) for each in labels]


def write_jpegs(root, count):
    """Write 500 x 375 crops of one texture, smooth enough to be as large as photos, at about 70 kB."""
    coarse = np.random.default_rng(0).integers(256, size=(400, 400, 3), dtype=np.uint8)
    texture = Image.fromarray(coarse).resize((2400, 2400), Image.Resampling.BICUBIC)

    def write(number):
        left, top = np.random.default_rng(number).integers(1900, size=2).tolist()
        (folder := root / str(number % CLASSES)).mkdir(parents=True, exist_ok=True)
        texture.crop((left, top, left + 500, top + 375)).save(folder / f"{number}.jpg", quality=90)

    with ThreadPoolExecutor() as pool:
        list(pool.map(write, range(count)))
    return root


def main(args=None):
    parts = {part.__name__: part for part in (tests, head, solve, feature_pass, training)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=PLANS, default="cuda")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--output", type=Path, help="the results' folder; for the miniature, a temporary one")
    options = parser.parse_args(args)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device. DEVICE=cpu runs the miniature.")
    folder = options.output or (measuring.RESULTS if options.device == "cuda" else Path(tempfile.mkdtemp()))
    device, started, wrong = torch.device(options.device), now(), []

    def record(case, **figures):
        measuring.record("gpu_check", case, folder=folder, **figures)
        if figures.get("correct") is False:
            wrong.append(case)

    torch.backends.cudnn.benchmark = True  # as `fit` does, and for the stock script too
    for name in options.only:
        torch.manual_seed(0)
        try:
            parts[name](PLANS[options.device], device, record)
        except Exception as error:  # time on a GPU is scarce, so the other parts still run
            traceback.print_exc()
            record(name, error=repr(error), correct=False)
    versions = {"torch": str(torch.__version__), "timm": timm.__version__, "precision": best_precision(device)}
    record("run", **versions, seconds=now() - started)
    print(f"Wrote {folder / 'gpu_check.json'}.")
    sys.exit(f"Failed: {', '.join(wrong)}." if wrong else 0)


if __name__ == "__main__":
    main()
