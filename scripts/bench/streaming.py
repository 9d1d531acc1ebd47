"""Converting, cutting, exporting and loading a random Llama that is larger than the memory that the process may take.

python scripts/bench/streaming.py [--layers 4 40] [--allowed MIB]
"""

import argparse
import shutil
import tempfile
from pathlib import Path
from typing import Any

from nemo_distill.errors import RunFailed
from nemo_distill.hf.folder import HfWeights
from nemo_distill.launch.launcher import Launcher
from nemo_distill.plan.host import largest_tensor
from nemo_distill.plan.job import Export
from nemo_distill.recipe import Recipe
from nemo_distill.specs.architecture import Architecture
from nemo_distill.specs.layout import Layout
from nemo_distill.specs.selection import KeptIndices, kept_sizes

SIZES = {"hidden_size": 2048, "ffn_hidden_size": 8192, "num_attention_heads": 32, "num_query_groups": 8}
RECIPE = {"student": {"weights": "model"}, "data": {"train": "rows"}, "train": {"steps": 1, "precision": "bf16"}}


def measure(layers: int, allowed: int, work: Path) -> None:
    arch = Architecture.model_validate(SIZES | {"family": "llama", "num_layers": layers, "vocab_size": 32_768})
    launcher, source, largest = Launcher(work / "logs"), HfWeights(work / "hf", arch, "model"), 2 * largest_tensor(arch)
    launcher.run_single_process("streaming_steps:save_random", arch, source.folder)
    print(f"\n{layers} layers, {2 * arch.parameters >> 20:,} MiB; the largest tensor has {largest >> 20} MiB")

    def row(label: str, step: str, limit: int | None, *arguments: Any) -> None:
        try:
            seconds, peak = launcher.run_single_process("streaming_steps:measured", step, limit, *arguments)
            print(f"  {label:<52}{seconds:6.1f} s {peak >> 20:7,} MiB {peak / largest:6.1f}× the largest", flush=True)
        except RunFailed as error:
            print(f"  {label:<52}{str(error).splitlines()[0][:110]}", flush=True)

    row("NeMo's import_ckpt, within the allowance", "import_ckpt", allowed, source, work / "limited")
    row("NeMo's import_ckpt, with all memory", "import_ckpt", None, source, work / "imported")
    row("The same conversion by us", "convert", allowed, source, work / "converted")
    shutil.rmtree(work / "converted", ignore_errors=True)
    gains = [1.0] * (2 * layers + 1)
    kept = KeptIndices(list(range(layers)), list(range(1920)), [list(range(7680))] * layers, norm_gains=gains)
    cut = arch.changed(**kept_sizes(arch, kept), kv_channels=arch.head_size)
    row("Cutting to 15/16 of the width", "cut", allowed, source, arch, "model", cut, kept, 0, work / "cut")
    export = Export(Recipe.model_validate(RECIPE), cut, work / "cut", source.folder, [1], ["student", "hf"])
    row("Exporting that as student/ and hf/", "export", allowed, export, work / "export")

    layout = Layout("cpu", devices=4, tensor=4)
    sources = {"the safetensors": (arch, source), "our checkpoint": (cut, work / "cut")}
    for label, stored in (sources | {"import_ckpt's": (arch, work / "imported")}).items():
        seconds, share = launcher.on_ranks("streaming_steps:load", (*stored, layout), layout, lambda event: None)
        print(f"  {'Four tensor ranks load ' + label:<52}{seconds:6.1f} s; a rank reads {share:.2f}× its share")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[4, 40])
    parser.add_argument("--allowed", type=int, default=2048, help="MiB of data segment beyond the imports")
    options = parser.parse_args()
    for layers in options.layers:
        with tempfile.TemporaryDirectory() as scratch:
            measure(layers, options.allowed << 20, Path(scratch))


if __name__ == "__main__":
    main()
