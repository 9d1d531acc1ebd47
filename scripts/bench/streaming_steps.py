"""What `streaming.py` has ranks run. Each step gives its seconds, its peak memory and the bytes that it read."""

import os
import re
import resource
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from megatron.core import parallel_state
from nemo.collections import llm
from nemo.collections.llm.gpt.model import base, llama
from peers import our_layers

from nemo_distill.conversion import exporting, starting_points
from nemo_distill.families import FAMILIES
from nemo_distill.hf.files import write_hf
from nemo_distill.hf.folder import HfWeights
from nemo_distill.hf.lazy import LazyTensors
from nemo_distill.launch.rank import open_store
from nemo_distill.models.gpt import NEEDS_TRANSFORMER_ENGINE, build_gpt, rank_config
from nemo_distill.models.weights import load_weights
from nemo_distill.specs.architecture import Architecture
from nemo_distill.specs.layout import Layout


def _figure(file: str, name: str) -> int:
    found = re.search(rf"{name}:\s*(\d+)", Path("/proc/self", file).read_text())
    return int(found[1]) if found else 0


def save_random(arch: Architecture, folder: Path) -> None:
    rules = {rule.ours: rule for rule in FAMILIES[arch.family].weights(arch)}

    def drawn(name: str) -> torch.Tensor:
        return torch.empty(sum(rules[name].rows), *rules[name].columns, dtype=torch.bfloat16).uniform_(-0.03, 0.03)

    words = tokenizers.models.WordLevel({f"w{number}": number for number in range(100)}, "w0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words), eos_token="w1")
    write_hf(folder, arch, LazyTensors(rules, drawn, torch.bfloat16), "language_model", tokenizer)


def import_ckpt(source: HfWeights, to: Path) -> None:
    """NeMo's importer expects the parameter names of Transformer Engine, which our layers have."""
    plain = llama.LlamaConfig.__post_init__

    def without_engine(config: Any) -> None:
        vars(config).update(NEEDS_TRANSFORMER_ENGINE)
        plain(config)

    llama.LlamaConfig.__post_init__, base.local_layer_spec = without_engine, our_layers
    config = llm.LlamaConfig(num_layers=1, hidden_size=8, num_attention_heads=1)
    llm.import_ckpt(llm.LlamaModel(config), f"hf://{source.folder}", output_path=to)


STEPS: dict[str, Callable[..., None]] = {"import_ckpt": import_ckpt, "convert": starting_points.convert}
STEPS |= {"cut": starting_points.derive, "export": exporting.export_student}


def measured(step: str, allowed: int | None, *arguments: Any) -> tuple[float, int]:
    """`allowed` is what the process may allocate beyond its imports, the stacks of gloo's many threads included."""
    if allowed:
        resource.setrlimit(resource.RLIMIT_DATA, (1024 * _figure("status", "VmData") + allowed, -1))
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before, started = _figure("status", "VmRSS"), time.perf_counter()
    STEPS[step](*arguments)
    return time.perf_counter() - started, 1024 * (_figure("status", "VmHWM") - before)


def load(arch: Architecture, source: Path | HfWeights, layout: Layout) -> tuple[float, float]:
    """The seconds, and the most bytes that any rank reads over those that it holds."""
    rank = int(os.environ["RANK"])
    torch.distributed.init_process_group("gloo", store=open_store(), rank=rank, world_size=layout.ranks)
    parallel_state.initialize_model_parallel(layout.tensor, layout.pipeline)
    gpt = build_gpt(rank_config(arch, torch.bfloat16, layout, layout.padded_vocabulary(arch.vocab_size or 0)))
    torch.distributed.barrier()
    before, started = _figure("io", "rchar"), time.perf_counter()
    load_weights([gpt], source, "model", arch.vocab_size or 0)
    share = (_figure("io", "rchar") - before) / sum(weight.nbytes for weight in gpt.parameters())
    found = torch.tensor([time.perf_counter() - started, share])
    torch.distributed.all_reduce(found, torch.distributed.ReduceOp.MAX)
    return float(found[0]), float(found[1])
