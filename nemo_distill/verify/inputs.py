"""Writes the twins as Hugging Face folders, and rows of very uneven lengths for them. Runs in one CPU process."""

import json
import random
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

from nemo_distill.hf.config import hf_config
from nemo_distill.recipe import Recipe
from nemo_distill.specs.architecture import Architecture
from nemo_distill.specs.layout import Layout
from nemo_distill.verify import twins
from nemo_distill.verify.cases import Case

_LETTERS = "abcde"


def model_class(arch: Architecture) -> Any:
    return transformers.AutoModelForSequenceClassification if arch.num_labels else transformers.AutoModelForCausalLM


def hf_model(arch: Architecture, task: str) -> Any:
    config = {"pad_token_id": None} | hf_config(arch, task)  # A family's default may lie beyond a twin's vocabulary.
    return model_class(arch).from_config(transformers.AutoConfig.for_model(**config)).eval()


def _tokenizer(words: int, recipe: Recipe, owner: str) -> Any:
    """Across tokenizers, each model merges the letters in its own way. Otherwise rows are ids."""
    names, merges, draw = ["w0", "w1", *_LETTERS], list[tuple[str, str]](), random.Random(owner)
    while recipe.loss.logits.cross_tokenizer and len(names) < words:
        first, second = draw.choice(names[2:]), draw.choice(_LETTERS)
        if first + second not in names:
            names.append(first + second)
            merges.append((first, second))
    numbered = tokenizers.models.WordLevel({f"w{number}": number for number in range(words)}, "w0")
    model = tokenizers.models.BPE(dict(zip(names, range(words), strict=True)), merges) if merges else numbered
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(model), eos_token="w1")


def _write_model(folder: Path, arch: Architecture, recipe: Recipe, words: int) -> None:
    model = hf_model(arch, recipe.task)
    for name, weight in model.named_parameters():
        if weight.dim() == 1:  # Norms of ones and biases of zeros would hide a mix-up.
            weight.data.normal_(float(name.endswith("weight") and not arch.layernorm_zero_centered_gamma), 0.2)
        weight.data.copy_(weight.bfloat16())  # Both precisions start from the same numbers.
    model.save_pretrained(folder)
    _tokenizer(words, recipe, folder.name).save_pretrained(folder)


def _row(draw: random.Random, recipe: Recipe, words: int, num_labels: int | None) -> dict[str, Any]:
    ids = [draw.randrange(2, words) for _ in range(draw.choice((5, 12, 23, 37, 70)))]
    routed = {"teacher": draw.choice(sorted(recipe.teachers))} if recipe.teachers else {}
    if num_labels:
        labels = {
            "single_label": draw.randrange(num_labels),
            "multi_label": [float(draw.random() < 0.5) for _ in range(num_labels)],
            "regression": [draw.gauss() for _ in range(num_labels)],
        }
        return {"input_ids": ids, "label": labels[recipe.task]} | routed
    prompt = draw.randrange(1, len(ids) - 1)
    if recipe.loss.logits.cross_tokenizer:
        text = "".join(_LETTERS[number % len(_LETTERS)] for number in ids)
        return {"prompt": text[:prompt], "completion": text[prompt:]}
    row: dict[str, Any] = {"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]}
    if not recipe.named_teachers and not recipe.loss.lm.weight:  # Then the rows are the teacher.
        row["logprobs_indices"] = [draw.sample(range(words), 2) for _ in ids[prompt:]]
        row["logprobs_vals"] = [[-0.5, -1.5] for _ in ids[prompt:]]
    return row | routed


def write_inputs(cases: list[tuple[Case, Layout, Path]]) -> None:
    for case, layout, folder in cases:
        words, draw = twins.vocabulary(layout), random.Random(0)
        torch.manual_seed(0)
        for teacher in twins.teachers_of(case, layout):
            _write_model(folder / teacher.key, teacher.arch, case.recipe, words)
        _write_model(folder / "student", twin := twins.twin_of(case.student, layout, False), case.recipe, words)
        for name, count in (("train", 8 * twins.global_batch_size(case, layout)), ("validation", 6)):
            rows = (_row(draw, case.recipe, words, twin.num_labels) for _ in range(count))
            (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
