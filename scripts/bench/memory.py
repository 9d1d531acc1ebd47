"""`check`'s estimate of a rank's memory beside the peak that a short run measures.

python scripts/bench/memory.py
"""

import contextlib
import io
import tempfile
from pathlib import Path

from nemo_distill import distill, load_recipe
from nemo_distill.runs.folder import RunFolder
from nemo_distill.storage import remove_folder
from nemo_distill.workflows.check import checked_plan

RECIPE = """
teacher: {weights: hf://HuggingFaceTB/SmolLM2-135M}
student: {prune: {drop_layers: [10, 11, 12, 13, 14, 15, 16, 17, 18, 19]}}
data: {train: "builtin://pydoc", seq_length: 512, validation_tokens: 64}
train: {steps: 2, global_batch_size: 2, precision: fp32, eval_every: 2, save_every: 2}
"""
CASES = (
    "parallel.devices=1",
    "parallel.devices=1 train.precision=bf16 data.seq_length=64",
    "parallel.devices=1 train.micro_batch_size=2 train.recompute=full",
    "parallel.devices=1 student.lora.rank=16",
    "parallel.devices=2",
    "parallel.devices=2 parallel.pipeline=2",
    "parallel.devices=2 parallel.context=2",
    "parallel.devices=3 parallel.tensor=3",
)


def main() -> None:
    print("| Overrides | Estimated MiB | Measured MiB | Error |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        (file := Path(scratch) / "memory.yaml").write_text(RECIPE)
        for case in CASES:
            recipe = load_recipe(file, [*case.split(), f"output_dir={scratch}/run"])
            estimated = checked_plan(recipe, "run", elsewhere=False, cache_may_be_missing=False).workload.peak
            with contextlib.redirect_stdout(io.StringIO()):
                folder = RunFolder(distill(recipe))
            measured = folder.record().peak_memory or 0
            remove_folder(folder.path)
            print(
                f"| `{case}` | {estimated / 2**20:,.0f} | {measured / 2**20:,.0f} | {estimated / measured - 1:+.0%} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
