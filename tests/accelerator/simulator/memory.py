"""The device's tensors. Each is a plain tensor whose storage points into a CPU storage, so views work as usual."""

from dataclasses import dataclass

import torch

DEVICE = "sim"
CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


@dataclass
class Memory:
    """Bytes. Like CUDA's caching allocator, the device keeps its `peak` reserved."""

    capacity: int = 2**40
    used: int = 0
    peak: int = 0


memory = Memory()


class _Allocation:
    def __init__(self, host):
        self.host, self._bytes = host, 0
        if memory.used + host.nbytes() > memory.capacity:
            raise torch.OutOfMemoryError(f"{DEVICE} is out of memory: it was asked for {host.nbytes()} more bytes.")
        self._bytes = host.nbytes()
        memory.used += self._bytes
        memory.peak = max(memory.peak, memory.used)

    def __del__(self):
        memory.used -= self._bytes


def _device_storage(host):
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), torch.device(DEVICE, 0), host.nbytes())
    storage.allocation = _Allocation(host)
    storage.clone = lambda: _device_storage(host.clone())  # `deepcopy` would need an allocator written in C++
    return storage


def _point(tensor, storage, like):
    set_storage = torch.ops.aten.set_.source_Storage_storage_offset
    return set_storage.redispatch(CPU_KERNEL, tensor, storage, like.storage_offset(), like.shape, like.stride())


def as_host(tensor):
    """Return a CPU tensor over the same memory."""
    if tensor.is_cpu:
        return tensor
    return _point(torch.empty(0, dtype=tensor.dtype, device="cpu"), tensor.untyped_storage().allocation.host, tensor)


def as_device(host, tensor=None):
    """Return a device tensor over the memory of `host`: `tensor`, or else a new one."""
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype) if tensor is None else tensor
    return _point(tensor, _device_storage(host.untyped_storage()), host)
