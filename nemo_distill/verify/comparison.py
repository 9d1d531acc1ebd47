"""Holds what the ranks stored against the reference. Runs in one CPU process.

Each step is judged from the weights that the step before stored, so no error grows from step to step.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from nemo_distill.families.weights import EMBEDDING, OUTPUT
from nemo_distill.hf.files import Tensors
from nemo_distill.hf.folder import HfWeights
from nemo_distill.hf.reader import read_hf
from nemo_distill.models.gpt import CLASSIFIER_KEY
from nemo_distill.plan.job import Job
from nemo_distill.recipe.loss import Logits
from nemo_distill.recipe.models import Model as Section
from nemo_distill.runs.folder import RunFolder
from nemo_distill.specs.architecture import Architecture
from nemo_distill.verify import across
from nemo_distill.verify.inputs import model_class
from nemo_distill.verify.reference import Model, label_term, step_loss, taught_by, teacher_term
from nemo_distill.verify.twins import STEPS

Error = tuple[float, str]
"""A relative error, and where it is."""
_EPSILON = 1e-8  # AdamW's


@dataclasses.dataclass
class _State:
    weights: Tensors
    main: Tensors
    """The optimizer's fp32 copy of them."""
    exp_avg: Tensors
    exp_avg_sq: Tensors


def _unstacked(name: str, tensor: Tensor, vocab_size: int | None) -> Iterator[tuple[str, Tensor]]:
    """A checkpoint stacks layers and experts, and pads the vocabulary."""
    if not name.startswith("decoder.layers."):
        yield OUTPUT if name == CLASSIFIER_KEY else name, tensor[:vocab_size] if name in (EMBEDDING, OUTPUT) else tensor
        return
    for number, layer in enumerate(tensor):
        own = name.replace("layers.", f"layers.{number}.", 1)
        if "experts.experts." in own:
            for expert, weight in enumerate(layer):
                yield own.replace(".experts.linear", f".local_experts.{expert}.linear"), weight
        else:
            yield own, layer


def _stored_state(job: Job, step: int) -> _State:
    reader = dcp.FileSystemReader(RunFolder.of(job.recipe).checkpoint(step) / "weights")  # type: ignore[attr-defined]
    described = reader.read_metadata().state_dict_metadata.items()
    stored = {key: torch.empty(item.size, dtype=torch.float64) for key, item in described}  # type: ignore[union-attr]
    dcp.load(stored, storage_reader=reader, no_dist=True)  # type: ignore[attr-defined]

    def under(prefix: str) -> Tensors:
        own = ((key.removeprefix(prefix), tensor) for key, tensor in stored.items() if key.startswith(prefix))
        return dict(item for name, tensor in own for item in _unstacked(name, tensor, job.student.arch.vocab_size))

    weights = under("module.")
    main, *moments = (under(f"optimizer.{kind}.module.") for kind in ("param", "exp_avg", "exp_avg_sq"))
    return _State(weights, main or weights, *moments)


def _worst(errors: Iterable[Error]) -> Error:
    return max(errors, key=lambda error: math.inf if math.isnan(error[0]) else error[0])


def _relative(found: Tensor | float, wanted: Tensor, slack: float = 0.0) -> float:
    return float((found - wanted).norm() / (wanted.norm() + slack))


def _gradient_errors(found: Tensors, wanted: Tensors, where: str) -> Iterator[Error]:
    """A gradient that is 0 but for rounding, as a key's bias has, is measured against a thousandth of them all."""
    norm = float(torch.stack([gradient.norm() for gradient in wanted.values()]).norm())
    return ((_relative(found[name], wanted[name], 1e-3 * norm), f"{where}{name}") for name in wanted)


class _Run:
    """A twin's run, and the reference for each of its steps."""

    def __init__(self, job: Job) -> None:
        self._job, self._folder, self._optim = job, RunFolder.of(job.recipe), job.recipe.optim
        self._start, self._specs = (
            self._twin(job.recipe.student, job.student.arch),
            job.teacher.members or [job.teacher],
        )
        self._teachers = {
            one.name: Model(one.arch, self._twin(one.section, one.arch), job, is_teacher=True)
            for one in self._specs
            if one.model
        }
        states = [_stored_state(job, step) for step in range(1, STEPS + 1)]
        self._states = [self._state_before(states[0]), *states]

    def _twin(self, section: Section, arch: Architecture) -> Tensors:
        stored = read_hf(HfWeights(Path(section.weights or ""), arch, "twin"))
        return {name: tensor.double() for name, tensor in stored.items()}

    def _rounded(self, tensor: Tensor) -> Tensor:
        return tensor.bfloat16().double() if self._job.recipe.train.precision == "bf16" else tensor

    def _decay(self, name: str, weight: Tensor) -> float:
        decays = weight.dim() > 1 and (self._optim.decay_embeddings or not name.startswith("embedding."))
        return 1 - self._optim.lr * self._optim.weight_decay * decays

    def _move(self, exp_avg: Tensor, exp_avg_sq: Tensor, step: int) -> Tensor:
        first, second = exp_avg / (1 - self._optim.betas[0] ** step), exp_avg_sq / (1 - self._optim.betas[1] ** step)
        move: Tensor = self._optim.lr * first / (second.sqrt() + _EPSILON)
        return move

    def _state_before(self, first: _State) -> _State:
        """The twin's weights. For adapters and projections, which the ranks draw, the first update is undone."""
        weights = {}
        for name, after in first.main.items():
            undone = (after + self._move(first.exp_avg[name], first.exp_avg_sq[name], 1)) / self._decay(name, after)
            drawn = torch.zeros_like(after) if name.endswith(("linear_out.weight", "bias")) else self._rounded(undone)
            weights[name] = self._start.get(name, drawn)
        zeros = {name: torch.zeros_like(weight) for name, weight in weights.items()}
        return _State(weights, weights, zeros, zeros)

    def _student(self, weights: Tensors) -> Model:
        return Model(self._job.student.arch, self._start | weights, self._job)

    def _clipped_gradients(self, step: int) -> Tensors:
        before, after, beta = self._states[step - 1].exp_avg, self._states[step].exp_avg, self._optim.betas[0]
        return {name: (after[name] - beta * before[name]) / (1 - beta) for name in after}

    def step(self, step: int) -> tuple[Error, Error]:
        """Of the loss, and of the gradients."""
        job, size = self._job, self._job.recipe.train.global_batch_size
        leaves = {name: weight.clone().requires_grad_() for name, weight in self._states[step - 1].weights.items()}
        sequences = job.corpus.in_training_order(job.recipe.seed, (step - 1) * size, step * size)
        loss = step_loss(job, self._student(leaves), self._teachers, sequences)
        gradients = torch.autograd.grad(loss, list(leaves.values()), allow_unused=True, materialize_grads=True)
        norm = torch.stack([gradient.norm() for gradient in gradients]).norm()
        row = self._folder.metrics.rows("train")[step - 1]
        clip = min(1.0, self._optim.clip_grad / (row["grad_norm"] + 1e-6)) if self._optim.clip_grad else 1.0
        found = {name: gradient / clip for name, gradient in self._clipped_gradients(step).items()}
        errors = _gradient_errors(found, dict(zip(leaves, gradients, strict=True)), f"step {step}, ")
        of_norm = _relative(row["grad_norm"], norm), f"step {step}, grad_norm"
        return (_relative(row["loss"], loss.detach()), f"step {step}"), _worst([*errors, of_norm])

    def updates(self) -> Iterator[Error]:
        """AdamW's formula on the gradients that the ranks had, against the distance that it moves a weight."""
        beta = self._optim.betas[1]
        for step in range(1, STEPS + 1):
            before, after = self._states[step - 1 : step + 1]
            for name, gradient in self._clipped_gradients(step).items():
                second = beta * before.exp_avg_sq[name] + (1 - beta) * gradient.square()
                wanted = before.main[name] * self._decay(name, gradient) - self._move(after.exp_avg[name], second, step)
                miss = (after.main[name] - wanted).norm()
                miss += (after.weights[name] - self._rounded(after.main[name])).norm()
                yield float(miss / (self._optim.lr * gradient.numel() ** 0.5)), f"step {step}, {name}"

    @torch.no_grad()
    def ends(self) -> dict[str, Error]:
        """The last validation, the export and the cache, on the validation rows."""
        job, task, student = self._job, self._job.recipe.task, self._student(self._states[-1].weights)
        sequences, row = job.corpus.validation.between(0, len(job.corpus.validation)), self._folder.metrics.rows()[-1]
        ours = [student(sequence, [])[0] for sequence in sequences]
        theirs = [torch.zeros_like(logits) for logits in ours]
        for (name, teacher), (sequence, logits) in itertools.product(
            () if job.corpus.crossing else self._teachers.items(), zip(sequences, theirs, strict=True)
        ):
            own = taught_by(sequence, name)
            logits[own] = teacher(sequence, [])[0][own]
        names = ("mse", "mse_to_teacher") if task == "regression" else ("student_ce", "kl")
        terms = {names[0]: [label_term(task, *pair) for pair in zip(sequences, ours, strict=True)]}
        if crossing := job.corpus.crossing:
            both = ((one, logits, self._teachers[""](one, [])[0]) for one, logits in zip(sequences, ours, strict=True))
            terms["kl"] = [across.terms(crossing.buckets, Logits(), *each)[1] for each in both]
        elif all(spec.is_live for spec in self._specs):
            terms[names[1]] = [teacher_term(job, Logits(), *each) for each in zip(sequences, ours, theirs, strict=True)]
        errors = {
            "validation": _worst((_relative(row[name], torch.cat(parts).mean()), name) for name, parts in terms.items())
        }

        exported = model_class(student.arch).from_pretrained(self._folder.path / "hf", dtype=torch.float64)
        student.use(exported)
        again = [student(sequence, [])[0] for sequence in sequences]
        errors["export"] = _relative(torch.cat(again), torch.cat(ours)), "logits"
        of_caches = []
        for spec in self._specs:
            if spec.cache and (own := torch.cat([taught_by(sequence, spec.name) for sequence in sequences])).any():
                stored = [spec.cache.read("validation", sequence)["logprobs"] for sequence in sequences]
                found = torch.cat([torch.from_numpy(part) for part in stored]).exp()
                wanted = torch.cat(theirs)[own].softmax(1).topk(found.shape[1]).values
                of_caches.append((_relative(found, wanted), "probabilities"))
        errors |= {"cache": _worst(of_caches)} if of_caches else {}
        return errors


def compare(job: Job) -> dict[str, Error]:
    """The largest error of each kind."""
    run = _Run(job)
    losses, gradients = zip(*map(run.step, range(1, STEPS + 1)), strict=True)
    errors = {"loss": _worst(losses), "gradients": _worst(gradients[:-1]), "update": _worst(run.updates())}
    return errors | {"resume": gradients[-1]} | run.ends()


def compare_dropout(recomputed: Job, plain: Job) -> dict[str, Error]:
    """A layer that runs again must draw the same masks, and so give the gradients of one that does not."""
    found, wanted = (_stored_state(job, 1).exp_avg for job in (recomputed, plain))
    return {"dropout": _worst(_gradient_errors(found, wanted, ""))}
