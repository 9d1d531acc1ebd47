"""A recipe checked against its models, data and machine, with every default filled in."""

import dataclasses
from collections.abc import Callable, Iterator

from nemo_distill.arithmetic import ceil_div
from nemo_distill.cache.folder import TeacherCache
from nemo_distill.data.corpus import Corpus
from nemo_distill.data.crossing.rows import PairedMaker
from nemo_distill.data.forms import RowMaker
from nemo_distill.data.prompts import PromptMaker
from nemo_distill.data.questions import Question
from nemo_distill.data.scores import Scorer
from nemo_distill.data.survey import Survey
from nemo_distill.data.tokenizer import Tokenizer
from nemo_distill.errors import BadInput
from nemo_distill.families import nemo_warnings
from nemo_distill.hf.config import export_warnings
from nemo_distill.launch.launcher import Launcher
from nemo_distill.plan.commands import bare_workload, teachers_of, with_data
from nemo_distill.plan.constraints import LayoutConstraints
from nemo_distill.plan.crossing import on_policy_warnings
from nemo_distill.plan.fitting import Fitting
from nemo_distill.plan.generation import for_generate, require_prompts
from nemo_distill.plan.job import Job
from nemo_distill.plan.models import ResolvedModels, resolve_models
from nemo_distill.plan.placement import accelerator_for, with_precision
from nemo_distill.plan.preparation import Preparation
from nemo_distill.plan.questions import choose_questions
from nemo_distill.plan.schedule import learning_rate
from nemo_distill.plan.servers import ServerUse
from nemo_distill.plan.specs import ModelCheckpoint, TeacherSpec, as_one
from nemo_distill.plan.teacher import choose_teacher, for_teacher_alone, teacher_cache
from nemo_distill.plan.template_date import with_template_date
from nemo_distill.plan.workload import Workload
from nemo_distill.recipe import Recipe
from nemo_distill.recipe.data import Data
from nemo_distill.runs.continuation import has_progress
from nemo_distill.runs.folder import RunFolder
from nemo_distill.specs.layout import Layout

_NEED_A_TEACHER = ("kl", "top1_agreement", "mse_to_teacher")
_MANY_PASSES = 20
Surveyor = Callable[[Data, RowMaker], Survey]


@dataclasses.dataclass(frozen=True)
class Plan:
    recipe: Recipe
    """Resolved."""
    models: ResolvedModels
    workload: Workload
    preparation: Preparation
    survey: Survey
    teacher: TeacherSpec
    steps: int | None
    """Unknown for `train.epochs` over a source whose size is unknown."""
    short_steps: list[tuple[int, int]]
    """As in the run's record."""
    questions: list[Question] = dataclasses.field(default_factory=list)
    """Those of validation. Empty while the data is not prepared."""

    @property
    def constraints(self) -> LayoutConstraints:
        return self.workload.constraints

    @property
    def layout(self) -> Layout:
        return self.workload.layout

    @property
    def command(self) -> str:
        return self.workload.command

    @property
    def fitting(self) -> Fitting:
        return Fitting(self.workload, teachers_of(self.models, self.constraints))

    @property
    def passes(self) -> list[float | None]:
        """How often the command reads each of the survey's sources."""
        recipe, sequences = self.recipe, self.survey.sequences
        seen = self.steps and self.steps * recipe.train.global_batch_size // recipe.copies
        if recipe.train.epochs and sequences:
            seen = round(recipe.train.epochs * sequences)
        if not self.constraints.trains:
            return [1.0 if source.sequences else None for source in self.survey.sources]
        return [
            (seen and one.share and one.sequences and seen * one.share / one.sequences) or None
            for one in self.survey.sources
        ]

    @property
    def warnings(self) -> list[str]:
        """What `check` and `run` print of a plan that they accept."""
        exports = self.constraints.trains and self.recipe.export.hf
        return [
            *self.survey.warnings,
            *(export_warnings(self.models.student.arch, self.recipe.task) if exports else ()),
            *(nemo_warnings(self.models.student.arch) if self.constraints.trains else ()),
            *(on_policy_warnings(self.recipe, self.models.other, self.survey) if self.constraints.trains else ()),
            *self._stretched_schedule(),
            *self.fitting.warnings(),
            *(
                f"The run passes over {source.name} {passes:,.0f} times, so the student may learn it by heart. Check "
                "train.steps and the sources' weights, or give more data."
                for source, passes in zip(self.survey.sources, self.passes, strict=True)
                if passes and passes > _MANY_PASSES
            ),
        ]

    def _stretched_schedule(self) -> Iterator[str]:
        folder, optim = RunFolder.of(self.recipe), self.recipe.optim
        if not (self.constraints.trains and self.steps and has_progress(folder)):
            return
        before, done = folder.record().steps, max(folder.checkpoint_steps(), default=0)
        if before < self.steps and optim.schedule not in ("constant", "wsd") and done > (optim.warmup_steps or 0):
            yield (
                f"The learning-rate schedule is stretched from {before:,} to {self.steps:,} steps, so the rate goes "
                f"from {learning_rate(optim, done, before):.3g} at step {done:,} to "
                f"{learning_rate(optim, done + 1, self.steps):.3g}. For a schedule of its own, start a new run with "
                f"student.weights: {folder.path}."
            )

    @property
    def corpus(self) -> Corpus:
        assert self.survey.corpus
        return self.survey.corpus

    @property
    def server_use(self) -> ServerUse:
        return ServerUse(self.recipe, self.models, self.survey.corpus, self.command)

    def cache_of_weights(self, teacher: TeacherSpec) -> TeacherCache:
        """A teacher's cache, with the digest of its weights among its settings. They are read for that."""
        return teacher_cache(teacher, self.recipe, self.models, self.corpus, read_weights=True)

    def job_of_teachers(self, teachers: list[TeacherSpec], routed: bool = True) -> Job:
        """A job that runs teachers without the student. One that is not `routed` gets all the targets."""
        job, apart = (
            self.job_for(ModelCheckpoint(self.models.student.arch, None, "student")),
            [one.apart() for one in teachers],
        )
        return dataclasses.replace(job, teacher=as_one(apart) if routed else apart[0], with_student=False)

    def job_for(self, model: ModelCheckpoint, layout: Layout | None = None) -> Job:
        """A job that runs one model forward, by default in the plan's layout."""
        return Job(self.recipe, layout or self.layout, self.corpus, self.models.vocab_size, model).without_learning()


def _resolved(given: Recipe, models: ResolvedModels, layout: Layout, teacher: TeacherSpec, steps: int | None) -> Recipe:
    recipe, folder = given.model_copy(deep=True), RunFolder.of(given)
    train, optim = recipe.train, recipe.optim
    # A run keeps the defaults that it started with, on another machine and when it is made longer.
    if has_progress(folder):
        earlier = folder.last_recipe()
        optim.warmup_steps = earlier.optim.warmup_steps if optim.warmup_steps is None else optim.warmup_steps
        optim.decay_steps = optim.decay_steps or (earlier.optim.decay_steps if optim.schedule == "wsd" else None)
    optim.min_lr = optim.lr / 10 if optim.min_lr is None else optim.min_lr
    if steps:
        optim.warmup_steps = steps // 20 if optim.warmup_steps is None else optim.warmup_steps
        optim.decay_steps = optim.decay_steps or (ceil_div(steps, 5) if optim.schedule == "wsd" else None)
        train.eval_every = train.eval_every or ceil_div(steps, 10)
        train.save_every = train.save_every or ceil_div(steps, 10)
    recipe.parallel.nodes, recipe.parallel.devices = layout.nodes, layout.devices
    recipe.tokenizer, recipe.num_labels = models.tokenizer_location, models.student.arch.num_labels
    if not teacher.has_logits:
        recipe.loss.logits.weight = 0.0
    return recipe


def _short_steps(folder: RunFolder, corpus: Corpus | None, copies: int) -> list[tuple[int, int]]:
    """The last step of `train.epochs` takes what is left. If the run is extended, the next starts where it ended."""
    if not has_progress(folder):
        return []
    record, train, done = folder.record(), folder.last_recipe().train, max(folder.checkpoint_steps(), default=0)
    short = [(step, count) for step, count in record.short_steps if step <= (done or record.steps)]
    if corpus and train.epochs and done == record.steps:
        taken = done * train.global_batch_size - sum(count for _, count in short)
        if (lacking := taken - copies * corpus.sequences_in(train.epochs)) > 0:
            short.append((done, lacking))
    return short


def row_maker(recipe: Recipe, models: ResolvedModels, command: str = "run") -> RowMaker:
    def under(tokenizer: Tokenizer) -> RowMaker:
        if command == "generate" or recipe.train.on_policy:
            return PromptMaker(tokenizer, recipe.data, command != "generate", recipe.teachers or ())
        return RowMaker(tokenizer, recipe.task, models.student.arch.num_labels, recipe.data, recipe.teachers or ())

    maker = under(models.tokenizer)
    maker.needs_text = recipe.loss.logits.cross_tokenizer
    return PairedMaker(maker, under(models.other.tokenizer), models.other.crossing) if models.other else maker


def make_plan(
    recipe: Recipe,
    launcher: Launcher,
    look_at_data: Surveyor,
    command: str = "run",
    elsewhere: bool = False,
    by: str = "teacher",
    may_lack: bool = False,
    any_layout: bool = False,
) -> Plan:
    """What is quick to check comes first. `elsewhere`: the work will be done on another machine.

    `by` is the model that answers in `generate`. With `may_lack`, a model's config stands in for its weights.
    With `any_layout`, the recipe's may be one that cannot work.
    """
    generates = command == "generate"
    recipe = for_teacher_alone(for_generate(recipe, by) if generates else recipe, command, by)
    if recipe.eval.score and command != "cache":
        Scorer(recipe.eval.score)
    models = resolve_models(recipe, launcher, command == "cache" or (generates and by == "teacher"), may_lack)
    models = models.under_one_tokenizer(by) if generates else models
    recipe = with_precision(with_template_date(recipe, row_maker(recipe, models)), accelerator_for(recipe, elsewhere))
    work, resize = bare_workload(recipe, models, command, by, launcher.task, elsewhere)
    constraints, layout = work.constraints, work.layout
    if not any_layout:
        Fitting(work, teachers_of(models, constraints)).require_layout(resize)
    survey = look_at_data(recipe.data, maker := row_maker(recipe, models, command))
    if maker.keeps_prompts:
        require_prompts(survey, command, shows_context=bool(models.other))
    teacher = TeacherSpec() if generates else choose_teacher(recipe, models, survey)
    if constraints.trains and survey.columns and recipe.train.best in _NEED_A_TEACHER and not teacher.has_logits:
        raise BadInput(f"train.best={recipe.train.best} needs a teacher; give one, or name another metric")
    steps, train, corpus = recipe.train.steps, recipe.train, survey.corpus
    short = _short_steps(RunFolder.of(recipe), corpus, recipe.copies) if constraints.trains else []
    if train.epochs and survey.sequences:
        sequences = corpus.sequences_in(train.epochs) if corpus else round(train.epochs * survey.sequences)
        steps = ceil_div(sequences * recipe.copies + sum(count for _, count in short), train.global_batch_size)
    questions = choose_questions(recipe, corpus, maker, recipe.shown_samples) if corpus and constraints.trains else []
    work, preparation = with_data(work, models, survey, steps, by)
    resolved = _resolved(recipe, models, layout, teacher, steps)
    return Plan(resolved, models, work, preparation, survey, teacher, steps, short, questions)
