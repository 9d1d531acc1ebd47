"""The loss of a case, from plain `transformers` in float64, and the gradients that a run stored."""

import torch
import torch.nn.functional as F
import transformers

from nemo_distill.hf.config import exported_family
from tests import reference, tiny
from tests.losses.reference import divergence
from tests.pairs.inputs import BETA1, CACHED_ENTRIES, LORA, NEW_TOKENS, loss_of, rows_of, teacher_of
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


def token_losses(case, inputs, student, projections):
    teachers = teachers_by_row(case, inputs) if case.teacher not in ("rows", "no_teacher") else [None] * 4
    loss, found = loss_of(case), []
    if case.teacher == "top_k_cache" or case.kind == "served":
        loss = loss | {"logits": loss.get("logits", {}) | {"top_k": CACHED_ENTRIES}}
    for number, (_, row, teacher_row) in enumerate(rows_of(case)):
        teacher = teachers[number]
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
    prompts = [reference.prompt_of(row) for _, row, _ in rows_of(case) if "labels" in row]
    decode = tiny.tokenizer().decode
    return [
        {
            owner: decode(reference.greedy(each[number], prompt, NEW_TOKENS)).removesuffix("</s>")
            for owner, each in models.items()
        }
        for number, prompt in enumerate(prompts)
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
