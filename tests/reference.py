"""What a step must give: plain `transformers` and PyTorch in float64, one row at a time."""

import pytest
import torch
import torch.nn.functional as F
import transformers

from tests.losses.reference import divergence
from tests.tiny import VOCABULARY


def load(folder, kind=transformers.AutoModelForCausalLM):
    model = kind.from_pretrained(folder, dtype=torch.float64).eval()
    model.get_input_embeddings().padding_idx = None  # A model may draw the pad token, which then learns like any other.
    return model


def _module(model, megatron_name):
    if not megatron_name.startswith(("decoder", "embedding")):  # It is that of transformers already.
        return model.get_submodule(megatron_name)
    megatron_name = "decoder.final_layernorm" if megatron_name == "decoder" else megatron_name
    if model.config.model_type == "gpt2":
        ends = {"embedding": "drop", "decoder.final_layernorm": "ln_f"}
        name = megatron_name.replace("decoder.layers", "h").replace("self_attention", "attn")
        return model.transformer.get_submodule(ends.get(megatron_name, name))
    ends = {"embedding": "embed_tokens", "decoder.final_layernorm": "norm"}
    name = ends.get(megatron_name, megatron_name.removeprefix("decoder.").replace("self_attention", "self_attn"))
    return model.model.get_submodule(name)


def outputs(model, row, names=()):
    """Logits and named modules' outputs at the positions that have a target, and those targets."""
    states = {}
    hooks = [
        _module(model, name).register_forward_hook(lambda _m, _i, out, name=name: states.update({name: out}))
        for name in names
    ]
    logits = model(torch.tensor([row["input_ids"]])).logits[0, :-1, :VOCABULARY]
    for hook in hooks:
        hook.remove()
    labels = torch.tensor(row.get("labels", row["input_ids"])[1:])
    chosen = labels >= 0
    states = {name: (out[0] if isinstance(out, tuple) else out)[0, :-1][chosen] for name, out in states.items()}
    return logits[chosen], states, labels[chosen]


@torch.no_grad()
def greedy(model, prompt, limit, ends=(2,), words=VOCABULARY):
    """The new tokens, each from a pass over the whole text."""
    answer = []
    while len(answer) < limit and not set(answer[-1:]) & set(ends):
        answer.append(model(torch.tensor([[*prompt, *answer]])).logits[0, -1, :words].argmax().item())
    return answer


def prompt_of(row):
    return row["input_ids"][: next(place for place, label in enumerate(row["labels"]) if label >= 0)]


def answered(prompt, answer):
    return {"input_ids": [*prompt, *answer], "labels": [-100] * len(prompt) + answer}


def with_bucket(logits, kept):
    """Log-probabilities of the kept ids, and of all others together."""
    logs = logits.log_softmax(-1)
    return torch.cat([logs.gather(1, kept), logs.scatter(1, kept, -torch.inf).logsumexp(1, keepdim=True)], 1)


def row_losses(student, teacher, row, loss, projections=None, teacher_row=None):
    """Each target token's loss."""
    logits, lm, pairs = loss.get("logits", {}), loss.get("lm", {}), loss.get("hidden", [])
    ours, our_states, labels = outputs(student, row, [pair["student"] for pair in pairs])
    entropy = F.cross_entropy(ours, labels, reduction="none")
    total = lm.get("weight", 0) * entropy * (entropy.detach().neg().exp() if lm.get("dft") else 1)
    if teacher is None:
        return total
    with torch.no_grad():
        theirs, their_states, _ = outputs(teacher, teacher_row or row, [pair["teacher"] for pair in pairs])
    name, heat = logits.get("divergence", "forward_kl"), logits.get("temperature", 1)
    both = ours / heat, theirs / heat
    if k := logits.get("top_k"):
        kept = theirs.topk(k).indices
        both = [side.gather(1, kept) if logits.get("renormalize") else with_bucket(side, kept) for side in both]
    share = logits.get("beta", 0.5) if name == "jsd" else logits.get("skew", 0.1)
    scale = heat**2 if logits.get("scale_by_temperature", True) else 1
    total = total + logits.get("weight", 1) * scale * divergence(name, *both, share)
    for number, pair in enumerate(pairs):
        projected = F.linear(
            our_states[pair["student"]], *(projections[f"projections.{number}.{p}"] for p in ("weight", "bias"))
        )
        wanted = their_states[pair["teacher"]]
        term = (
            (projected - wanted).square().sum(1)
            if pair.get("kind") == "mse"
            else 1 - F.cosine_similarity(projected, wanted)
        )
        total = total + pair.get("weight", 1) * term
    return total


def mean_loss(student, teacher, rows, loss=None, projections=None):
    return torch.cat([row_losses(student, teacher, row, loss or {}, projections) for row in rows]).mean()


def train(student, teacher, rows, rates, loss=None, betas=(0.9, 0.95), decay=0.1, decay_embeddings=False, clip=None):
    """An AdamW step at each rate. Gives the gradients' norms before clipping."""
    groups = [
        {"params": [weight], "weight_decay": decay * (weight.dim() > 1 and (decay_embeddings or "embed" not in name))}
        for name, weight in student.named_parameters()
    ]
    optimizer, norms = torch.optim.AdamW(groups, betas=betas), []
    for rate in rates:
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.zero_grad()
        mean_loss(student, teacher, rows, loss).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(student.parameters(), clip or torch.inf).item())
        optimizer.step()
    return norms


def gradients(loss, named):
    named = {name: tensor for name, tensor in dict(named).items() if tensor.requires_grad}
    found = torch.autograd.grad(loss, list(named.values()), allow_unused=True, materialize_grads=True)
    return dict(zip(named, found, strict=True))


def assert_step_equals(trial, loss, named_parameters, tolerance=1e-4, found=None):
    """The first step's loss, the gradient's norm, and each parameter's gradient."""
    row = trial.rows()[0]
    assert row["loss"] == pytest.approx(loss.item(), rel=tolerance)
    assert_gradients_equal(row, found or trial.gradients(), gradients(loss, named_parameters), tolerance)


def assert_gradients_equal(row, found, wanted, tolerance=1e-4):
    norm = torch.stack([gradient.norm() for gradient in wanted.values()]).norm().item()
    assert row["grad_norm"] == pytest.approx(norm, rel=tolerance)
    assert found.keys() == wanted.keys()
    for name, gradient in wanted.items():
        assert (found[name] - gradient).norm() <= tolerance * (gradient.norm() + 1e-3 * norm), name


def assert_validation_equals(row, student, teacher, rows, tolerance=1e-4):
    with torch.no_grad():
        ours, theirs = (torch.cat([outputs(model, item)[0] for item in rows]) for model in (student, teacher))
        labels = torch.cat([outputs(student, item)[2] for item in rows])
    assert row["target_tokens"] == len(labels)
    wanted = {
        "kl": divergence("forward_kl", ours, theirs, 0.5).mean(),
        "student_ce": F.cross_entropy(ours, labels),
        "teacher_ce": F.cross_entropy(theirs, labels),
        "top1_agreement": (ours.argmax(1) == theirs.argmax(1)).double().mean(),
    }
    assert {name: row[name] for name in wanted} == pytest.approx(
        {n: v.item() for n, v in wanted.items()}, rel=tolerance, abs=1e-6
    )


def joined(rule, parts):
    """Megatron's tensor, from those of `transformers` that a `WeightRule` names."""
    parts = [part.T if rule.transposed else part for part in parts]
    parts = parts[0].split(list(rule.rows)) if len(parts) == 1 else parts
    return torch.cat([part.unflatten(0, (rule.groups, -1)) for part in parts], 1).flatten(0, 1)
