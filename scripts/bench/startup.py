"""How long `run` takes to reach step 1 of a prepared tiny recipe, beside importing NeMo's LLM collection alone.

python scripts/bench/startup.py
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

RECIPE = """
tokenizer: hf://HuggingFaceTB/SmolLM2-135M
student: {config: {num_layers: 2, hidden_size: 32, num_attention_heads: 4}}
data: {train: "builtin://pydoc", seq_length: 32, validation_tokens: 64}
loss: {lm: {weight: 1}}
train: {steps: 1, global_batch_size: 1}
parallel: {devices: 1}
"""


def seconds_until(command: list[str], line_start: str, folder: Path) -> float:
    started = time.perf_counter()
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        assert process.stdout
        (seconds,) = (time.perf_counter() - started for line in process.stdout if line.startswith(line_start))
    return seconds


def main() -> None:
    python = [sys.executable, "-u"]
    ours = [*python, "-m", "nemo_distill"]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "tiny.yaml").write_text(RECIPE)
        subprocess.run([*ours, "prepare", "tiny.yaml"], cwd=folder, check=True, stdout=subprocess.DEVNULL)
        imports, runs = [], []
        for turn in range(3):
            imports.append(
                seconds_until([*python, "-c", "import nemo.collections.llm; print('imported')"], "imported", folder)
            )
            runs.append(seconds_until([*ours, "run", "tiny.yaml", f"name=run{turn}"], "step 1/", folder))
    print(f"Importing NeMo: {min(imports):.1f} s. Step 1 done: {min(runs):.1f} s, {min(runs) / min(imports):.2f}× that")


if __name__ == "__main__":
    main()
