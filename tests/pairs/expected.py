"""The loss of a case, from plain `transformers` in float64, and the gradients that a run stored."""

import functools

import torch
import torch.nn.functional as F
import transformers

from nemo_distill.hf.config import exported_family
from tests import reference, tiny
from tests.crossing import tokenizers
from tests.crossing.definition import Definition, chat_side, text_side
from tests.losses.reference import divergence
from tests.pairs.inputs import BETA1, CACHED_ENTRIES, LORA, NEW_TOKENS, OTHER_TOKENIZER, loss_of, rows_of, teacher_of
from tests.trial import by_hf_name, unstacked


def load(case, folder):
    is_classifier = case.student == "classifier"
    kind = transformers.AutoModelForSequenceClassification if is_classifier else transformers.AutoModelForCausalLM
    return reference.load(folder, kind)


def _classifier_loss(student, teacher, row, label, loss, projections):
    ours = student(ids := torch.tensor([row["input_ids"]]), output_hidden_states=True)
    total = loss["lm"]["weight"] * F.cross_entropy(ours.logits, torch.tensor([label]), reduction="none")
    if teacher is None:
        return total
    with torch.no_grad():
        theirs = teacher(ids, output_hidden_states=True)
    logits = loss.get("logits", {})
    name, heat = logits.get("divergence", "forward_kl"), logits.get("temperature", 1)
    total = total + heat**2 * divergence(name, ours.logits / heat, theirs.logits / heat, logits.get("beta", 0.1))
    for pair in loss.get("hidden", []):
        first, second = (int(pair[owner].rpartition(".")[2]) + 1 for owner in ("student", "teacher"))
        projected = F.linear(
            ours.hidden_states[first][:, -1], *(projections[f"projections.0.{p}"] for p in ("weight", "bias"))
        )
        total = total + 1 - F.cosine_similarity(projected, theirs.hidden_states[second][:, -1])
    return total


def teachers_by_row(case, inputs):
    owners = [teacher_of(case, number) for number in range(len(rows_of(case)))]
    loaded = {owner: load(case, inputs.model(owner, case)) for owner in set(owners)}
    return [loaded[owner] for owner in owners]


@functools.cache
def _definition():
    return Definition(tiny.tokenizer(), tokenizers.tokenizer(OTHER_TOKENIZER))


def _teachers_prompt(written):
    return _definition().teacher.tokenizer.apply_chat_template(written["messages"][:1], add_generation_prompt=True)


def _across_tokenizers(case, student, teacher, written, row):
    definition, loss = _definition(), loss_of(case)
    words = definition.student.tokenizer, definition.teacher.tokenizer
    if case.answers == "on_policy":
        answer = reference.greedy(student, prompt := reference.prompt_of(row), NEW_TOKENS)
        *sides, text = definition.on_policy(prompt, answer, _teachers_prompt(written))
        loss |= {"lm": {}}
    elif case.data == "text":
        sides, text = [text_side(one, written["text"]) for one in words], written["text"].encode()
    else:
        sides, text = [chat_side(one, written["messages"]) for one in words], written["messages"][1]["content"].encode()
    return definition.losses(definition.targets(student, teacher, *sides, [text]), loss)


def token_losses(case, inputs, student, projections):
    teachers = teachers_by_row(case, inputs) if case.teacher not in ("rows", "no_teacher") else [None] * 4
    loss, found = loss_of(case), []
    if case.teacher == "top_k_cache" or case.kind == "served":
        loss = loss | {"logits": loss.get("logits", {}) | {"top_k": CACHED_ENTRIES}}
    for number, (written, row, teacher_row) in enumerate(rows_of(case)):
        teacher = teachers[number]
        if case.loss == "cross_tokenizer":
            found.append(_across_tokenizers(case, student, teacher, written, row))
            continue
        if case.student == "classifier":
            found.append(_classifier_loss(student, teacher, row, number % 3, loss, projections))
            continue
        if case.answers == "on_policy":
            prompt, loss = reference.prompt_of(row), loss | {"lm": {}}
            row = teacher_row = reference.answered(prompt, reference.greedy(student, prompt, NEW_TOKENS))
        found.append(reference.row_losses(student, teacher, row, loss, projections, teacher_row))
        if case.teacher == "rows":
            top, ours = inputs.top_three(case, row), reference.outputs(student, row)[0].log_softmax(1)
            found[-1] = found[-1] - (top.values.exp() * ours.gather(1, top.indices)).sum(1)
    return torch.cat(found)


def samples(case, inputs, student):
    """Each model's greedy answers to the rows that have a prompt."""
    models = {"student": [student] * 4} | (
        {"teacher": teachers_by_row(case, inputs)} if case.teacher in ("live", "nemo") else {}
    )

    def answer(owner, model, written, row):
        if owner == "teacher" and case.loss == "cross_tokenizer":
            words = _definition().teacher.tokenizer
            ids = reference.greedy(model, _teachers_prompt(written), NEW_TOKENS, (0, 2), len(words))
            return words.decode(ids[:-1] if ids[-1] in (0, 2) else ids)
        return (
            tiny.tokenizer().decode(reference.greedy(model, reference.prompt_of(row), NEW_TOKENS)).removesuffix("</s>")
        )

    return [
        {owner: answer(owner, each[number], written, row) for owner, each in models.items()}
        for number, (written, row, _) in enumerate(rows_of(case))
        if "labels" in row
    ]


def for_adapters(trial, gradients):
    """By the chain rule, from those of the merged weights, under the names and in the shapes of a checkpoint."""
    arch, weights, found = trial.folder.record().student, trial.stored(step=1), {}
    for rule in exported_family(arch).weights(arch):
        module = rule.ours.removesuffix(".weight")
        names = [f"{module}.adapter.linear_{side}.weight" for side in ("in", "out")]
        try:
            first, second = (unstacked(weights, name).double() for name in names)
        except KeyError:
            continue
        merged = reference.joined(rule, [gradients[name] for name in rule.theirs]) * LORA["alpha"] / LORA["rank"]
        found |= dict(zip(names, (second.T @ merged, merged @ first.T), strict=True))
    return found


def second_gradients(trial, names=None):
    """From AdamW's first moments. By the names of `transformers`, unless Megatron's `names` are given."""
    before, after = (trial.stored("optimizer.exp_avg.module.", step) for step in (1, 2))
    tensors = {}
    for key in after:  # Another layout pads the vocabulary to another length.
        rows = min(len(before[key]), len(after[key]))
        tensors[key] = (after[key][:rows] - BETA1 * before[key][:rows]) / (1 - BETA1)
    if names:
        return {name: unstacked(tensors, name) for name in names}
    return by_hf_name(tensors, trial.folder.record().student)
