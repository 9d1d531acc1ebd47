"""The most memory that a rank has used for its work."""

import re
from pathlib import Path

import torch


def _resident(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return 1024 * int(found[1]) if found else 0


class PeakMemory:
    """On a GPU, what torch has allocated. On CPU, the resident memory beyond what the process had at the start."""

    def __init__(self) -> None:
        self._before = _resident("VmRSS")

    def so_far(self) -> int:
        return torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else _resident("VmHWM") - self._before

    def of_fullest_rank(self) -> int:
        peaks = [0] * torch.distributed.get_world_size()
        torch.distributed.all_gather_object(peaks, self.so_far())
        return max(peaks)
