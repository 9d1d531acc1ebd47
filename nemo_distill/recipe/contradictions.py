"""The rules between a recipe's sections. Each section checks its own keys."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from nemo_distill.arithmetic import round_up
from nemo_distill.errors import suggestion
from nemo_distill.recipe.generation import ANSWER_METRICS
from nemo_distill.recipe.teacher import NAME, teacher_key

if TYPE_CHECKING:
    from nemo_distill.recipe.schema import Recipe


def contradictions(recipe: "Recipe") -> Iterator[str]:
    """The ways in which sections contradict one another, each with its remedy."""
    yield from _cross_tokenizer_problems(recipe)
    yield from _routing_problems(recipe)
    yield from _teacher_problems(recipe)
    yield from _on_policy_problems(recipe)
    yield from _other_problems(recipe)


def _validation_metrics(recipe: "Recipe") -> list[str]:
    """Those that `train.best` may name. Some need a teacher, which rows of data may bring."""
    if recipe.task == "regression":
        return ["mse", "mse_to_teacher"]
    others = ["accuracy"] if recipe.task != "language_model" else ANSWER_METRICS if recipe.eval.score else []
    in_bytes = ["student_bits_per_byte"] if recipe.loss.logits.cross_tokenizer else []
    return ["kl", "student_ce", "top1_agreement", *others, *in_bytes]


def _cross_tokenizer_problems(recipe: "Recipe") -> Iterator[str]:
    key, logits, teacher = "loss.logits.cross_tokenizer", recipe.loss.logits, recipe.teacher
    if not logits.cross_tokenizer:
        for name, one in recipe.named_teachers.items():
            for own, runs in (("tokenizer", "tokenizer"), ("chat_template", "data.chat_template")):
                if getattr(one, own):
                    yield f"{teacher_key(name)}.{own} needs {key}: true; for the one that both models share, set {runs}"
        return
    if recipe.teachers:
        yield f"{key} pairs the student with one model, and cannot stand beside teachers; give teacher.weights"
    if not teacher:
        yield f"{key} needs a teacher; give teacher.weights, or remove the key"
        return
    unusable = {
        "teacher.url": teacher.url and "a server's top-k lacks most tokens of a bucket; give teacher.weights",
        "teacher.cache": teacher.cache and "a cache lacks most tokens of a bucket; remove it",
        "loss.logits.top_k": logits.top_k and "the buckets need the whole vocabulary; remove it",
        "loss.hidden": recipe.loss.hidden and "the models' states lie at different tokens; remove it",
        f"loss.logits.divergence={logits.divergence}": logits.divergence != "forward_kl"
        and "the teacher's masked buckets have no probability; use forward_kl",
        f"task {recipe.task}": recipe.task != "language_model" and "it compares next tokens; remove the key",
    }
    yield from (f"{name} does not work with {key}, as {reason}" for name, reason in unusable.items() if reason)


def _routing_problems(recipe: "Recipe") -> Iterator[str]:
    if recipe.teacher and recipe.teachers:
        yield "teachers cannot stand beside teacher; move that one into teachers, under a name"
    for name in recipe.teachers or ():
        if not NAME.fullmatch(name):
            yield f"teachers: {name!r} is no name; use letters, digits, _ and -, and start with a letter"
    for split in ("train", "validation"):
        for number, source in enumerate(getattr(recipe.data, split) or ()):
            if source.teacher and source.teacher not in (recipe.teachers or ()):
                advice = suggestion(source.teacher, recipe.teachers) if recipe.teachers else "add it, or remove the key"
                yield f"data.{split}.{number}.teacher: {source.teacher!r} is not among `teachers`; {advice}"
    if recipe.teachers and recipe.loss.hidden:
        yield "loss.hidden pairs the student with one model, and cannot stand beside teachers; remove one"
    if len(set(recipe.teacher_caches.values())) < len(recipe.teacher_caches):
        yield "teachers: two have the same cache.path; give each a folder of its own"


def _teacher_problems(recipe: "Recipe") -> Iterator[str]:
    logits, teachers = recipe.loss.logits, recipe.named_teachers
    is_any_dense = any(not (one.cache or one.url) for one in teachers.values())
    for name, one in teachers.items():
        key = teacher_key(name)
        if recipe.task != "language_model":
            unusable = {"cache": one.cache, "url": one.url, "backend: transformers": one.backend == "transformers"}
            yield from (f"{key}.{k} does not apply to task {recipe.task}; remove it" for k in unusable if unusable[k])
        if recipe.train.on_policy and one.cache:
            yield f"train.on_policy needs a teacher that can score new text, which {key}.cache cannot; remove one"
        if one.cache and recipe.loss.hidden:
            yield "loss.hidden needs a live teacher, as a cache holds no hidden states; remove it or teacher.cache"
        if one.cache and logits.top_k and not is_any_dense:
            yield f"loss.logits.top_k applies to a live teacher; with a cache, set {key}.cache.k"
        if one.cache and one.cache.mode == "sample" and logits.divergence != "forward_kl":
            yield f"loss.logits.divergence={logits.divergence} cannot come from samples; use mode top_k"
        if (one.cache or one.url) and logits.renormalize:
            yield f"loss.logits.renormalize drops the bucket, which {key} is served or cached with; remove it"
        if not one.url:
            continue
        if recipe.loss.hidden:
            yield "loss.hidden needs the teacher's weights, as a server gives no hidden states; remove it"
        if logits.top_k and not is_any_dense and logits.top_k != one.server_entries:
            yield f"loss.logits.top_k applies to a teacher's weights; for a server, set {key}.top_k"
        if logits.temperature != 1:
            yield f"{key}.url gives log-probabilities at temperature 1 alone; remove loss.logits.temperature"


def _on_policy_problems(recipe: "Recipe") -> Iterator[str]:
    if not recipe.train.on_policy:
        return
    if recipe.task != "language_model":
        yield f"train.on_policy does not apply to task {recipe.task}; remove it"
    if not recipe.named_teachers:
        yield (
            "train.on_policy needs a teacher that can score new text, which rows' log-probabilities "
            "(logprobs_indices) cannot; give teacher.weights"
        )
    if not (recipe.loss.logits.weight or recipe.loss.hidden):
        yield "train.on_policy would learn nothing, as loss.lm leaves out the student's answers; set loss.logits"
    if recipe.loss.balance == "nemo" and recipe.loss.lm.weight:
        yield "loss.balance=nemo rescales to loss.lm, which leaves out the answers of train.on_policy; use fixed"
    if recipe.train.global_batch_size % recipe.copies:
        yield (
            f"train.global_batch_size={recipe.train.global_batch_size} counts answers, and is not a multiple of "
            f"sampling.samples={recipe.copies}; use {round_up(recipe.train.global_batch_size, recipe.copies)}"
        )


def _other_problems(recipe: "Recipe") -> Iterator[str]:
    logits = recipe.loss.logits
    if recipe.student.is_from_teacher and not (recipe.teacher and recipe.teacher.weights):
        lack = "prune has nothing to cut from" if recipe.student.prune else "quantize has nothing to quantise"
        yield f"student.{lack}; give teacher.weights or student.weights"
    if recipe.student.quantize and recipe.train.layers == "transformer_engine":
        yield "student.quantize runs on portable layers; remove train.layers"
    if (best := recipe.train.best) and best not in (known := _validation_metrics(recipe)):
        remedy = "set eval.score" if best in ANSWER_METRICS and recipe.task == "language_model" else ""
        yield f"train.best: this run's validation has no {best}; {remedy or 'use one of ' + ', '.join(known)}"
    if not recipe.named_teachers and (recipe.loss.hidden or logits.top_k):
        yield "loss.hidden and loss.logits.top_k need a teacher; give teacher.weights"
    if recipe.task != "language_model":
        unusable = {
            "loss.logits.top_k": logits.top_k,
            "eval.score": recipe.eval.score,
            "eval.samples": recipe.eval.samples,
            "loss.lm.dft": recipe.loss.lm.dft,
            "loss.logits.divergence": logits.divergence != "forward_kl" and recipe.task != "single_label",
            "loss.logits.temperature": logits.temperature != 1 and recipe.task == "regression",
            "data.isolate_documents: false": not recipe.data.isolate_documents,
        }
        yield from (f"{key} does not apply to task {recipe.task}; remove it" for key, on in unusable.items() if on)
    elif recipe.num_labels:
        yield "num_labels needs task: single_label, multi_label or regression"
