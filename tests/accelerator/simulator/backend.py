"""Register the device as torch's PrivateUse1 backend, with the CPU's kernels and CUDA's autocast."""

import re
from contextlib import contextmanager, nullcontext
from functools import partial, reduce
from pathlib import Path

import torch
import torchvision  # noqa: F401  # defines the operators nms and roi_align
from torch.utils import backend_registration

from rgc_lightning import devices
from tests.accelerator.simulator.memory import CPU_KERNEL, DEVICE, as_device, as_host, memory
from tests.accelerator.simulator.rules import check_call, checked_result, leaves, rules

_TOUCH_NO_DATA = {"as_strided", "view", "_reshape_alias", "unfold", "set_", "is_set_to", "view_as_real"}
# torch composes these from other operators on an unknown device, but a GPU has a kernel for each.
_OWN_KERNELS = {"convolution", "convolution_backward", "copy_", "native_group_norm", "native_layer_norm"}
_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)

_generator = torch.Generator()
_libraries = []  # a library's kernels last as long as it does


class _Module(backend_registration._DummyBackendModule):
    """`torch.sim`, in the shape of `torch.cuda`."""

    def manual_seed_all(self, seed):
        _generator.manual_seed(seed ^ 1)  # a GPU draws other numbers than the CPU from the same seed

    def get_rng_state(self, device=None):
        return _generator.get_state()

    def set_rng_state(self, state, device=None):
        _generator.set_state(state)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def mem_get_info(self, device=None):
        return memory.capacity - memory.peak, memory.capacity


def register():
    backend_registration._setup_privateuseone_for_python_backend(DEVICE, _Module())
    torch.autograd.set_multithreading_enabled(False)
    torch.Tensor.pin_memory = _pin
    if rules.is_mps:
        devices._METAL.add(DEVICE)

    libraries = {space: torch.library.Library(space, "IMPL") for space in ("aten", "torchvision", "_")}
    _libraries.extend(libraries.values())
    libraries["_"].fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    # `Module.to` then moves a Parameter in place, as it does to a GPU.
    libraries["aten"].impl("_has_compatible_shallow_copy_type", lambda *_: True, "PrivateUse1")
    policies = _autocast_policies()
    for full_name in torch._C._dispatch_get_all_op_names():
        space, name, overload = re.match(r"(\w+)::([^.]+)\.?(.*)", full_name).groups()
        if space not in libraries:
            continue
        op = reduce(getattr, (space, name, overload or "default"), torch.ops)
        has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, full_name)
        if name in _TOUCH_NO_DATA and has_kernel("CPU"):
            libraries[space].impl(op, partial(op.redispatch, CPU_KERNEL), "PrivateUse1")
        elif name in _OWN_KERNELS or (has_kernel("CPU") and not has_kernel("CompositeImplicitAutograd")):
            libraries[space].impl(op, _host_kernel(op, name), "PrivateUse1")
        if full_name in policies:
            libraries[space].impl(op, partial(_autocast, op, policies[full_name]), "AutocastPrivateUse1")


def _pin(tensor, device=None):
    if rules.is_mps or not tensor.is_cpu:
        raise RuntimeError("Only CPU tensors can be pinned, and not for MPS.")
    return tensor.clone()


def _host_kernel(op, name):
    """Return a kernel that runs the CPU's `op` on the same memory."""
    tensor_positions = [at for at, formal in enumerate(op._schema.arguments) if formal.type == torch.TensorType.get()]
    random_stream = _device_random_stream if torch.Tag.nondeterministic_seeded in op.tags else nullcontext

    def kernel(*args, **kwargs):
        check_call(op, name, args, kwargs)
        given = {}  # by the id of each tensor's stand-in on the host

        def to_host(value):
            if not torch.is_tensor(value):
                return torch.device("cpu") if isinstance(value, torch.device) else value
            host = as_host(value)
            given[id(host)] = host, value
            return host

        def to_device(value):
            if not torch.is_tensor(value):
                return value
            return given[id(value)][1] if id(value) in given else as_device(checked_result(value))

        # The dispatcher turns the 2 of `x + 2` back into a number, which then fits another overload.
        has_number = any(at < len(args) and not torch.is_tensor(args[at]) for at in tensor_positions)
        args, kwargs = _mapped(to_host, args), {key: _mapped(to_host, value) for key, value in kwargs.items()}
        with random_stream():
            outputs = (op.overloadpacket if has_number else op)(*args, **kwargs)
        for host, tensor in given.values():
            if host.shape != tensor.shape or host.stride() != tensor.stride():  # the kernel resized an `out=`
                as_device(host, tensor)
        return _mapped(to_device, outputs)

    return kernel


def _mapped(function, value):
    """As `tree_map`, which would take most of the simulator's time."""
    if isinstance(value, list | tuple):
        return type(value)([_mapped(function, each) for each in value])
    return function(value)


@contextmanager
def _device_random_stream():
    with torch.random.fork_rng([], device_type="cpu"):
        torch.set_rng_state(_generator.get_state())
        yield
        _generator.set_state(torch.get_rng_state())


def _autocast_policies():
    """Return CUDA's policy for each operator, from the header that torch ships."""
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text().replace("\\\n", "")
    policies = {"torchvision::nms": "FP32", "torchvision::roi_align": "FP32"}
    for policy, listed in re.findall(r"#define AT_FORALL_(LOWER_PRECISION_FP|FP32\w*|PROMOTE)\(_\)(.*)", header):
        policies |= {f"aten::{each.replace(', ', '.')}": policy for each in re.findall(r"\b_\((.*?)\)", listed)}
    return policies


def _autocast(op, policy, /, *args, **kwargs):
    def is_cast(value):
        return torch.is_tensor(value) and value.is_floating_point() and not value.is_cpu and value.itemsize <= 4

    dtype = torch.float32 if policy.startswith("FP32") else torch.get_autocast_dtype(DEVICE)
    if policy == "PROMOTE":
        dtype = reduce(torch.promote_types, (each.dtype for each in leaves(args) if is_cast(each)), dtype)
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
        return op(*_mapped(lambda each: each.to(dtype) if is_cast(each) else each, args), **kwargs)
