"""The models, rows and recipe of a case. Rows come with the tokens that they must give, worked out by hand."""

import contextlib
import dataclasses
import functools
from pathlib import Path

import pytest
import torch

from nemo_distill.launch.hardware import gpus
from nemo_distill.verify.server import StandIn
from tests import reference, tiny
from tests.crossing import tokenizers
from tests.data.test_indexed import write_pair
from tests.layouts import parallel
from tests.trial import Trial

BETA1, CACHED_ENTRIES, NEW_TOKENS, LORA = 0.5, 6, 6, {"rank": 4, "alpha": 6}
_EXPERTS = {"num_local_experts": 4, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    # No on-policy row has 33 tokens. Its last is no input of ours, and would turn the reference's to the long factors.
    "mistral": tiny.MIXED | tiny.longrope(16) | {"head_dim": 16, "original_max_position_embeddings": 32},
    "qwen2": tiny.MIXED | {"use_sliding_window": True},
    "gemma3_text": tiny.GEMMA | {"bos_token_id": 1, "eos_token_id": 2},
    "phi3": {"sliding_window": 8, "partial_rotary_factor": 0.5},
    "smollm3": tiny.YARN | {"no_rope_layers": [1, 0, 1, 0]},
    "mixtral": _EXPERTS,
    "qwen3_moe": _EXPERTS | {"head_dim": 16},
}
# A server's softmax spans the rows that pad its vocabulary, so that one has none.
_SIZES = {"student": {}, "teacher": {"hidden_size": 48, "vocab_size": 320}, "second": {}, "server": {"hidden_size": 48}}
_SIZES["foreign"] = {"hidden_size": 48}
_LOSSES = {
    "forward_kl": {},
    "reverse_kl": {"logits": {"divergence": "reverse_kl"}},
    "jsd": {"logits": {"divergence": "jsd", "beta": 0.3, "temperature": 2.0}},
    "top_k": {"logits": {"top_k": CACHED_ENTRIES}},
    "dft": {"lm": {"weight": 40, "dft": True}},
    "hidden": {"hidden": [{"student": "decoder.layers.0", "teacher": "decoder.layers.2"}]},
    "cross_tokenizer": {"logits": {"cross_tokenizer": True, "temperature": 2.0}},
}
OTHER_TOKENIZER = "other_bytes"
_TALKS = [("Name a bird", "A wren, or a rook"), ("2+2", "4"), ("Say hi", "hi there"), ("Où?", "Ici")]


def _ids(text):
    return tiny.tokenizer()(text).input_ids


def _answered(prompt, answer, after=""):
    first, second, third = map(_ids, (prompt, answer, after))
    return {"input_ids": first + second + third, "labels": [-100] * len(first) + second + [-100] * len(third)}


def rows_of(case):
    """(What the file holds, what the student reads, what the teacher reads), for each row."""
    if case.data == "ids":
        return [(row, row, row) for row in tiny.uneven_rows()[:4]]
    if case.data in ("text", "megatron"):
        end = "" if case.student == "classifier" else "</s>"
        rows = [({"text": " ".join(talk)}, {"input_ids": _ids(" ".join(talk) + end)}) for talk in _TALKS]
        return [(written, seen, seen) for written, seen in rows]
    found = []
    for question, answer in _TALKS:
        turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        written, prompt = {"messages": turns}, f"<s>user\n{question}</s>\n<s>assistant\n"
        ours = theirs = _answered(prompt, f"{answer}</s>", "\n")
        if case.data == "context":
            written["context"] = f"Say {answer}"
            theirs = _answered(f"<s>system\nSay {answer}</s>\n{prompt}", f"{answer}</s>", "\n")
        found.append((written, ours, theirs))
    return found


def loss_of(case):
    loss = {"lm": {"weight": 0.5}} | _LOSSES[case.loss]
    if case.loss == "hidden" and case.kind == "transformers":
        name = "transformer.h.2" if case.family == "gpt2" else "model.layers.2"
        loss["hidden"] = [loss["hidden"][0] | {"teacher": name}]
    if case.answers == "on_policy" and case.loss == "cross_tokenizer":
        return loss
    if case.answers == "on_policy" and case.loss != "forward_kl":
        return loss | {"logits": {"divergence": "reverse_kl"} | loss.get("logits", {})}
    return loss | ({"logits": {"divergence": "forward_kl"}} if case.answers == "on_policy" else {})


def teacher_of(case, row):
    """The model that teaches the row of this number. Rows of Megatron files all have their source's."""
    if case.kind == "several":
        return "second" if row % 2 and case.data != "megatron" else "teacher"
    return "server" if case.kind == "served" else "foreign" if case.loss == "cross_tokenizer" else "teacher"


def layout_of(case, name, accelerator="cpu"):
    """A teacher in its own layout has tensor 2, for which some need twice the ranks."""
    layout = parallel(name, accelerator)
    is_doubled = case.kind == "own_layout" and name in ("one", "pp2", "pp2-interleaved", "ep2")
    if accelerator == "gpu" and is_doubled and gpus().count < 2 * layout["devices"]:
        pytest.skip("needs more GPUs")
    return layout | {"devices": layout["devices"] * (1 + is_doubled)}


@dataclasses.dataclass(frozen=True)
class Inputs:
    folder: Path
    """Where the models lie that cases share."""
    servers: contextlib.ExitStack

    @functools.cache  # noqa: B019
    def _model(self, owner, family, num_labels):
        sizes = {"num_hidden_layers": 4} | _SIZES[owner]
        folder = self.folder / f"{owner}-{family}-{num_labels}"
        settings = {"family": family, "seed": list(_SIZES).index(owner), "num_labels": num_labels}
        save = functools.partial(tokenizers.save_model, kind=OTHER_TOKENIZER) if owner == "foreign" else tiny.save_model
        return save(folder, **settings | sizes | _FAMILIES.get(family, {}))

    def model(self, owner, case, kind=None):
        return self._model(owner, case.family, 3 if (kind or case.student) == "classifier" else None)

    @functools.cache  # noqa: B019
    def _as_nemo(self, model, task):
        """A run that learns nothing leaves the model as a NeMo checkpoint."""
        rows = str(tiny.write_rows(self.folder / "rows.jsonl", [{"input_ids": [5, 6], "label": 1}]))
        recipe = {"student": {"weights": str(model)}, "task": task, "loss": {"lm": {"weight": 1}}, "optim": {"lr": 0}}
        recipe |= {"data": {"train": rows, "validation": rows, "seq_length": 8}, "logging": {"tensorboard": False}}
        recipe["train"] = {"steps": 1, "global_batch_size": 1, "precision": "fp32", "accelerator": "cpu"}
        return Trial.of(self.folder, recipe | {"export": {"hf": False}}, f"nemo-{model.name}").run().path / "student"

    @functools.cache  # noqa: B019
    def _url(self, model):
        return self.servers.enter_context(StandIn(model).serving())

    def top_three(self, case, row):
        """The log-probabilities that rows bring."""
        with torch.no_grad():
            teacher = reference.load(self.model("teacher", case, kind="whole"))
            return reference.outputs(teacher, row)[0].log_softmax(1).topk(3)

    def _data(self, case, folder):
        rows = rows_of(case)
        if case.data == "megatron":
            source = {"path": str(write_pair(folder / "rows", [[seen["input_ids"]] for _, seen, _ in rows]))}
            return source | ({"teacher": "teacher"} if case.kind == "several" else {})
        written = []
        for number, (row, seen, _) in enumerate(rows):
            if case.student == "classifier":
                row = {name: value for name, value in row.items() if name != "labels"} | {"label": number % 3}
            if case.teacher == "rows":
                top = self.top_three(case, seen)
                row = row | {"logprobs_indices": top.indices.tolist(), "logprobs_vals": top.values.tolist()}
            written.append(row | ({"teacher": teacher_of(case, number)} if case.kind == "several" else {}))
        return str(tiny.write_rows(folder / "rows.jsonl", written))

    def _teacher(self, case, folder, task, owner):
        if case.teacher in ("rows", "no_teacher"):
            return None
        model = self.model(owner, case)
        # With as many entries as tokens, a sample is the whole distribution.
        caches = {"top_k_cache": {"k": CACHED_ENTRIES}, "sample_cache": {"mode": "sample", "k": tiny.VOCABULARY}}
        cache = (
            {"cache": {"path": str(folder / f"cache-{owner}")} | caches[case.teacher]} if case.teacher in caches else {}
        )
        if case.kind == "served":
            return {
                "url": self._url(model),
                "top_k": CACHED_ENTRIES,
                "api": "sglang" if case.data == "ids" else "vllm",
            } | cache
        keys = {"own_layout": {"parallel": {"tensor": 2}}, "transformers": {"backend": "transformers"}}.get(
            case.kind, {}
        )
        return {"weights": str(self._as_nemo(model, task) if case.teacher == "nemo" else model)} | cache | keys

    def trial(self, case, folder, accelerator="cpu"):
        """Each of its two steps takes all rows equally often: conversations are packed in pairs, and come twice."""
        task, data = "single_label" if case.student == "classifier" else "language_model", self._data(case, folder)
        student = {"weights": str(self.model("student", case))}
        if case.kind == "several":
            teachers = {"teachers": {name: self._teacher(case, folder, task, name) for name in ("teacher", "second")}}
        else:
            teachers = {"teacher": self._teacher(case, folder, task, teacher_of(case, 0))}
        if case.student == "random":
            sizes = {"num_layers": 4, "hidden_size": 32, "num_attention_heads": 4, "init_method_std": 0.15}
            student = {"config": sizes | ({"kv_channels": 8} if case.family == "gpt2" else {})}
        prune = {"num_attention_heads": 2} | ({"hidden_size": 16} if case.family in ("gpt2", "gemma3_text") else {})
        kinds = {"pruned": {"prune": prune}, "lora": {"lora": LORA}, "quantized": {"quantize": "int4"}}
        # The second of two stages has nothing to train. The gradient must pass through it.
        kinds["frozen"] = {"freeze": ["embedding", "decoder.layers.[23]", "*final_layernorm", "output_layer"]}
        student |= kinds.get(case.student, {})
        train = {"steps": 2, "global_batch_size": 4, "save_every": 1, "eval_every": 2, "precision": "fp32"}
        recipe = {
            **teachers,
            "student": student,
            "tokenizer": str(self.model("student", case)),
            "task": task,
            "data": {"train": data, "validation": data, "seq_length": 80, "pack": case.data in ("chat", "context")},
            "loss": loss_of(case),
            "optim": {"lr": 0.01, "clip_grad": 0, "betas": [BETA1, 0.95]},
            "train": train | {"accelerator": accelerator, "on_policy": float(case.answers == "on_policy")},
            "sampling": {"max_new_tokens": NEW_TOKENS, "temperature": 0},
            "eval": {"samples": 4 * (case.student != "classifier")},
            "parallel": layout_of(case, case.layout, accelerator),
            "logging": {"tensorboard": False},
        }
        return Trial.of(folder, recipe)
