"""The scan of many small images (listing, digests, search for copies, split and cache) against only decoding them.

    python -m benchmarks.scan --images 25000 100000

Each contender runs in a process of its own, and its best of three counts. CPU seconds count all of its threads.
"""

import argparse
import contextlib
import io
import multiprocessing
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import timm
from PIL import Image

from benchmarks.measuring import record
from rgc_lightning.finetune import ImageDataModule

SIZE, CLASSES, COPY_EVERY = 64, 100, 20


def write_images(root, count):
    """Write JPEGs of 64 px. One in twenty is a smaller copy of the one before."""
    random = np.random.default_rng(0)
    for number in range(count):
        folder = root / str(number * CLASSES // count)
        folder.mkdir(parents=True, exist_ok=True)
        if number % COPY_EVERY != 1:
            image = Image.fromarray(random.integers(0, 256, (12, 12, 3), np.uint8)).resize((SIZE, SIZE))
            image.save(folder / f"{number}.jpg", quality=90)
        else:
            image.resize((48, 48)).save(folder / f"{number - 1}.copy.jpg", quality=80)


def decode(root, cache):
    """Open each file with Pillow and take timm's evaluation crop, in a plain loop that keeps nothing."""
    transform = timm.data.create_transform(SIZE, interpolation="bicubic", normalize=False)
    for path in root.glob("*/*.jpg"):
        with Image.open(path) as image:
            transform(image.convert("RGB"))
    return {}


def scan(root, cache):
    data = ImageDataModule(root, SIZE, cache_dir=cache)
    with contextlib.redirect_stdout(io.StringIO()):
        data.prepare_data()
    data.state_dict()
    splits = {sample.path: sample.split for sample in data.samples}
    copies = [path for path in splits if ".copy" in path]
    return {"copies_split_apart": sum(splits[path] != splits[path.replace(".copy", "")] for path in copies)}


def private_megabytes():
    """Return the memory that is the process's own. Pages of the mapped cache are the system's to drop."""
    status = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in status if line.startswith("RssAnon")) * 1024 / 1e6


def measured(job, *arguments):
    sizes, cpu, wall = [private_megabytes()], time.process_time(), time.perf_counter()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(job, *arguments)
        while wait([running], 0.1).not_done:
            sizes.append(private_megabytes())
    seconds = {"cpu_seconds": time.process_time() - cpu, "seconds": time.perf_counter() - wall}
    return seconds | {"megabytes": max(sizes) - sizes[0]} | running.result()


def run(count, folder, repeats=3):
    write_images(folder / "images", count)
    best = {}
    for _ in range(repeats):
        shutil.rmtree(folder / "cache", ignore_errors=True)
        for name, job in (("decode", decode), ("scan", scan), ("second_scan", scan)):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                found = pool.submit(measured, job, folder / "images", folder / "cache").result()
            best[name] = min(best.get(name, found), found, key=lambda each: each["cpu_seconds"])
    figures = {f"{name}_{key}": value for name, found in best.items() for key, value in found.items()}
    record("scan", f"{count} images", ratio=figures["scan_cpu_seconds"] / figures["decode_cpu_seconds"], **figures)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, nargs="+", default=[25_000, 100_000])
    for count in parser.parse_args().images:
        with tempfile.TemporaryDirectory() as folder:
            run(count, Path(folder))
