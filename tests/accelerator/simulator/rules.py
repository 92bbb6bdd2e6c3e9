"""What a real accelerator refuses, and what makes the host wait for it."""

import os
import re
import sys
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import torch
import torchgen
import yaml

rules = SimpleNamespace(is_mps=False, waits=None)

# CUDA's kernels for these read a value or a size back to the host.
_WAITING = re.compile(
    r"_local_scalar_dense|equal|nonzero|masked_select|_?unique.*|bincount|repeat_interleave|nms"
    r"|_?linalg_(eigh|eig|eigvals|svd|lstsq)"
)
_INTERNALS = tuple(f"{Path(file).parent}{os.sep}" for file in (__file__, torch.__file__))


@contextmanager
def recorded_waits():
    """Yield a list that gains the Python line of each wait."""
    rules.waits = []
    try:
        yield rules.waits
    finally:
        rules.waits = None


def check_call(op, name, args, kwargs):
    if rules.is_mps and op.name() in _without_mps_kernel():
        raise NotImplementedError(f"MPS has no kernel for {op.name()}.")
    if name == "copy_":
        _check_copy(*args)
        return
    if name in ("index", "_index_put_impl_") and not args[0].is_cpu:
        _check_indices(*args)
        args = args[:1] + args[2:]
    for position, argument in enumerate(leaves([*args, *kwargs.values()])):
        if isinstance(argument, torch.Generator):
            raise RuntimeError(f"{op} on the device was given a CPU generator.")
        # A CPU tensor of no dimensions passes as a number, unless it is the one written to.
        is_written = position == 0 and name.endswith("_")
        if isinstance(argument, torch.Tensor) and argument.is_cpu and (argument.ndim or is_written):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got one on the CPU.")
    if _WAITING.fullmatch(name):
        _wait(name)


def checked_result(tensor):
    if rules.is_mps and tensor.dtype == torch.float64:
        raise TypeError("MPS has no float64.")
    return tensor


def leaves(arguments):
    return [each for value in arguments for each in (value if isinstance(value, list | tuple) else [value])]


def _check_copy(target, source, non_blocking=False):
    if not isinstance(source, torch.Tensor) or target.is_cpu == source.is_cpu:
        return
    if not non_blocking:
        _wait("copy to host" if target.is_cpu else "copy to device")
    elif rules.is_mps:
        raise RuntimeError("On MPS, a non-blocking copy may read its source after that is freed.")


def _check_indices(tensor, indices, value=None, *_):
    indices = [each for each in indices if each is not None]
    masks = [each for each in indices if each.dtype == torch.bool]
    is_masked_fill = len(indices) == len(masks) == 1 and value is not None and value.is_cpu
    if any(each.is_cpu for each in indices):
        _wait("index from the host")
    elif masks and not is_masked_fill:
        _wait("index by mask")


def _wait(cause):
    if rules.waits is not None:
        frame = sys._getframe()
        while frame.f_back and frame.f_code.co_filename.startswith(_INTERNALS):
            frame = frame.f_back
        rules.waits.append(f"{frame.f_code.co_filename}:{frame.f_lineno} ({cause})")


@cache
def _without_mps_kernel():
    """Return the operators that have no kernel for MPS in the table from which torch is built."""
    table = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = {each["func"].split("(")[0]: each for each in yaml.load(table.read_text(), yaml.CSafeLoader)}
    backends = {name: " ".join(entry.get("dispatch", ())) for name, entry in entries.items()}
    return {
        f"aten::{name}"
        for name, entry in entries.items()
        if not re.search(r"\bMPS\b|Composite", f"{backends[name]} {backends.get(entry.get('structured_delegate'))}")
    }
