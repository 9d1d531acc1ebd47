"""The KL at which a width-pruned SmolLM2-135M starts: cut by importance, and cut to its first channels.

python scripts/bench/pruning.py
"""

import contextlib
import io
import tempfile
from pathlib import Path
from typing import Any

import transformers

from nemo_distill import Recipe, distill
from nemo_distill.runs.folder import RunFolder
from nemo_distill.storage import remove_folder

MODEL = "HuggingFaceTB/SmolLM2-135M"
CUTS = ({"hidden_size": 512}, {"ffn_hidden_size": 1152}, {"num_attention_heads": 6, "num_query_groups": 2})
HF_NAMES = {"ffn_hidden_size": "intermediate_size", "num_query_groups": "num_key_value_heads"}


def save_first_channels(cut: dict[str, int], to: Path) -> None:
    whole = transformers.AutoModelForCausalLM.from_pretrained(MODEL).state_dict()
    config = transformers.AutoConfig.from_pretrained(MODEL)
    config.update({HF_NAMES.get(name, name): size for name, size in cut.items()})
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.load_state_dict({name: whole[name][tuple(map(slice, t.shape))] for name, t in model.state_dict().items()})
    model.save_pretrained(to)


def starting_kl(student: dict[str, Any], scratch: Path) -> float:
    recipe = {
        "output_dir": str(scratch / "run"),
        "teacher": {"weights": f"hf://{MODEL}"},
        "student": student,
        "data": {"train": "builtin://pydoc", "seq_length": 256, "validation_tokens": 1024},
        "train": {"steps": 1, "global_batch_size": 1},
        "parallel": {"devices": 1},
    }
    with contextlib.redirect_stdout(io.StringIO()):
        folder = RunFolder(distill(Recipe.model_validate(recipe)))
    first = folder.metrics.rows("validation")[0]
    remove_folder(folder.path)
    return float(first["kl"])


def main() -> None:
    print("| `prune` | By importance | First channels |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        for cut in CUTS:
            save_first_channels(cut, scratch / "first")
            students = ({"prune": cut | {"calibration_rows": 8}}, {"weights": str(scratch / "first")})
            figures = " | ".join(f"{starting_kl(student, scratch):.2f}" for student in students)
            print(f"| `{', '.join(f'{key}: {size}' for key, size in cut.items())}` | {figures} |", flush=True)


if __name__ == "__main__":
    main()
