"""`generate`: the teacher or the student answers the training rows' prompts, and the result is data."""

import collections
import contextlib
import dataclasses
import itertools
import json
import shlex
from collections.abc import Iterator
from typing import Any

from nemo_distill.data.origins import Origin, origins
from nemo_distill.data.prompts import Asked, PromptMaker
from nemo_distill.data.rewriting import Answer, with_answer, with_fields, with_teacher
from nemo_distill.data.scores import Scorer
from nemo_distill.data.store import Rows
from nemo_distill.errors import BadInput
from nemo_distill.hf.tokens import stop_tokens
from nemo_distill.launch.entrypoints import Entrypoint
from nemo_distill.launch.launcher import Launcher, run_as_leader
from nemo_distill.launch.messages import Progress
from nemo_distill.launch.server import server_for
from nemo_distill.launch.tasks import deadline
from nemo_distill.plan.job import Asking, Job
from nemo_distill.plan.placement import accelerator_for
from nemo_distill.plan.plan import Plan
from nemo_distill.plan.teacher import for_teacher_alone
from nemo_distill.recipe import Recipe
from nemo_distill.recipe.generation import Generate
from nemo_distill.report.terminal import Display, console
from nemo_distill.runs.answers import AnswerFolder, RowAnswers
from nemo_distill.runs.continuation import has_progress
from nemo_distill.runs.folder import RunFolder
from nemo_distill.storage import flush, home, locked
from nemo_distill.workflows import starting
from nemo_distill.workflows.context import CommandContext
from nemo_distill.workflows.export import student_of


def require_order(recipe: Recipe, order: Generate) -> None:
    AnswerFolder(order.to).require_own_output()
    if order.keep == "correct" and not recipe.eval.score:
        raise BadInput("--keep correct needs eval.score; set it to exact, number or file.py:function")


@contextlib.contextmanager
def _model(plan: Plan, by: str, ctx: CommandContext) -> Iterator[tuple[Job, object]]:
    """The job of the model that answers, and what tells that from any other."""
    models, folder = plan.models, RunFolder.of(plan.recipe)
    if by == "teacher":
        teachers = [starting.ready(teacher, plan.server_use, ctx) for teacher in models.teachers]
        known = [
            (one.stored.fingerprint() if one.stored else one.section.model, one.model and one.arch) for one in teachers
        ]
        routes = list(plan.recipe.named_teachers), [source.teacher for source in plan.recipe.data.train]
        yield plan.job_of_teachers(teachers), (known, routes) if plan.recipe.teachers else known[0]
    elif has_progress(folder):
        with student_of(folder, ctx) as (step, student):
            reached = [row for row in folder.metrics.rows("train") if row["step"] == step]
            yield plan.job_for(student), (step, reached)
    elif models.student.weights and not plan.recipe.student.prune:
        ctx.display.say(f"{folder.path} has no checkpoint, so the student answers as it is before training.")
        yield (
            plan.job_for(starting.loaded(models.student, ctx)),
            (models.student.weights.fingerprint(), models.student.arch),
        )
    else:
        raise BadInput(f"--by student: {folder.path} has no checkpoint yet; run the recipe first")


@dataclasses.dataclass
class _Writer:
    """Turns rows and their answers into records, and counts them."""

    plan: Plan
    scorer: Scorer | None
    """If only correct answers are kept."""
    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    def __post_init__(self) -> None:
        models, self.train = self.plan.models, self.plan.corpus.train
        self._maker = PromptMaker(models.tokenizer, self.plan.recipe.data, keeps_answers=False)
        archs = [model.arch for model in (models.student, *(one.model for one in models.teachers)) if model]
        found = (stop_tokens(arch, models.tokenizer.pretrained, self.plan.corpus.end_tokens) for arch in archs)
        special = {
            number for number, token in models.tokenizer.pretrained.added_tokens_decoder.items() if token.special
        }
        others = (special.intersection(one.pretrained.end_tokens) for one in models.teachers if one.pretrained)
        self.ends = list(dict.fromkeys(itertools.chain(*found, *others)))

    def _origins(self) -> Iterator[tuple[Origin, Rows, list[Asked | None]]]:
        for source, packed in zip(self.train.origins, self.train.sources, strict=True):
            for origin in origins(source, "train", packed.rows, self._maker):
                asked = self._maker.asked(origin.reading())
                if len(asked) > len(origin.rows):
                    asked = list(itertools.compress(asked, origin.stored(self._maker)))
                stored = [packed.rows.column("prompt", row).tolist() for row in origin.rows]
                if stored != [one.prompt.tolist() if one else [] for one in asked]:
                    raise BadInput(f"{origin} has changed since it was read; restore it, and run the command again")
                yield origin, packed.rows, asked

    def require_references(self) -> None:
        if self.scorer and self.scorer.needs_reference:
            for origin, _, asked in self._origins():
                for one in filter(None, asked):
                    self.scorer.require_reference(one.reference, str(origin))

    def records(self, answers: Iterator[RowAnswers]) -> Iterator[Any]:
        for origin, rows, asked in self._origins():
            written = [next(answers) for _ in origin.rows]
            if (name := origin.source.teacher) and not origin.reading().text("teacher").strip():
                origin.record = with_teacher(origin.record, origin.reading(), name)  # The sources become one file.
            self.counts["rows"] += len(written)
            self.counts["copied"] += asked.count(None)
            if not any(asked):
                yield origin.record
                continue
            for row, one, samples in zip(origin.rows, asked, written, strict=True):
                if one:
                    yield from self._answered(origin, one, samples)
                else:  # It was packed into one record with rows that have prompts.
                    ids = {"input_ids": rows.column("tokens", row), "labels": rows.column("labels", row)}
                    yield with_fields(
                        origin.record, origin.reading(), {name: ids[name].tolist() or None for name in ids}
                    )

    def _answered(self, origin: Origin, asked: Asked, samples: RowAnswers) -> Iterator[Any]:
        def decode(tokens: list[int]) -> str:
            return str(self._maker.tokenizer.pretrained.decode(tokens, clean_up_tokenization_spaces=False))

        self.counts.update(prompts=bool(samples), no_room=not samples, answers=len(samples))
        for tokens in filter(None, samples):  # A server that gives text has none for half a character.
            text, end = (
                (decode(tokens[:-1]), decode(tokens[-1:])) if tokens[-1] in self.ends else (decode(tokens), None)
            )
            self.counts.update(tokens=len(tokens), unfinished=end is None)
            if self.scorer:
                self.scorer.require_reference(asked.reference, str(origin))
                if self.scorer(text, asked.reference, origin.record, str(origin)) < 1:
                    continue
            self.counts["kept"] += 1
            answer = Answer(tokens, self._maker.as_content(asked, text), end)
            if self._maker.would_garble(asked, answer.text):
                self.counts["in_reasoning"] += 1
            else:
                yield with_answer(origin.record, origin.reading(), asked, answer)


def _answer(writer: _Writer, folder: AnswerFolder, order: Generate, ctx: CommandContext, until: float) -> None:
    plan, stores = writer.plan, [source.rows for source in writer.train.sources]
    with _model(plan, order.by, ctx) as (job, identity):
        sampling = plan.recipe.sampling.model_dump(exclude={"batch_size"})
        settings: dict[str, Any] = {
            "weights": (order.by, identity),
            "data": [rows.key for rows in stores],
            "end tokens": sorted(writer.ends),
        }
        settings |= {"seed": plan.recipe.seed, "data.seq_length": plan.recipe.data.seq_length}
        folder.start(settings | {f"sampling.{name}": value for name, value in sampling.items()})
        if (done := sum(1 for _ in folder.rows())) < sum(map(len, stores)):
            ctx.require_resources(plan)
            if done:
                ctx.display.say(f"Continuing after {done:,} rows.")
            else:
                writer.require_references()
            job, ctx.launcher.logs = (
                dataclasses.replace(job, asking=Asking(writer.ends, tokenizer=plan.models.tokenizer.folder)),
                folder.path / "logs",
            )
            ctx.on_ranks(Entrypoint.GENERATE, job, folder, done, until, can_stop=True)


def _write(writer: _Writer, folder: AnswerFolder, ctx: CommandContext) -> None:
    draft, total = folder.path / "output.partial", sum(len(source.rows) for source in writer.train.sources)
    with draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
        for number, record in enumerate(writer.records(folder.rows())):
            file.write(json.dumps(record, ensure_ascii=False, default=str) + "\n")
            if number % 1024 == 1023:
                ctx.display(Progress(f"Writing {folder.output.name}", writer.counts["rows"], total))
    flush(draft)
    folder.publish(draft)


def _summarise(writer: _Writer, order: Generate, display: Display) -> None:
    counts, recipe = writer.counts, writer.plan.recipe
    display.say(
        f"The {order.by} wrote {counts['answers']:,} answers to {counts['prompts']:,} prompts, of "
        f"{counts['tokens'] / max(counts['answers'], 1):.1f} tokens on average."
    )
    if writer.scorer:
        display.say(f"{counts['kept']:,} of them are correct, with a score of 1 or more, and are kept.")
    if counts["copied"]:
        display.say(f"{counts['copied']:,} rows have no prompt, and are copied as they are.")
    if counts["unfinished"]:
        display.warn(
            f"{counts['unfinished']:,} answers reached sampling.max_new_tokens={recipe.sampling.max_new_tokens} "
            f"or data.seq_length={recipe.data.seq_length}. They are marked `unfinished`, and teach no end token."
        )
    if counts["in_reasoning"]:
        display.warn(
            f"{counts['in_reasoning']:,} answers end inside their reasoning, which the chat template cannot write, and "
            "are left out; raise sampling.max_new_tokens."
        )
    if counts["no_room"]:
        display.warn(f"{counts['no_room']:,} prompts leave no room for an answer, and are left out.")
    columns = recipe.data.train[0].model_dump(include={"fields", "ignore"}, exclude_defaults=True)
    source = json.dumps({"path": str(order.to)} | columns, ensure_ascii=False) if columns else order.to
    display.say(f"To train on them: {shlex.quote(f'data.train={source}')}")


def generate(recipe: Recipe, order: Generate) -> None:
    until, folder = deadline(recipe.train.time_limit), AnswerFolder(order.to)
    require_order(recipe, order)
    recipe = for_teacher_alone(recipe, "generate", order.by)
    server_for(accelerator_for(recipe))

    def work(launcher: Launcher) -> None:
        with Display(console()) as display:
            ctx = CommandContext(launcher, display)
            plan = ctx.plan(recipe, "generate", order.by)
            ctx.warn(plan.warnings)
            writer = _Writer(plan, Scorer(recipe.eval.score or "") if order.keep == "correct" else None)
            with locked(folder.path / ".lock", f"another process is writing {order.to}; wait for it"):
                ctx.mending(lambda: _answer(writer, folder, order, ctx, until))
                _write(writer, folder, ctx)
            _summarise(writer, order, display)

    run_as_leader(work, home() / "logs", recipe.parallel.timeout_seconds)
