"""What the benchmarks share: timing, and a results file that is saved as it grows."""

import argparse
import itertools
import json
import logging
import os
import platform
import time
import warnings
import zlib
from pathlib import Path

import torch

from rgc_lightning.devices import default_device, synchronize

RESULTS = Path(__file__).parent / "results"


def hardware():
    """Name this machine. Virtual machines of different generations share a CPU name, so its features count too."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().split("\n\n")[0].splitlines() if info.exists() else []
    cpu = {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
    features = [cpu.get(name) for name in ("cpu family", "model", "stepping", "cache size", "flags")]
    parts = [torch.cuda.get_device_name()] if torch.cuda.is_available() else []
    parts.append(f"{cpu.get('model name', platform.processor())} ({zlib.crc32(str(features).encode()):08x})")
    return ", ".join([*parts, f"{len(os.sched_getaffinity(0))} cores"])


def record(benchmark, case, folder=RESULTS, **figures):
    """Print `figures` and merge them into results/`benchmark`.json under this hardware."""
    path = folder / f"{benchmark}.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    rounded = {name: float(f"{value:.4g}") if isinstance(value, float) else value for name, value in figures.items()}
    results.setdefault(hardware(), {})[case] = rounded
    folder.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(results, indent=1) + "\n")
    print(f"{case}: {rounded}", flush=True)


def recorded(benchmark):
    """Return the cases that results/`benchmark`.json holds for this hardware."""
    path = RESULTS / f"{benchmark}.json"
    return json.loads(path.read_text()).get(hardware(), {}) if path.exists() else {}


def measured(benchmark, case, measure):
    """Return the figures that are recorded for `case`, from `measure()` if there are none yet."""
    if case not in recorded(benchmark):
        record(benchmark, case, **measure())
    return recorded(benchmark)[case]


def climb(ladder, start, score):
    """Return the value in `ladder` at which `score` stops rising, on the way from `start`."""
    best = start
    for values in (ladder[ladder.index(start) + 1 :], ladder[: ladder.index(start)][::-1]):
        for value in values:
            if score(value) <= score(best):
                break
            best = value
        if best != start:
            break
    return best


def data_folder(description):
    """Return the folder of data sets, from the command line."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, required=True)
    return parser.parse_args().data


def peak_megabytes():
    """Return this process's peak resident memory on Linux. `getrusage` would report its parent's if that is higher."""
    status = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) * 1024 / 1e6


def now():
    synchronize(default_device())
    return time.perf_counter()


def race(repeats=3, **contenders):
    """Run the contenders in turn, `repeats` times, and return each one's best seconds and last result."""
    seconds, results = {}, {}
    for _ in range(repeats):
        for name, contender in contenders.items():
            started = now()
            results[name] = contender()
            seconds[name] = min(seconds.get(name, float("inf")), now() - started)
    return seconds, results


def quiet_trainer(**settings):
    import lightning as L

    warnings.filterwarnings("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    off = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return L.Trainer(**{"devices": 1, "num_sanity_val_steps": 0, **off, **settings})


def epoch_seconds(module, data, epochs, **settings):
    """Return the seconds of the first epoch, from the call to `fit`, and of the fastest later one."""
    from lightning.pytorch.callbacks import LambdaCallback

    ends = []
    clock = LambdaCallback(on_train_epoch_end=lambda *_: ends.append(now()))
    trainer = quiet_trainer(max_epochs=epochs, callbacks=[clock], limit_val_batches=0, **settings)
    started = now()
    trainer.fit(module, data)
    return ends[0] - started, min(later - earlier for earlier, later in itertools.pairwise(ends))
