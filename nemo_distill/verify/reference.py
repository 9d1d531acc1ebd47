"""A step's loss as its formulas read: plain `transformers` in float64, a document at a time, with full logits.

It shares no code with `losses/`. Shapes: n targets, V the vocabulary or a classifier's outputs.
"""

import collections
import dataclasses
from collections.abc import Iterable
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_distill.cache.folder import TeacherCache
from nemo_distill.data.crossing.views import TeacherView
from nemo_distill.data.sequences import Segment, Sequence
from nemo_distill.families import FAMILIES
from nemo_distill.families.weights import ModuleNames
from nemo_distill.hf.files import Tensors, hf_named
from nemo_distill.plan.job import Job
from nemo_distill.recipe.loss import Logits
from nemo_distill.specs.architecture import Architecture
from nemo_distill.verify import across
from nemo_distill.verify.inputs import hf_model


def _module_name(name: str, own: ModuleNames) -> str:
    """What `transformers` calls the module of a hidden pair, within its trunk."""
    if name.startswith(f"{own.trunk}."):
        return name.removeprefix(f"{own.trunk}.")
    if not name.startswith("decoder.layers."):
        return own.embedding_output or own.embedding if name == "embedding" else own.final_norm
    parts = {"layers": own.layers, "self_attention": own.attention, "mlp": own.mlp}
    parts |= {"input_layernorm": own.attention_norm, "pre_mlp_layernorm": own.mlp_norm}
    return ".".join(parts.get(part, part) for part in name.split(".")[1:4])


@dataclasses.dataclass
class Model:
    """`tensors` have Megatron's names, and may need gradients."""

    arch: Architecture
    tensors: Tensors
    job: Job
    is_teacher: bool = False

    def __post_init__(self) -> None:
        plain, lora = dict(self.tensors), self.job.recipe.student.lora
        for name, first in self.tensors.items():
            if lora and (module := name.removesuffix(".adapter.linear_in.weight")) != name:
                update = self.tensors[f"{module}.adapter.linear_out.weight"] @ first
                plain[f"{module}.weight"] = plain[f"{module}.weight"] + update * lora.alpha / lora.rank
        self._named, self._model = hf_named(plain, self.arch), hf_model(self.arch, self.job.recipe.task).double()

    def use(self, model: Any) -> None:
        """Answer from now on with this model's own config and weights."""
        self._model, self._named = model.eval(), {}

    def _hook(self, name: str, states: Tensors) -> Any:
        own = FAMILIES[self._model.config.model_type].modules
        module = self._model.get_submodule(f"{own.trunk}.{_module_name(name, own)}")
        # A norm that is fused into the next layer leaves a module behind that passes its input on.
        fused = ("input_layernorm",) if self.arch.num_moe_experts else ("input_layernorm", "mlp_layernorm")
        is_fused = name.endswith(fused)

        def keep(_module: Any, inputs: Any, output: Any) -> None:
            states[name] = (inputs[0] if is_fused else output[0] if isinstance(output, tuple) else output)[0]

        return module.register_forward_hook(keep)

    def __call__(self, sequence: Sequence, names: list[str]) -> tuple[Tensor, Tensors]:
        """The logits, and the outputs of named modules, at the sequence's targets."""
        segments = [(self.is_teacher and one.crossed) or one for one in sequence.segments]
        size, found = (self.job.for_teacher if self.is_teacher else self.job).vocab_size, collections.defaultdict(list)
        for document in [[part] for part in segments] if self.job.recipe.data.isolate_documents else [segments]:
            tokens, labels = (_joined(document, column) for column in ("tokens", "labels"))
            states: Tensors = {}
            hooks = [self._hook(name, states) for name in names]
            logits = torch.func.functional_call(self._model, self._named, (tokens[None],)).logits
            for hook in hooks:
                hook.remove()
            found[""].append(logits if self.arch.num_labels else logits[0, labels >= 0, :size])
            for name, values in states.items():
                found[name].append(values[labels >= 0])
        return torch.cat(found.pop("")), {name: torch.cat(parts) for name, parts in found.items()}


Teachers = dict[str, Model]
"""By name."""


def _joined(segments: Iterable[Segment | TeacherView], column: str) -> Tensor:
    return torch.from_numpy(np.concatenate([getattr(segment, column) for segment in segments]).astype(np.int64))


def _kl(p: Tensor, q: Tensor) -> Tensor:
    return (p * (p.log() - q.log())).sum(-1)


def _divergence(settings: Logits, s: Tensor, t: Tensor) -> Tensor:
    """Between the student's and the teacher's probabilities."""
    beta, alpha = settings.beta or 0.5, settings.skew or 0.1
    formulas = {
        "forward_kl": lambda: _kl(t, s),
        "reverse_kl": lambda: _kl(s, t),
        "jsd": lambda: beta * _kl(t, s.lerp(t, beta)) + (1 - beta) * _kl(s, s.lerp(t, beta)),
        "skew_kl": lambda: _kl(t, s.lerp(t, alpha)),
        "skew_reverse_kl": lambda: _kl(s, t.lerp(s, alpha)),
    }
    return formulas[settings.divergence]()


def _kept(probabilities: Tensor, ids: Tensor, renormalize: bool = False) -> Tensor:
    top = probabilities.gather(1, ids)
    return top / top.sum(1, keepdim=True) if renormalize else torch.cat([top, 1 - top.sum(1, keepdim=True)], 1)


def _sparse_term(job: Job, cache: TeacherCache | None, sequence: Sequence, s: Tensor) -> Tensor:
    """Against what a cache holds, or the rows bring."""
    if cache:
        stored = cache.read("train", sequence)
        ids, t = torch.from_numpy(stored["indices"]).long(), torch.from_numpy(stored["logprobs"]).double().exp()
    else:
        given = [segment.logprobs for segment in sequence.segments if segment.logprobs]
        indices, logprobs = (torch.from_numpy(np.concatenate(column)) for column in zip(*given, strict=True))
        ids, t = indices.long(), logprobs.double().exp()
    if cache and cache.settings["mode"] == "top_k":
        return _divergence(job.recipe.loss.logits, _kept(s, ids), torch.cat([t, 1 - t.sum(1, keepdim=True)], 1))
    cross_entropy = -(t * s.gather(1, ids.clamp(min=0)).log()).sum(1)
    return cross_entropy + torch.xlogy(t, t).sum(1) if cache else cross_entropy


def teacher_term(
    job: Job, settings: Logits, sequence: Sequence, student: Tensor, teacher: Tensor | TeacherCache | None
) -> Tensor:
    """Against a teacher's logits, its cache, or else what the rows bring."""
    task, temperature = job.recipe.task, settings.temperature
    if not isinstance(teacher, Tensor):
        term = _sparse_term(job, teacher, sequence, (student / temperature).softmax(1))
    elif task == "regression":
        term = (student - teacher).square().mean(1)
    elif task == "multi_label":
        s, t = (torch.stack([logits, -logits], -1).div(temperature).sigmoid() for logits in (student, teacher))
        term = _kl(t, s).mean(1)
    else:
        s, t = ((logits / temperature).softmax(1) for logits in (student, teacher))
        if settings.top_k:
            s, t = (_kept(side, teacher.topk(settings.top_k).indices, settings.renormalize) for side in (s, t))
        term = _divergence(settings, s, t)
    return term * temperature**2 if settings.scale_by_temperature else term


def label_term(task: str, sequence: Sequence, logits: Tensor) -> Tensor:
    if task == "language_model":
        labels = _joined(sequence.segments, "labels")
        return F.cross_entropy(logits, labels[labels >= 0], reduction="none")
    targets = torch.tensor(np.array([segment.class_target for segment in sequence.segments]), dtype=torch.float64)
    if task == "single_label":
        return F.cross_entropy(logits, targets, reduction="none")
    formula: Any = F.mse_loss if task == "regression" else F.binary_cross_entropy_with_logits
    each: Tensor = formula(logits, targets, reduction="none")
    return each.mean(1)


def taught_by(sequence: Sequence, name: str) -> Tensor:
    """[n]: whether each target lies in a row of this teacher."""
    return torch.tensor([one.teacher == name for one in sequence.segments for _ in range(one.target_count)])


def _terms(job: Job, student: Model, teachers: Teachers, sequence: Sequence) -> Tensor:
    """[3, n]: the logits term, the lm term, and the weighted sum of the hidden terms."""
    loss, their_states = job.recipe.loss, dict[str, Tensor]()
    ours, our_states = student(sequence, [pair.student for pair in loss.hidden])
    lm = label_term(job.recipe.task, sequence, ours)
    logits = hidden = torch.zeros_like(lm)
    for spec in job.teacher.members or [job.teacher]:
        own, theirs = taught_by(sequence, spec.name), cast(Tensor | TeacherCache | None, spec.cache)
        if spec.is_live:
            with torch.no_grad():
                every, their_states = teachers[spec.name](sequence, [pair.teacher for pair in loss.hidden])
            if crossing := job.corpus.crossing:
                logits = across.terms(crossing.buckets, loss.logits, sequence, ours, every)[0]
                continue
            theirs = every[own]
        if loss.logits.weight and own.any():
            logits = logits.masked_scatter(own, teacher_term(job, loss.logits, sequence, ours[own], theirs))
    for number, pair in enumerate(loss.hidden):
        weight, bias = (student.tensors[f"projections.{number}.{part}"] for part in ("weight", "bias"))
        given, wanted = F.linear(our_states[pair.student], weight, bias), their_states[pair.teacher]
        squares = (given - wanted).square()
        kinds = {"cosine": 1 - F.cosine_similarity(given, wanted), "mse": squares.sum(1), "mse_mean": squares.mean(1)}
        hidden = hidden + pair.weight * kinds[pair.kind]
    return torch.stack([logits, lm * (-lm.detach()).exp() if loss.lm.dft else lm, hidden])


def step_loss(job: Job, student: Model, teachers: Teachers, sequences: list[Sequence]) -> Tensor:
    loss, micro = job.recipe.loss, job.recipe.train.micro_batch_size
    counts = [torch.tensor([segment.target_count for segment in sequence.segments]) for sequence in sequences]
    if loss.average == "token":
        weights = [torch.ones(int(own.sum()), dtype=torch.float64) for own in counts]
    else:  # No row here has a context_id, so each is a context of its own.
        weights = [(1 / own.double()).repeat_interleave(own) for own in counts]
    sums = torch.stack([_terms(job, student, teachers, s) @ own for s, own in zip(sequences, weights, strict=True)])
    total = torch.zeros((), dtype=torch.float64)
    for logits, lm, hidden in (part.sum(0) for part in sums.split(micro)):
        taught = loss.logits.weight * logits + hidden
        if loss.balance == "nemo":
            taught = logits + (hidden * (logits / hidden).detach() if loss.hidden else 0)
            taught = loss.logits.weight * taught * ((lm / taught).detach() if loss.lm.weight else 1)
        total = total + taught + loss.lm.weight * lm
    l1 = job.recipe.student.lora.l1 if job.recipe.student.lora else 0.0
    adapters = sum(tensor.abs().sum() for name, tensor in student.tensors.items() if ".adapter." in name)
    return total / torch.cat(weights).sum() + l1 * adapters
