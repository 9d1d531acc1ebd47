"""A GPU without values: `meta` tensors that claim to be on CUDA, and a watch on every operation with them.

It changes its process for good, so it is for a forked rank alone. The other ranks are torch's fake process group.
"""

import collections
import contextlib
import dataclasses
import functools
import sys
import traceback
import types
import weakref
from unittest import mock

import torch
import torch.distributed._tools.fake_collectives
from torch._C._distributed_c10d import FakeWork
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

aten, META = torch.ops.aten, torch.device("meta")
# The size of their result depends on values, so the host waits for it.
_SIZED_BY_VALUES = {aten.nonzero, aten.masked_select, aten._unique2, aten.unique_consecutive, aten.bincount}
_INDEXING = {aten.index, aten.index_put, aten.index_put_}


@dataclasses.dataclass
class Log:
    """What happened in one phase of a rank's life."""

    syncs: list = dataclasses.field(default_factory=list)
    """Where the host waited for the device."""
    faults: list = dataclasses.field(default_factory=list)
    calls: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    allocations: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    """By shape."""
    programs: list = dataclasses.field(default_factory=list)
    """For each call that `Watch.recording` was around: a hash of its operations, with their shapes and scalars."""
    bytes_to_host: int = 0
    peak_bytes: int = 0


def _caller():
    frames = [
        frame for frame in traceback.extract_stack() if "/torch/" not in frame.filename and frame.filename != __file__
    ]
    return f"{frames[-1].filename}:{frames[-1].lineno}"


def _signature(value):
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    return tuple(map(_signature, value)) if isinstance(value, list | tuple) else (type(value), value)


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.logs, self.phase = collections.defaultdict(Log), "start"
        self._program, self._is_fused = None, False
        self._live, self._storages, self._results = 0, weakref.WeakSet(), {}

    @property
    def log(self):
        return self.logs[self.phase]

    def sync(self, what):
        self.log.syncs.append(f"{what} at {_caller()}")

    @contextlib.contextmanager
    def recording(self):
        self._program = []
        yield
        self.log.programs.append(hash(tuple(self._program)))
        self._program = None

    def as_one_kernel(self, function, *arguments):
        """A compiled pass keeps its temporary values in registers, so only its results take memory."""
        self._is_fused = True
        try:
            result = function(*arguments)
        finally:
            self._is_fused = False
        return self._count(result)

    def _free(self, size):
        self._live -= size

    def _count(self, result):
        if self._is_fused:
            return result
        for tensor in result if isinstance(result, list | tuple) else [result]:
            if isinstance(tensor, torch.Tensor) and tensor.is_meta and not tensor.is_sparse:
                storage = tensor.untyped_storage()
                if storage not in self._storages:
                    self._storages.add(storage)
                    weakref.finalize(storage, self._free, storage.nbytes())
                    self._live += storage.nbytes()
                    self.log.allocations[tuple(tensor.shape)] += 1
                    self.log.peak_bytes = max(self.log.peak_bytes, self._live)
        return result

    def _copy(self, source, to_meta, non_blocking):
        if source.is_meta and not to_meta:
            self.log.bytes_to_host += source.nbytes
            self.sync("a copy to the host")
        elif to_meta and not source.is_meta and source.dim() and not non_blocking:
            self.sync("a blocking copy to the device")

    def _remembered(self, func, args, kwargs):
        """Most operations work out their result's shape in Python, which would take minutes at real sizes."""
        key = func, _signature(args), _signature(tuple(kwargs.items()))
        if func._schema.is_mutable:
            if key not in self._results:
                self._results[key] = func(*args, **kwargs) is None
            return None if self._results[key] else kwargs.get("out", args[0])
        if key in self._results:
            return tree_map(lambda make: make() if callable(make) else make, self._results[key])
        result = func(*args, **kwargs)

        def maker(value):
            if not isinstance(value, torch.Tensor):
                return value
            return functools.partial(
                torch.empty_strided, value.shape, value.stride(), dtype=value.dtype, device=value.device
            )

        self._results[key] = tree_map(maker, result)
        return result

    def __torch_dispatch__(self, func, _types, args=(), kwargs=None):
        kwargs, packet = kwargs or {}, func.overloadpacket
        if self._program is not None and func.namespace != "c10d":
            self._program.append((func, _signature(args), _signature(tuple(kwargs.items()))))
        if func.is_view:
            return func(*args, **kwargs)
        tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, torch.Tensor)]
        if not (kwargs.get("device") == META or any(tensor.is_meta for tensor in tensors) or func.namespace == "c10d"):
            return func(*args, **kwargs)
        self.log.calls[packet.__name__] += 1
        if packet is aten._local_scalar_dense:
            self.sync("a value")
            return {torch.bool: True}.get(args[0].dtype, 4.0 if args[0].is_floating_point() else 1)
        if packet is aten._to_copy and "device" in kwargs:
            self._copy(args[0], kwargs["device"] == META, kwargs.get("non_blocking"))
            if kwargs["device"] != META:  # A large one is never touched, and so takes no memory.
                make = torch.empty if args[0].numel() >= 1000 and args[0].is_floating_point() else torch.zeros
                return make(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        elif packet is aten.copy_:
            self._copy(args[1], args[0].is_meta, any(args[2:]))
            return args[0]
        elif on_host := [
            tensor for tensor in tensors if not tensor.is_meta and (tensor.dim() or func.namespace == "c10d")
        ]:
            if packet in _INDEXING and args[0].is_meta:
                self.sync("an index on the host")
            else:
                self.log.faults.append(f"{func} got a {list(on_host[0].shape)} tensor on the host, at {_caller()}")
                args, kwargs = tree_map(
                    lambda value: value.to(META) if isinstance(value, torch.Tensor) else value, (args, kwargs)
                )
        if func.namespace == "c10d":
            return FakeWork().boxed() if "coalesced" in packet.__name__ else func(*args, **kwargs)
        if func is aten.addmm.dtype_out:  # torch 2.11 has it for CUDA, but not for meta.
            assert args[0].shape == kwargs["out"].shape == (len(args[1]), args[2].shape[1])
            return kwargs["out"]
        is_masked = packet in _INDEXING and any(index is not None and index.dtype == torch.bool for index in args[1])
        if is_masked and packet is not aten.index and args[2].dim() == 0:
            return args[0] if packet is aten.index_put_ else args[0].clone()  # On CUDA this is a masked_fill.
        if is_masked or packet in _SIZED_BY_VALUES:
            self.sync(f"the size of {packet.__name__}'s result")
            return torch.empty_like(args[0])  # The size is unknown here, and the test has failed anyway.
        if any(tensor.is_sparse for tensor in tensors) or ("layout" in kwargs and kwargs["layout"] != torch.strided):
            return self._count(self._with_sparse(func, args, kwargs))
        return self._count(self._remembered(func, args, kwargs))

    @staticmethod
    def _with_sparse(func, args, kwargs):
        """`meta` cannot add the head's empty sparse gradient to a dense one."""
        if func.overloadpacket in (aten.add, aten.add_):
            dense = next(tensor for tensor in args if not tensor.is_sparse)
            return dense if func.overloadpacket is aten.add_ else torch.empty_like(dense)
        return func(*args, **kwargs)


def _is_cuda(device):
    return isinstance(device, str | torch.device) and str(device).startswith("cuda")


def _redirect_tensors(watch):
    to = torch.Tensor.to

    def to_meta(tensor, *arguments, **options):
        return to(tensor, *((META, *arguments[1:]) if arguments and _is_cuda(arguments[0]) else arguments), **options)

    def on_meta(factory):
        def make(*arguments, device=None, pin_memory=False, **options):
            device = META if _is_cuda(device) else device
            if factory.__name__ in ("tensor", "as_tensor") and device in (META, "meta"):
                watch.sync("a blocking copy to the device")
            return factory(*arguments, device=device, **options)

        return make

    torch.Tensor.to, torch.Tensor.pin_memory = to_meta, lambda tensor: tensor
    torch.Tensor.cuda = lambda tensor, *_, **options: tensor.to(META, **options)
    torch.Tensor.is_cuda = property(lambda tensor: tensor.is_meta)
    torch.Tensor.type = lambda tensor: {torch.bfloat16: "torch.cuda.BFloat16Tensor"}.get(
        tensor.dtype, "torch.cuda.FloatTensor"
    )
    torch.Tensor.tolist = lambda tensor, tolist=torch.Tensor.tolist: tolist(tensor.cpu())
    for name in ("tensor", "as_tensor", "zeros", "ones", "empty", "full", "arange", "zeros_like"):
        setattr(torch, name, on_meta(getattr(torch, name)))
    for module in list(sys.modules.values()):  # A CPU rank has given these a torch of their own.
        if type(vars(module).get("torch") if module else None).__name__ == "_TorchOnCpu":
            module.torch = torch


def _check_masks(watch):
    attend = torch.nn.functional.scaled_dot_product_attention

    def checked(query, key, value, mask=None, *arguments, **options):
        watch.log.calls["scaled_dot_product_attention"] += 1
        if torch.backends.cuda.cudnn_sdp_enabled():
            watch.log.faults.append(f"cuDNN would build a plan for each length, at {_caller()}")
        if mask is not None and any(
            step * mask.element_size() % 16 for step in (mask.storage_offset(), mask.stride(0))
        ):
            watch.log.faults.append(f"CUDA's attention would refuse a mask that is not aligned, at {_caller()}")
        return attend(query, key, value, mask, *arguments, **options)

    torch.nn.functional.scaled_dot_product_attention = checked


class _FusedRmsNorm(torch.autograd.Function):
    """CUDA's kernel keeps its input and one number a token. On `meta`, torch would take it apart, into fp32 copies."""

    @staticmethod
    def forward(ctx, hidden, _shape, gain, _epsilon):
        assert hidden.device == gain.device and hidden.dtype == gain.dtype
        ctx.save_for_backward(hidden.contiguous(), gain, hidden.new_empty(hidden.shape[:-1], dtype=torch.float32))
        return hidden.new_empty(hidden.shape)

    @staticmethod
    def backward(ctx, _gradient):
        hidden, gain, _ = ctx.saved_tensors
        return torch.empty_like(hidden), None, torch.empty_like(gain), None


def _check_recomputation(watch):
    infer = torch.utils.checkpoint._infer_device_type

    def checked(*arguments):
        if (found := infer(*arguments)) != "meta":
            watch.log.faults.append(f"torch would not keep the GPU's generator for the recomputation at {_caller()}")
        return found

    torch.utils.checkpoint._infer_device_type = checked


def become_gpu_rank():
    """Gives the watch, which has yet to be entered. RANK, WORLD_SIZE and LOCAL_RANK say which rank this is."""
    from lightning.pytorch.accelerators import CUDAAccelerator

    from nemo_distill.losses import compilation
    from nemo_distill.training import strategy

    watch = Watch()
    _redirect_tensors(watch)
    _check_masks(watch)
    _check_recomputation(watch)
    autocast, initialise = torch.autocast, torch.distributed.init_process_group
    replacements = {
        torch: {"autocast": lambda device, **options: autocast("cpu" if device == "meta" else device, **options)},
        torch.nn.functional: {"rms_norm": _FusedRmsNorm.apply},
        torch.cuda: {
            "current_device": lambda: META,
            "get_device_capability": lambda *_: (9, 0),
            "synchronize": lambda *_: watch.sync("torch.cuda.synchronize"),
        },
        torch.distributed: {
            "init_process_group": lambda _backend, **options: initialise("fake", **options),
            "P2POp": lambda *_: None,
            "batch_isend_irecv": lambda _: [],
            "isend": lambda **_: types.SimpleNamespace(wait=lambda: None),
            "irecv": lambda **_: types.SimpleNamespace(wait=lambda: None),
            "send": lambda *_: None,
            "recv": lambda *_: None,
            "barrier": lambda *_, **__: watch.sync("a barrier"),
            "all_gather_object": lambda found, own, **_: found.__setitem__(slice(None), [own] * len(found)),
            "broadcast_object_list": lambda *_, **__: None,
            "gather_object": lambda *_, **__: watch.sync("gather_object"),
        },
        CUDAAccelerator: {
            "is_available": staticmethod(lambda: True),
            "parse_devices": staticmethod(lambda count: count),
            "get_parallel_devices": staticmethod(lambda count: [META] * count),
            "setup_device": lambda *_: None,
            "setup": lambda *_: None,
        },
        sys.modules["torch.optim.adam"]: {"_device_dtype_check_for_fused": lambda _: None},
        strategy: {"open_store": lambda _: FakeStore()},
        compilation._COMPILER: {"call": watch.as_one_kernel},
    }
    for owner, members in replacements.items():
        for name, member in members.items():
            mock.patch.object(owner, name, member).start()
    torch.compiler.set_stance("force_eager")
    return watch
