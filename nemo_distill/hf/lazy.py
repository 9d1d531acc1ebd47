"""A model's tensors as a mapping that holds none of them, so that a model of any size passes through one process."""

import ctypes
from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
from torch import Tensor

BLOCK_BYTES = 8 << 20


class LazyTensors(Mapping[str, Tensor]):
    """By Megatron's names. Each lookup makes the tensor anew, so the caller may change it in place."""

    def __init__(self, names: Iterable[str], make: Callable[[str], Tensor], dtype: torch.dtype) -> None:
        self._names, self._make, self.dtype = dict.fromkeys(names), make, dtype

    def __getitem__(self, name: str) -> Tensor:
        self._names[name]
        tensor = self._make(name)
        if tensor.nbytes > BLOCK_BYTES:  # What earlier ones have left in the heap would add up over the layers.
            ctypes.CDLL(None).malloc_trim(0)
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def changed(self, change: Callable[[str, Tensor], Tensor]) -> "LazyTensors":
        return LazyTensors(self, lambda name: change(name, self[name]), self.dtype)


def row_blocks(tensor: Tensor) -> list[slice]:
    """Rows that are few enough for any copies of them, in fp32 too, to weigh little beside a large tensor."""
    step = 2 * max(1, BLOCK_BYTES // (8 * max(tensor[:1].numel(), 1)))  # ModelOpt packs int4's rows in pairs.
    return [slice(start, start + step) for start in range(0, len(tensor), step)]
