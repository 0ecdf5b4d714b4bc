"""A torch device that is not the CPU, for running a model without a GPU. It counts transfers, waits and memory.

Its tensors lie in host memory, and each operation runs the CPU's kernel on them. As on CUDA, an operation on tensors
of both devices fails. Importing this registers the device for good, so only a process of its own may do so.
"""

import contextlib
import ctypes
import functools
import threading
import weakref
from collections import Counter

import torch
from torch.utils import _pytree, backend_registration, dlpack

from lazyckpt.engine.gpu.backend import Gpu, Stream
from lazyckpt_kernels import cpu

backend_registration._setup_privateuseone_for_python_backend("simulated")
DEVICE = torch.device("simulated", 0)
HOST = torch.device("cpu")
aten = torch.ops.aten

_DLPACK_TYPES = {HOST: 1, DEVICE: 12}
_CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_VIEWS = {aten.as_strided, aten.view, aten._reshape_alias, aten.unfold, aten.view_as_real, aten.view_as_complex}
_INDEXING = {aten.index, aten._index_put_impl_}
# CUDA's kernels for these need a value or a size from the device.
_WAITING = {aten._local_scalar_dense, aten.nonzero, aten._unique2, aten.bincount, aten.equal, aten.masked_select}
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Counts:
    def __init__(self):
        self.lock = threading.RLock()
        self.held = 0
        self.reset()

    def reset(self):
        self.events = Counter()
        self.peak = self.held

    def add(self, name, count=1):
        with self.lock:
            self.events[name] += count

    def hold(self, size):
        with self.lock:
            self.held += size
            self.peak = max(self.peak, self.held)


COUNTS = Counts()


def _seen_from(device, tensor):
    """The same memory as a tensor of the other device."""
    capsule = dlpack.to_dlpack(tensor)
    ctypes.c_int32.from_address(_capsule_pointer(capsule, b"dltensor") + 8).value = _DLPACK_TYPES[device]
    alias = dlpack.from_dlpack(capsule)
    return (
        alias
        if alias.stride() == tensor.stride() or not tensor.numel()
        else alias.as_strided(tensor.shape, tensor.stride())
    )


def _is_here(value):
    return isinstance(value, torch.Tensor) and value.device.type == DEVICE.type


def _to_host(value):
    if isinstance(value, torch.device):
        return HOST
    return _seen_from(HOST, value) if _is_here(value) else value


def _allocated(tensor):
    storage = tensor.untyped_storage()
    COUNTS.hold(storage.nbytes())
    weakref.finalize(storage, COUNTS.hold, -storage.nbytes())
    return _seen_from(DEVICE, tensor)


def _copy(source, target, *non_blocking):
    if _is_here(source) != _is_here(target):
        COUNTS.add("uploaded" if _is_here(target) else "downloaded", source.nbytes)
        COUNTS.add("waits", not any(non_blocking))
    _to_host(target).copy_(_to_host(source))
    return target


def _run(operation, *args, **kwargs):
    kind = operation.overloadpacket
    if kind in _VIEWS:
        return operation.redispatch(_CPU_KEYS, *args, **kwargs)
    if kind is aten._copy_from:
        return _copy(*args)
    given = [leaf for leaf in _pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    indices = [index for index in args[1] if index is not None] if kind in _INDEXING else []
    strays = [one for one in given if not _is_here(one) and one.ndim and not any(one is index for index in indices)]
    if strays:
        raise RuntimeError(f"Expected all tensors to be on the same device in {operation}")
    COUNTS.add("waits", kind in _WAITING or any(one.dtype is torch.bool or one.is_cpu for one in indices))
    aliases = {id(tensor): _to_host(tensor) for tensor in given}
    for tensor in given:
        if not tensor.numel() and any(tensor is out for out in kwargs.values()):  # An output that is yet to be sized.
            aliases[id(tensor)] = torch.empty(tensor.shape, dtype=tensor.dtype)
    host_args, host_kwargs = _pytree.tree_map(
        lambda leaf: aliases.get(id(leaf)) if id(leaf) in aliases else _to_host(leaf), (args, kwargs)
    )
    originals = {id(aliases[id(tensor)]): tensor for tensor in given}

    def returned(result):
        if not isinstance(result, torch.Tensor):
            return result
        if id(result) not in originals:
            return _allocated(result)
        original = originals[id(result)]
        if original.shape != result.shape:
            original.data = _allocated(result)
        return original

    # A number that torch had wrapped in a tensor arrives bare, and then fits another overload.
    pairs = zip(operation._schema.arguments, args, strict=False)
    is_unwrapped = any(str(wanted.type) == "Tensor" and isinstance(value, int | float) for wanted, value in pairs)
    return _pytree.tree_map(returned, (kind if is_unwrapped else operation)(*host_args, **host_kwargs))


_fallback = torch.library.Library("_", "IMPL")
_fallback.fallback(_run, "PrivateUse1")
# Without a kernel of their own, these would be made of an `empty` and an `out=` variant, which is twice the work.
_kernels = torch.library.Library("aten", "IMPL")
for _name in torch._C._dispatch_get_all_op_names():
    if _name.startswith("aten::") and torch._C._dispatch_has_kernel_for_dispatch_key(_name, "CPU"):
        _packet, _, _overload = _name.removeprefix("aten::").partition(".")
        _operation = getattr(getattr(aten, _packet), _overload or "default")
        if not torch._C._dispatch_has_kernel_for_dispatch_key(_name, "CompositeImplicitAutograd"):
            _kernels.impl(_operation, functools.partial(_run, _operation), "PrivateUse1")


class TorchGpu(Gpu):
    """The device as lazyckpt sees a GPU. Its kernels are the CPU's, which other tests compare with Triton's."""

    label = "cuda:0"
    model = "Simulated GPU"
    device = DEVICE

    def __init__(self):
        self.after_kernel = lambda arguments: None
        self.most_allocations = 0
        self._allocated = weakref.WeakSet()

    def free_bytes(self):
        return 8 << 30

    def allocate(self, size):
        COUNTS.add("waits")
        memory = torch.full((size,), 0xFF, dtype=torch.uint8, device=DEVICE)
        self._allocated.add(memory.untyped_storage())
        self.most_allocations = max(self.most_allocations, len(self._allocated))
        return memory

    def pin(self, size):
        return torch.empty(size, dtype=torch.uint8)

    def stream(self):
        return _LateStream(self)

    def running_model(self, cap):
        return contextlib.nullcontext()


class _LateStream(Stream):
    """Its copies happen only when someone waits for them."""

    def __init__(self, gpu):
        self._gpu, self._copies = gpu, []

    def copy(self, target, source):
        self._copies.append((target, source))

    def launch(self, kernel_name, arguments):
        assert all(_is_here(one) for one in arguments if isinstance(one, torch.Tensor))
        COUNTS.add("launches")
        arrays = [_to_host(one).numpy() if _is_here(one) else one for one in arguments]
        cpu.kernel(kernel_name)(*arrays)
        self._gpu.after_kernel(arrays)

    def record(self):
        return self

    def synchronize(self):
        COUNTS.add("waits", not self._copies)  # Only the uploading thread waits for copies.
        while self._copies:
            target, source = self._copies.pop()
            COUNTS.add("uploaded ahead", source.nbytes)
            _to_host(target).copy_(source)

    def wait(self, event):
        event.synchronize()

    def current(self):
        return contextlib.nullcontext()
