"""Runs a recipe at its real size on the simulated GPU, and says what a real one would object to.

Models with experts cannot run on it, as routing needs values.
"""

import collections
import dataclasses
import random
import types
from pathlib import Path

import numpy as np

from nemo_distill import load_recipe
from nemo_distill.data.corpus import prepare_corpus
from nemo_distill.data.crossing.buckets import Buckets
from nemo_distill.data.crossing.pairs import Crossing
from nemo_distill.data.crossing.rows import PairedMaker
from nemo_distill.data.crossing.vocabulary import Vocabulary
from nemo_distill.data.forms import RowMaker
from nemo_distill.data.prompts import PromptMaker
from nemo_distill.data.tokenizer import Tokenizer
from nemo_distill.families import FAMILIES
from nemo_distill.plan.constraints import LayoutConstraints
from nemo_distill.plan.job import Asking, Job
from nemo_distill.plan.machine import Machine
from nemo_distill.plan.placement import place
from nemo_distill.plan.specs import ModelCheckpoint, TeacherSpec
from nemo_distill.plan.workload import Workload
from nemo_distill.specs.architecture import Architecture
from nemo_distill.specs.quantization import Quantization
from nemo_distill.specs.selection import pruned_architecture
from tests import in_rank, tiny

RECIPES = Path(__file__).parents[2] / "recipes"
MOST_SYNCS = 4  # in a step


def _shape(family, layers, hidden, ffn, heads, groups, vocabulary, tied=False, **fields):
    sizes = {"num_layers": layers, "hidden_size": hidden, "ffn_hidden_size": ffn, "vocab_size": vocabulary}
    sizes |= {"num_attention_heads": heads, "num_query_groups": groups, "seq_length": 32_768}
    return Architecture(family=family, share_embeddings_and_output_weights=tied, **sizes, **fields)


_GEMMA = FAMILIES["gemma3_text"].fixed | {"kv_channels": 256, "activation_func": "gelu_tanh", "rotary_base": 1e6}
_GEMMA |= {"window_size": (511, 0), "window_attn_skip_freq": 6, "rotary_base_local": 1e4}
_QWEN3 = {"kv_channels": 128, "qk_layernorm": True}
MODELS = {
    "hf://google/gemma-3-4b-it": _shape("gemma3_text", 34, 2560, 10_240, 8, 4, 262_208, True, **_GEMMA),
    "hf://google/gemma-3-1b-it": _shape("gemma3_text", 26, 1152, 6912, 4, 1, 262_144, True, **_GEMMA),
    "hf://meta-llama/Llama-3.1-70B": _shape("llama", 80, 8192, 28_672, 64, 8, 128_256, scale_factor=8),
    "hf://meta-llama/Llama-3.1-8B": _shape("llama", 32, 4096, 14_336, 32, 8, 128_256, scale_factor=8),
    "hf://meta-llama/Llama-3.2-1B": _shape("llama", 16, 2048, 8192, 32, 8, 128_256, True, scale_factor=32),
    "hf://Qwen/Qwen2.5-7B-Instruct": _shape("qwen2", 28, 3584, 18_944, 28, 4, 152_064, add_qkv_bias=True),
    "hf://Qwen/Qwen2.5-0.5B-Instruct": _shape("qwen2", 24, 896, 4864, 14, 2, 151_936, True, add_qkv_bias=True),
    "hf://Qwen/Qwen2.5-72B-Instruct": _shape("qwen2", 80, 8192, 29_568, 64, 8, 152_064, add_qkv_bias=True),
    "hf://Qwen/Qwen2.5-1.5B-Instruct": _shape("qwen2", 28, 1536, 8960, 12, 2, 151_936, True, add_qkv_bias=True),
    "hf://Qwen/Qwen3-8B": _shape("qwen3", 36, 4096, 12_288, 32, 8, 151_936, **_QWEN3),
    "hf://Qwen/Qwen3-1.7B": _shape("qwen3", 28, 2048, 6144, 16, 8, 151_936, True, **_QWEN3),
    "hf://HuggingFaceTB/SmolLM2-360M": _shape("llama", 32, 960, 2560, 15, 5, 49_152, True),
    "hf://HuggingFaceTB/SmolLM2-135M": _shape("llama", 30, 576, 1536, 9, 3, 49_152, True),
}


@dataclasses.dataclass
class RandomCache:
    """Answers as a filled teacher cache does."""

    entries: int
    settings: dict

    def read(self, split, sequence):
        count = sum(segment.target_count for segment in sequence.segments)
        found = {"indices": np.tile(np.arange(self.entries), (count, 1)), "rest": np.full(count, -1, np.float32)}
        found["logprobs"] = np.full((count, self.entries), -5, np.float32)
        return found | ({"teacher_ce": found["rest"]} if split == "validation" else {})


def _crossing(tokenizer, *sizes):
    """Of these sizes. Beyond the tokenizer's own tokens, both sides have the first 100,000 of some words."""
    small, sides = Vocabulary.of(tokenizer, tokenizer.size, [2], ""), []
    for side, size in enumerate(sizes):
        words = [f"{n:x} " if n < 100_000 else f"{n % 7919:x} {n}{side}" for n in range(size - len(small))]
        more = {"names": small.names + words, "spellings": small.spellings + [word.encode() for word in words]}
        sides.append(dataclasses.replace(small, **more))
    return Crossing(*sides, Buckets.of(*sides), 32_768)


def workload_of(job):
    """What `check` would estimate from."""
    recipe, live = job.recipe, job.teacher.live
    constraints = LayoutConstraints.of({"student": job.student.arch}, live, recipe)
    return Workload(constraints, job.layout, Machine.of(recipe, "gpu", elsewhere=True))


@dataclasses.dataclass
class Outcome:
    job: Job
    logs: dict
    """By phase; see `device.Log` and `rank.simulate`."""

    @property
    def peak_bytes(self):
        return max(log.peak_bytes for log in self.logs.values())

    def problems(self):
        found, steps = [fault for log in self.logs.values() for fault in log.faults], collections.defaultdict(list)
        for phase, log in self.logs.items():
            if phase.endswith("/micro-batches"):
                found += [f"a sync in a micro-batch: {sync}" for sync in log.syncs]
            elif phase.endswith("/token"):
                found += [f"a sync for a token: {sync}" for sync in log.syncs]
            elif phase.startswith("step") and not phase.endswith("/sampling"):
                steps[phase] += log.syncs
        return found + [
            f"{len(syncs)} syncs in {step}: {syncs}" for step, syncs in steps.items() if len(syncs) > MOST_SYNCS
        ]


@dataclasses.dataclass
class SimulatedGpu:
    folder: Path

    def job(self, name, *overrides, micro_batches=2):
        """A shipped recipe, on packed rows of many lengths. A rank gets as few micro-batches as show its schedule."""
        recipe = load_recipe(RECIPES / f"{name}.yaml", ["train.accelerator=gpu", "train.precision=bf16", *overrides])
        teacher = recipe.teacher and MODELS[recipe.teacher.weights].overridden(recipe.teacher.config, "", set)
        student = (
            MODELS[recipe.student.weights].overridden(recipe.student.config, "", set)
            if recipe.student.weights
            else teacher
        )
        student = pruned_architecture(student, recipe.student.prune) if recipe.student.prune else student
        kind = "regrouped" if recipe.teacher.parallel or recipe.loss.logits.cross_tokenizer else "colocated"
        spec = TeacherSpec(kind, section=recipe.teacher, checkpoint=ModelCheckpoint(teacher, None, "teacher"))
        layout = place(LayoutConstraints.of({"student": student}, [spec], recipe, trains=False), elsewhere=True)
        train, length, draw = recipe.train, recipe.data.seq_length, random.Random(0)
        train.global_batch_size, train.epochs = train.micro_batch_size * layout.data * micro_batches, None
        train.eval_every = train.save_every = 1000
        recipe.output_dir, recipe.optim.min_lr = str(self.folder / "run"), 0.0
        sizes = [draw.randrange(length // 16, length // 2) for _ in range(40)] + [length] * (not train.on_policy)
        for split, counts in (("train", sizes), ("validation", [9])):
            records = [{"input_ids": [5] * count} for count in counts]
            if train.on_policy:  # prompts alone
                records = [record | {"labels": [-100] * len(record["input_ids"])} for record in records]
            if recipe.loss.logits.cross_tokenizer:
                records = [{"text": "a" * (count - 1)} for count in counts]
            rows = tiny.write_rows(self.folder / f"{split}.jsonl", records)
            setattr(recipe.data, split, [recipe.data.train[0].model_copy(update={"path": str(rows)})])
        tiny.tokenizer().save_pretrained(self.folder / "tokenizer")
        tokenizer = Tokenizer(self.folder / "tokenizer")
        maker = PromptMaker(tokenizer, recipe.data) if train.on_policy else RowMaker(tokenizer)
        if recipe.loss.logits.cross_tokenizer:
            maker = PairedMaker(maker, maker, _crossing(tokenizer, student.vocab_size, teacher.vocab_size))
        corpus = prepare_corpus(recipe.data, maker, lambda *_: None)
        if cache := recipe.teacher.cache:
            spec = TeacherSpec("cached", cache=RandomCache(recipe.teacher.cache_entries, {"mode": cache.mode}))
        vocab_size = student.vocab_size if corpus.crossing else min(student.vocab_size, teacher.vocab_size)
        quantization = Quantization.of(recipe.student.quantize, student, [[1.0] * 4] * student.num_layers)
        own = ModelCheckpoint(student, None, "student", quantization)
        return Job(recipe, layout, corpus, vocab_size, own, spec, asking=Asking([2]))

    def run(self, job, rank=0, steps=1, done=0, fault=None):
        """`fault` names a function of `faults.py`, which spoils the trainer."""
        logs = in_rank.run(self.folder, "tests.simulated.rank:simulate", job, rank, done, steps, fault)
        return Outcome(job, {phase: types.SimpleNamespace(**log) for phase, log in logs.items()})

    def check(self, *arguments, **options):
        """`run`, which must show no mixed devices, no sync in a micro-batch, and few in a step."""
        outcome = self.run(*arguments, **options)
        assert not outcome.problems(), "\n".join(dict.fromkeys(outcome.problems()))
        return outcome
