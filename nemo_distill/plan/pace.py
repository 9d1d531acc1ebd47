"""What a run says of its own speed, once a few steps have shown it."""

import dataclasses
import itertools
import os
import statistics

from nemo_distill.plan.duration import hours_of, in_words, jobs_for, measured_efficiency
from nemo_distill.plan.workload import Workload
from nemo_distill.runs.metrics import Row

_WARM_UP, _TIMED = 2, 3  # steps. The first ones compile kernels, and allocate the optimizer's state.


@dataclasses.dataclass
class Pace:
    work: Workload
    ends: list[float] = dataclasses.field(default_factory=list)

    def after(self, row: Row) -> str | None:
        """Takes each row of metrics, and gives a line for one of them."""
        if row["split"] != "train" or len(self.ends) >= _WARM_UP + _TIMED:
            return None
        self.ends.append(row["time"])
        if len(self.ends) < _WARM_UP + _TIMED:
            return None
        work, steps = self.work, self.work.amount.steps or 1
        seconds = statistics.median(end - start for start, end in itertools.pairwise(self.ends[_WARM_UP - 1 :]))
        efficiency = measured_efficiency(work, seconds)
        whole = (efficiency and hours_of(work, efficiency)) or seconds * steps / 3600
        hours = whole * (1 - row["step"] / steps)
        line = f"A step takes {seconds:.3g} s, so about {in_words(hours)} are left"
        if work.layout.accelerator == "gpu":
            line += f" ({hours * work.layout.ranks:,.1f} GPU hours)"
        if "SLURM_JOB_ID" in os.environ and (jobs := jobs_for(hours, work.recipe)) > 1:
            line += f", in {jobs} jobs of slurm.time"
        if not efficiency:
            return f"{line}."
        flops = efficiency * work.machine.flops(work.recipe.train.precision) / 1e12
        share = f", which is hardware.efficiency={efficiency:.2f}" if work.machine.knows_speed else ""
        return f"{line}. A rank computes at {flops:.3g} TFLOP/s{share}; `check` and `plan` now reckon with that."
