"""A second torch device without a GPU: real PrivateUse1 tensors over the CPU's memory.

Mixing its tensors with the CPU's raises, as on CUDA, and it counts what a GPU would move. Nothing
on it is asynchronous, but `streams.py` notes each race that a GPU would have. Importing this
registers the device for the whole process, where it would displace a real GPU as torch's
accelerator. It uses private names of torch 2.14.
"""

import contextlib
import threading
import types
from dataclasses import dataclass

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map

from .streams import ORDER

aten = torch.ops.aten


@dataclass
class Counts:
    """Bytes, but for the launches and the waits."""

    uploaded: int = 0
    uploaded_unpinned: int = 0
    downloaded: int = 0
    read_from_file: int = 0
    read_by_one_thread: int = 0
    traffic: int = 0  # What torch's operations read and write on the device.
    peak: int = 0
    launches: int = 0
    waits: int = 0


class State:
    def __init__(self):
        self.counts = Counts()
        self.held = 0
        self.pinned = {}  # Sizes by address.
        self.faults = set()  # See `_with_faults`.

    def hold(self, nbytes):
        self.held += nbytes
        self.counts.peak = max(self.counts.peak, self.held)

    def is_pinned(self, address):
        return any(start <= address < start + size for start, size in self.pinned.items())


STATE = State()


def counting():
    """Fresh counts, which grow until the next call."""
    STATE.counts = Counts(peak=STATE.held)
    return STATE.counts


class DeviceModule(backend_registration._DummyBackendModule):
    """What `torch.cuda` is for CUDA. A stream's handle is a number that a test may set."""

    card = types.SimpleNamespace(major=8, minor=6, gcnArchName="gfx1100")
    _thread = threading.local()

    def current_stream(self, device):
        return types.SimpleNamespace(cuda_stream=getattr(self._thread, "stream", 0))

    def get_device_properties(self, device):
        return self.card

    def selected_index(self):
        return getattr(self._thread, "index", None)

    @contextlib.contextmanager
    def _setting(self, name, value):
        setattr(self._thread, name, value)
        try:
            yield
        finally:
            delattr(self._thread, name)

    def stream(self, handle):
        return self._setting("stream", handle)

    def device(self, device):
        return self._setting("index", device.index)


MODULE = DeviceModule()
backend_registration._setup_privateuseone_for_python_backend("sim", MODULE)
DEVICE = torch.device("sim", 0)
_CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


class _Allocation:
    """Keeps the CPU's storage alive under a storage of the device's."""

    def __init__(self, storage, counted):
        self.storage, self.nbytes = storage, storage.nbytes() if counted else 0
        STATE.hold(self.nbytes)
        self.uses = ORDER.allocate(storage.data_ptr(), self.nbytes)

    def __del__(self, state=STATE, order=ORDER):
        state.held -= self.nbytes
        order.free(self.uses)


def _bind(tensor, cpu, counted=True):
    source = cpu.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        source.data_ptr(), DEVICE, source.nbytes()
    )
    storage.allocation = _Allocation(source, counted)
    geometry = (cpu.storage_offset(), cpu.shape, cpu.stride())
    aten.set_.source_Storage_storage_offset.redispatch(_CPU_KEY, tensor, storage, *geometry)
    return tensor


def over(cpu, counted=True):
    """The same memory as a tensor of the device's."""
    return _bind(torch._C._acc.create_empty_tensor((0,), cpu.dtype), cpu, counted)


def _is_on_device(value):
    return isinstance(value, torch.Tensor) and value.device.type == "sim"


def under(value):
    """The same memory as a tensor of the CPU's."""
    if isinstance(value, torch.device) and value.type == "sim":
        return torch.device("cpu")
    if not _is_on_device(value):
        return value
    storage = value.untyped_storage().allocation.storage
    geometry = (value.storage_offset(), value.shape, value.stride())
    return torch.empty(0, dtype=value.dtype).set_(storage, *geometry)


def _note_uses(tensors):
    for tensor in filter(_is_on_device, tensors):
        if allocation := getattr(tensor.untyped_storage(), "allocation", None):
            ORDER.use(allocation.uses)


def _copy_from(source, target, non_blocking=False):
    counts = STATE.counts
    _note_uses([source, target])
    if not _is_on_device(target):
        counts.downloaded += source.nbytes
        counts.waits += 1
        ORDER.host_waits_for(ORDER.current)
    elif not _is_on_device(source):
        counts.uploaded += target.nbytes
        counts.uploaded_unpinned += 0 if STATE.is_pinned(source.data_ptr()) else target.nbytes
    else:
        counts.launches += 1
        counts.traffic += source.nbytes + target.nbytes
    under(target).copy_(under(source))
    return target


def _resize(tensor, size, memory_format=None):
    new = torch.empty(size, dtype=tensor.dtype)
    needed = new.nbytes + tensor.storage_offset() * tensor.element_size()
    if needed > tensor.untyped_storage().nbytes():
        return _bind(tensor, new)
    return tensor.as_strided_(new.shape, new.stride())


def _with_faults(op, args, kwargs):
    """Run on the CPU, with any of the faults that torch has had on Apple's and Intel's GPUs."""
    name, out = op.overloadpacket.__name__, kwargs.get("out")
    if "shift" in name and "crashing shift" in STATE.faults and args[0].dtype == torch.uint8:
        raise SystemExit("a shift of uint8 has crashed the process")
    shifts_bytes = name in ("__rshift__", "bitwise_right_shift") and args[0].dtype == torch.uint8
    if shifts_bytes and "signed shift" in STATE.faults:
        signed = (args[0].view(torch.int8).int() >> args[1]).to(torch.uint8)
        return signed if out is None else out.copy_(signed)
    into_slice = name in ("mm", "addmm") and out is not None and not out.is_contiguous()
    if into_slice and "unwritten slice" in STATE.faults:
        return out.zero_()
    return op(*args, **kwargs)


_VIEWS = {
    aten.as_strided.default,
    aten.view.default,
    aten._reshape_alias.default,
    aten.unfold.default,
    aten.view_as_real.default,
    aten.view_as_complex.default,
    aten.set_.source_Storage_storage_offset,
    aten.set_.source_Storage,
    aten.set_.source_Tensor,
}
_TAKE_CPU_INDICES = {aten.index.Tensor, aten.index.Tensor_out, aten._index_put_impl_.default}


def _tensors(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


def _run(op, *args, **kwargs):
    """Every operation: check the devices, run it on the CPU's view of the memory, and count it."""
    if op in _VIEWS:
        return op.redispatch(_CPU_KEY, *args, **kwargs)
    given = _tensors(args, kwargs)
    if any(t.is_cpu and t.ndim for t in (given[:1] if op in _TAKE_CPU_INDICES else given)):
        raise RuntimeError(f"Expected all tensors to be on the same device, but found two in {op}")
    # A number that stood for a tensor arrives as a number again.
    if op.__name__.startswith(("bitwise", "remainder")):
        args = [
            torch.tensor(arg) if isinstance(arg, int) and str(declared.type) == "Tensor" else arg
            for arg, declared in zip(args, op._schema.arguments, strict=False)
        ]
    originals = {}
    if not op.__name__.startswith("empty"):
        _note_uses(given)

    def to_cpu(value):
        if not _is_on_device(value):
            return under(value)
        # An empty `out=` must be free to grow.
        cpu = under(value) if value.numel() else torch.empty(value.shape, dtype=value.dtype)
        originals[id(cpu)] = value, cpu
        return cpu

    def to_device(cpu):
        if not isinstance(cpu, torch.Tensor):
            return cpu
        if id(cpu) not in originals:
            return over(cpu)
        original = originals[id(cpu)][0]
        return original if original.shape == cpu.shape else _bind(original, cpu)

    result = tree_map(to_device, _with_faults(op, tree_map(to_cpu, args), tree_map(to_cpu, kwargs)))
    if not op.__name__.startswith("empty"):
        read = _tensors(args, {key: value for key, value in kwargs.items() if key != "out"})
        STATE.counts.traffic += sum(tensor.nbytes for tensor in (*read, *_tensors(result)))
        STATE.counts.launches += 1
        STATE.counts.waits += op is aten._local_scalar_dense.default
    return result


_any, _aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_any.fallback(_run, "PrivateUse1")
_aten.impl("_copy_from", _copy_from, "PrivateUse1")
_aten.impl("resize_", _resize, "PrivateUse1")
# CUDA allows `parameter.data = ...` across devices.
_aten.impl("_has_compatible_shallow_copy_type", lambda a, b: True, "PrivateUse1")
_aten.impl("convolution_overrideable", lambda *a: _run(aten.convolution.default, *a), "PrivateUse1")
for _op in (aten.native_layer_norm.default, aten.native_group_norm.default):
    _aten.impl(_op, lambda *a, _op=_op: _run(_op, *a), "PrivateUse1")
