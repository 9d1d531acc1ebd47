"""`eval`: a run's student against its teacher, on the run's validation data or on any other."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nemo_distill.data.corpus import prepare_corpus
from nemo_distill.data.crossing.rows import PairedMaker
from nemo_distill.data.forms import RowMaker
from nemo_distill.data.questions import Question, spread
from nemo_distill.data.rows import NO_TARGET
from nemo_distill.data.sequences import Segment
from nemo_distill.data.tokenizer import Tokenizer
from nemo_distill.errors import BadInput
from nemo_distill.hf.tokens import stop_tokens
from nemo_distill.hub import local_folder
from nemo_distill.launch.entrypoints import Entrypoint
from nemo_distill.launch.launcher import Launcher, run_as_leader
from nemo_distill.launch.server import server_for
from nemo_distill.manifest import require_undamaged
from nemo_distill.plan.constraints import LayoutConstraints
from nemo_distill.plan.crossing import other_tokenizer
from nemo_distill.plan.disks import preparation_needs, require_space
from nemo_distill.plan.finding import find_teachers
from nemo_distill.plan.fitting import Fitting
from nemo_distill.plan.job import Asking, Job
from nemo_distill.plan.machine import Machine
from nemo_distill.plan.memory import Decoded
from nemo_distill.plan.models import ACROSS, ResolvedModels, require_room
from nemo_distill.plan.placement import accelerator_for, wanted_layout
from nemo_distill.plan.plan import row_maker
from nemo_distill.plan.preparation import Preparation
from nemo_distill.plan.questions import choose_questions
from nemo_distill.plan.record import served_models
from nemo_distill.plan.servers import ServerUse
from nemo_distill.plan.specs import ModelCheckpoint, ModelSpec, TeacherSpec
from nemo_distill.plan.teacher import choose_for_eval
from nemo_distill.plan.template_date import with_template_date
from nemo_distill.plan.weights import find_weights
from nemo_distill.plan.workload import Workload
from nemo_distill.recipe import Recipe
from nemo_distill.recipe.comparison import FREE, changed_settings, is_among
from nemo_distill.recipe.values import public_name
from nemo_distill.report.tables import print_table
from nemo_distill.report.terminal import Display, console
from nemo_distill.runs.folder import RunFolder
from nemo_distill.runs.metrics import as_json_text
from nemo_distill.specs.labels import head_order
from nemo_distill.specs.layout import Layout
from nemo_distill.workflows import starting
from nemo_distill.workflows.context import CommandContext
from nemo_distill.workflows.export import end_tokens, quantization_of, student_of

_ON_THIS_MACHINE = ("parallel.nodes=null", "parallel.devices=null")
_USED = (
    *(
        "data",
        "teacher",
        "teachers",
        "parallel",
        "hardware",
        "trust_remote_code",
        "loss.logits.cross_tokenizer",
        "eval",
        "sampling.max_new_tokens",
        "sampling.batch_size",
    ),
    *("train.global_batch_size", "train.micro_batch_size", "train.precision", "train.accelerator", "train.layers"),
)
_SAMPLES, _NEW_TOKENS = 3, 32
_OPENING = 32  # tokens of a text that serve as a prompt


@dataclasses.dataclass(frozen=True)
class Prompts:
    texts: Sequence[str]
    """If there are none, `count` are taken from the validation data."""
    count: int | None = None
    new_tokens: int | None = None
    """Both default to the recipe's, if that has answers written."""

    def length(self, recipe: Recipe) -> int | None:
        return _NEW_TOKENS if self.new_tokens is None and not recipe.shown_samples else self.new_tokens

    def questions(self, maker: RowMaker, job: Job) -> list[Question]:
        if prompts := [tuple(maker.prompt_ids(text)) for text in self.texts]:
            if (longest := max(map(len, prompts))) > job.most_positions:
                raise BadInput(
                    f"--prompt has {longest} tokens, and the model {job.most_positions} positions; shorten it"
                )
            if any(token >= job.vocab_size for prompt in prompts for token in prompt):
                raise BadInput("--prompt holds the image token, which a text model lacks; remove it")
            theirs = map((maker.teacher if isinstance(maker, PairedMaker) else maker).prompt_ids, self.texts)
            name = next(iter(job.recipe.teachers or [""]))
            return [Question(own, tuple(other), teacher=name) for own, other in zip(prompts, theirs, strict=True)]
        count = (job.recipe.shown_samples or _SAMPLES) if self.count is None else self.count
        if job.recipe.shown_samples and (
            asked := job.asking.questions
            if job.recipe.eval.score
            else choose_questions(job.recipe, job.corpus, maker, count)
        ):
            return spread(asked, count)
        segments = [segment for sequence in job.corpus.validation.between(0, count) for segment in sequence.segments]
        return [_opening(segment) for segment in segments[:count]]


def _opening(segment: Segment) -> Question:
    """What precedes a row's first target, or the start of a text."""
    first = int(np.argmax(segment.labels != NO_TARGET))
    prompt = tuple(segment.tokens[: first + 1 if first else min(_OPENING, len(segment.tokens) // 2 + 1)].tolist())
    if not (view := segment.crossed):
        return Question(prompt, prompt, teacher=segment.teacher)
    later = np.flatnonzero(view.labels != NO_TARGET)[view.hosts >= len(prompt) - 1]
    return Question(prompt, tuple(view.tokens[: later[0] + 1 if len(later) else None].tolist()))


def _checked_layout(
    recipe: Recipe, models: ResolvedModels, teachers: list[TeacherSpec], questions: list[Question], ctx: CommandContext
) -> Layout:
    """The checks of `check`, for two models that only run forward and answer."""
    constraints = LayoutConstraints.of({"student": models.student.arch}, teachers, recipe, trains=False)
    layout, resize = wanted_layout(constraints, ctx.launcher.task, elsewhere=False)
    longest = max((len(question.prompt) for question in questions), default=0) + recipe.sampling.max_new_tokens
    decoded = dict.fromkeys(("student", "teacher") if questions else (), Decoded(len(questions), longest))
    machine = Machine.of(recipe, layout.accelerator, elsewhere=False)
    fitting = Fitting(Workload(constraints, layout, machine, "eval", decoded), teachers)
    fitting.require_layout(resize)
    ctx.require_memory(fitting)
    require_space(preparation_needs(Preparation.of(recipe, teachers, None)))
    return layout


def _job(
    recipe: Recipe, models: ResolvedModels, own: ModelCheckpoint, taught_ends: list[int], ctx: CommandContext
) -> Job:
    arch, maker = models.student.arch, row_maker(recipe, models)
    prepare = functools.partial(prepare_corpus, recipe.data, maker, ctx.display.tokenising)
    ctx.warn((corpus := prepare(validation_only=True)).warnings)
    teacher = choose_for_eval(recipe, models, corpus, prepare)
    if corpus.validation.rows_with("teacher_tokens") and not teacher.caches:
        ctx.display.say("The rows' `context` is not shown to the teacher: that needs teacher.cache.")
    questions = choose_questions(recipe, corpus, maker, shown=0)
    asking = Asking(stop_tokens(arch, models.tokenizer.pretrained, taught_ends), questions, models.tokenizer.folder)
    layout = _checked_layout(recipe, models, teacher.live, questions, ctx)
    teacher = starting.ready(teacher, ServerUse(recipe, models, corpus, "eval"), ctx)
    return Job(recipe, layout, corpus, models.vocab_size, own, teacher, asking=asking).without_learning()


def _input_warnings(folder: RunFolder, recipe: Recipe, job: Job) -> Iterator[str]:
    """Overrides of inputs that this job does not read, and inputs that have changed without an override."""
    overridden, recorded = list(changed_settings(folder.recipe(), recipe)), folder.record().inputs
    unread = ["teacher.cache", "data.train"] if recipe.data.validation else ["teacher.cache"]
    for setting in () if job.teacher.caches else unread:
        if any(is_among(key, [setting]) for key in overridden):
            yield f"eval does not use {setting} here: it reads data.validation, and prefers a live teacher."
    found = {"data.validation": job.corpus.validation.key}
    found |= {f"{one.key}.weights": one.stored.fingerprint() for one in job.teacher.live if one.stored}
    found |= served_models(job.teacher)
    for name, content in found.items():
        is_meant = any(is_among(key, [name.partition(".")[0]]) for key in overridden)
        if recorded.get(name, content) != content and not is_meant:
            yield f"{name} has changed since the run, so these figures do not compare with the run's."


def _other_model(location: str, recipe: Recipe, models: ResolvedModels, ctx: CommandContext) -> ModelCheckpoint:
    """One that could be this run's student."""
    weights, own = find_weights(location, "--model", ctx.launcher), models.student.arch
    if weights.tokenizer:
        theirs = Tokenizer(local_folder(weights.tokenizer, "--model"), recipe.trust_remote_code)
        models.tokenizer.require_agreement(theirs, "model of --model", "give a model with the student's tokenizer")
    if weights.arch.num_labels != own.num_labels or head_order(weights.arch, own):
        wanted = f"a classifier with the run's {own.num_labels} labels, in their order" if own.num_labels else ""
        raise BadInput(f"--model: {location} has another head than the student; give {wanted or 'a language model'}")
    require_room("model of --model", weights.arch.vocab_size, weights.arch.learned_positions, recipe, models.tokenizer)
    return starting.loaded(ModelSpec(weights.arch, weights), ctx)


@contextlib.contextmanager
def _scored(
    folder: RunFolder, which: int | str | None, recipe: Recipe, models: ResolvedModels, ctx: CommandContext
) -> Iterator[tuple[dict[str, Any], ModelCheckpoint]]:
    """What the result calls the model, and the model. Another run's student is scored as that run scores it."""
    if not isinstance(which, str):
        with student_of(folder, ctx, which) as (step, student):
            yield {"step": step}, student
        return
    model = _other_model(which, recipe, models, ctx)
    if (run := RunFolder(Path(which))).is_started:
        model = dataclasses.replace(model, quantization=quantization_of(run))
    yield {"model": which}, model


def _evaluate(
    folder: RunFolder, which: int | str | None, recipe: Recipe, prompts: Prompts, ctx: CommandContext
) -> dict[str, Any]:
    require_undamaged(folder.path / "tokenizer")
    tokenizer = Tokenizer(folder.path / "tokenizer", recipe.trust_remote_code, recipe.data.chat_template)
    teachers, arch = find_teachers(recipe, ctx.launcher, needs_weights=False), folder.record().student
    other = other_tokenizer(recipe, teachers, tokenizer, arch)
    for teacher in () if other else teachers:
        if teacher.stored and (location := teacher.stored.tokenizer):
            theirs = Tokenizer(local_folder(location, f"{teacher.key}.weights"), recipe.trust_remote_code)
            tokenizer.require_agreement(theirs, teacher.title, ACROSS)
    models = ResolvedModels(tokenizer, str(tokenizer.folder), teachers, ModelSpec(arch), other)
    recipe = with_template_date(recipe, row_maker(recipe, models))
    with _scored(folder, which, recipe, models, ctx) as (subject, student):
        models = models.with_student(student.arch)
        job = _job(recipe, models, student, end_tokens(folder), ctx)
        ctx.warn(list(_input_warnings(folder, recipe, job)))
        asked = prompts.questions(row_maker(recipe, models), job) if recipe.task == "language_model" else []
        metrics, written = ctx.on_ranks(Entrypoint.EVALUATE, job, asked, prompts.length(recipe))
    columns = {"prompt": [question.prompt for question in asked]} | written
    readers = {"teacher": other.tokenizer} if other else {}
    texts = {owner: readers.get(owner, tokenizer).pretrained.batch_decode(rows) for owner, rows in columns.items()}
    samples = [{owner: column[number] for owner, column in texts.items()} for number in range(len(asked))]
    for sample, question in zip(samples, asked, strict=True):
        sample |= {} if question.reference is None else {"reference": question.reference}
    return {**subject, **metrics, "continuations": samples}


def _require_use(folder: RunFolder, recipe: Recipe, display: Display) -> None:
    """Refuse an override from which a user would expect other metrics, and name one that only steers a run."""
    for key in changed_settings(folder.recipe(), recipe):
        if is_among(key, _USED) and key != "data.mask_eod":
            continue
        if not is_among(key, FREE):
            raise BadInput(
                f"eval does not use {key}: it scores the run's own student, by figures that no loss or schedule "
                "changes; remove that override. It uses data, teacher, parallel, eval, sampling.max_new_tokens, and "
                "train's batch sizes and precision"
            )
        display.warn(f"eval does not use {key}.")


def _print(result: dict[str, Any]) -> None:
    title = public_name(result["model"]) if "model" in result else f"step {result['step']}"
    columns = {title: result} | result.get("channels", {})
    columns |= {f"teacher {name}": part for name, part in result.get("teachers", {}).items()}
    names = [name for name, value in result.items() if isinstance(value, int | float) and name != "step"]

    def cell(value: float | None) -> str:
        return "" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.4f}"

    labels = {"kl": f"kl (from {result['kl_from']})"} if "kl_from" in result else {}
    rows = ((labels.get(name, name), *(cell(row.get(name)) for row in columns.values())) for name in names)
    print_table(("", *columns), rows)
    if samples := result["continuations"]:
        owners = [name for name in ("prompt", "reference", "student", "teacher") if any(name in one for one in samples)]
        cells = ([sample.get(owner, "") for owner in owners] for sample in samples)
        print_table([owner.title() for owner in owners], cells, numbers=False)


def evaluate(
    run: Path, overrides: Sequence[str], prompts: Prompts, as_json: bool, which: int | str | None = None
) -> None:
    """`which` is a step of the run, or the location of another model. Default: the run's student."""
    folder = RunFolder.existing(run)
    recipe = folder.recipe(*_ON_THIS_MACHINE, *overrides)
    server_for(accelerator_for(recipe))

    def work(launcher: Launcher) -> None:
        with Display(console(stderr=True)) as display:
            ctx = CommandContext(launcher, display)
            _require_use(folder, recipe, display)
            result = ctx.mending(lambda: _evaluate(folder, which, recipe, prompts, ctx))
        if as_json:
            print(as_json_text(result, indent=1))
        else:
            _print(result)

    run_as_leader(work, folder.writable_logs, recipe.parallel.timeout_seconds)
