"""What this machine has, found without importing torch."""

import ctypes
import dataclasses
import functools
import importlib.metadata
import math
import os
from pathlib import Path

_COMPUTE_CAPABILITY_MAJOR = 75


@dataclasses.dataclass(frozen=True)
class Gpus:
    count: int = 0
    memory: int | None = None
    """Of the first, in bytes."""
    fast_at_bf16: bool = True
    name: str = ""


@functools.cache
def gpus() -> Gpus:
    """Those that torch would see."""
    if importlib.metadata.version("torch").endswith("+cpu"):
        return Gpus()
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return Gpus()
    count, major, memory = ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) or not count.value:
        return Gpus()
    driver.cuDeviceTotalMem_v2(ctypes.byref(memory), 0)
    driver.cuDeviceGetAttribute(ctypes.byref(major), _COMPUTE_CAPABILITY_MAJOR, 0)
    driver.cuDeviceGetName(name := ctypes.create_string_buffer(256), len(name), 0)
    return Gpus(count.value, memory.value, major.value >= 8, name.value.decode(errors="replace"))


def cpu_is_fast_at_bf16() -> bool:
    return not {"avx512_bf16", "amx_bf16"}.isdisjoint(Path("/proc/cpuinfo").read_text().split())


def main_memory() -> int:
    limit = Path("/sys/fs/cgroup/memory.max")
    whole = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min(whole, int(text)) if limit.exists() and (text := limit.read_text().strip()).isdecimal() else whole


def booked_memory() -> float:
    """What this node's part of a Slurm job has asked for, in bytes."""
    return int(os.environ.get("SLURM_MEM_PER_NODE") or 0) * 2**20 or math.inf
