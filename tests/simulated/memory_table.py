"""`check`'s estimate of a rank's memory beside the simulated GPU's peak, as docs/check.md gives it.

python -m tests.simulated.memory_table
"""

import os
import tempfile
from pathlib import Path

from tests.simulated.gpu import SimulatedGpu, workload_of

_HIDDEN = "loss.hidden=[{student: decoder.layers.3, teacher: decoder.layers.7}]"
_70B = "student.weights=hf://meta-llama/Llama-3.1-70B"
CASES = {
    "llama31-70b-multi-node": [
        [],
        ["parallel={nodes: 4, devices: 8, tensor: 4, pipeline: 2, context: 2}"],
        ["parallel={nodes: 4, devices: 8, tensor: 2, pipeline: 2, context: 2}", "teacher.parallel.tensor=4"],
        ["parallel={nodes: 64, devices: 8, tensor: 8, context: 2}"],
        ["parallel={nodes: 8, devices: 8, tensor: 4, context: 8}", "data.seq_length=131072", "train.recompute=full"],
        [_70B, "parallel={nodes: 64, devices: 8, tensor: 8, pipeline: 8}", "train.recompute=full"],
        [_70B, "parallel={nodes: 16, devices: 8, tensor: 8, pipeline: 4, context: 2}", "teacher.cache.path=cache"],
    ],
    "llama31-8b-to-llama32-1b": [
        [],
        ["train.precision=fp32"],
        ["train.recompute=full", "train.micro_batch_size=8", "teacher.cache.path=cache"],
        ["train.recompute=full", "teacher.parallel.tensor=8"],
        ["parallel.tensor=2", "parallel.sequence=false"],
        ["parallel.tensor=8", "data.seq_length=512"],
        ["parallel.tensor=8", "train.micro_batch_size=8", "train.recompute=full"],
        ["parallel.context=4", "train.recompute=selective"],
        ["parallel.pipeline=4"],
        ["parallel.pipeline=2", "parallel.virtual_pipeline=4"],
        ["parallel.pipeline=2", _HIDDEN],
        ["student.lora.rank=16", "parallel.tensor=2"],
        ["student.quantize=fp8"],
        ["student.freeze=[embedding]"],
    ],
    **{name: [[]] for name in ("qwen25-72b-to-15b", "qwen25-7b-to-05b-chat", "minitron-llama31-8b-to-4b")},
    **{name: [[]] for name in ("gemma3-4b-to-1b", "lora")},
}


def row(gpu, name, overrides):
    layout = gpu.job(name, *overrides).layout
    job = gpu.job(name, *overrides, micro_batches=2 * layout.pipeline)
    ends = {layout.ranks // layout.pipeline - 1, layout.ranks - 1}
    peak, estimate = max(gpu.run(job, rank, done=1, steps=2).peak_bytes for rank in ends), workload_of(job).peak
    others = " ".join(one for one in overrides if not one.startswith("parallel"))
    figures = f"{estimate / 2**30:.1f} | {peak / 2**30:.1f} | {estimate / peak - 1:+.1%}"
    return f"| {name} | {layout.ranks} | {layout.short} | {others} | {figures} |"


if __name__ == "__main__":
    print("| Recipe | Ranks | Layout | Other overrides | Estimated GiB | Simulated GiB | Error |\n" + "|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["NEMO_DISTILL_HOME"] = scratch
        for name, cases in CASES.items():
            for overrides in cases:
                print(row(SimulatedGpu(Path(scratch)), name, overrides), flush=True)
