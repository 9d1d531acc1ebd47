"""`run`: prepare, train from wherever the run folder stands, export, and report."""

import dataclasses
from pathlib import Path
from typing import Any

from nemo_distill.data.tokenizer import has_tokenizer
from nemo_distill.errors import BadInput, listing
from nemo_distill.families import nemo_warnings
from nemo_distill.hf.config import hf_config
from nemo_distill.hf.tokens import stop_tokens
from nemo_distill.launch.entrypoints import Entrypoint
from nemo_distill.launch.launcher import Launcher, run_as_leader
from nemo_distill.launch.server import server_for
from nemo_distill.launch.tasks import deadline
from nemo_distill.manifest import changed_weights, is_incomplete, write_folder
from nemo_distill.plan.host import can_save_in_background
from nemo_distill.plan.job import Asking, Job
from nemo_distill.plan.pace import Pace
from nemo_distill.plan.placement import accelerator_for
from nemo_distill.plan.plan import Plan
from nemo_distill.plan.record import record_of, replaced_student, served_models
from nemo_distill.plan.sources import sources_of
from nemo_distill.plan.specs import ModelCheckpoint
from nemo_distill.recipe import Recipe
from nemo_distill.recipe.schema import Train
from nemo_distill.report.page import write_report
from nemo_distill.report.tables import print_outcome
from nemo_distill.report.terminal import Display, console
from nemo_distill.report.trackers import Trackers
from nemo_distill.runs.best import best_step, is_out_of_patience
from nemo_distill.runs.continuation import moved_inputs, require_continuable
from nemo_distill.runs.folder import Record, RunFolder, export_names
from nemo_distill.shared import is_whole
from nemo_distill.specs.architecture import Architecture
from nemo_distill.specs.quantization import Quantization
from nemo_distill.specs.selection import KeptIndices, kept_sizes
from nemo_distill.workflows import starting
from nemo_distill.workflows.context import CommandContext
from nemo_distill.workflows.export import CAST, export_step, exported_dtype, wanted_exports


def run(recipe: Recipe) -> Path:
    folder, until = RunFolder.of(recipe), deadline(recipe.train.time_limit)
    server_for(accelerator_for(recipe))  # NeMo is imported while the recipe is checked.

    def work(launcher: Launcher) -> None:
        with Display(console()) as display:
            ctx = CommandContext(launcher, display)
            unused = [ctx.plan(recipe)]  # A refused recipe leaves no folder. After damage, the plan is made again.
            with folder.lock():
                ctx.mending(lambda: _complete(unused.pop() if unused else ctx.plan(recipe), folder, ctx, until), folder)
                write_report([folder], folder.path / "report.html")
        print_outcome(folder)

    run_as_leader(work, folder.logs, recipe.parallel.timeout_seconds)
    return folder.path


def _complete(plan: Plan, folder: RunFolder, ctx: CommandContext, until: float) -> None:
    assert plan.steps
    record = record_of(plan)
    require_continuable(folder, plan.recipe, record)
    ctx.warn(replaced_student(plan, record))
    done = max(folder.checkpoint_steps(), default=0)
    train = plan.recipe.train
    record.ended_early &= _is_out_of_patience(folder, train, record.step_at_export or 0)
    if record.is_finished:
        return _add_exports(plan, folder, ctx)
    if record.exported_step and not done:
        raise BadInput(
            f"{folder.path} has no checkpoint to go on from; start a new run with student.weights: {folder.path}"
        )
    is_trained = folder.metrics.has_validation(done) and (
        done >= plan.steps or _is_out_of_patience(folder, train, done)
    )
    if not is_trained:
        ctx.require_resources(plan)
    with folder.starts.recording(plan.layout, max((row.get("time", 0) for row in folder.metrics.rows()), default=0)):
        if not is_trained:
            _train(plan, folder, ctx, record, done, until)
        _finish(plan, folder, ctx, record)
    return None


def _is_out_of_patience(folder: RunFolder, train: Train, step: int) -> bool:
    return is_out_of_patience([row for row in folder.metrics.rows("validation") if row["step"] <= step], train)


def _finish(plan: Plan, folder: RunFolder, ctx: CommandContext, record: Record) -> None:
    train, last = plan.recipe.train, max(folder.checkpoint_steps())
    rows, steps, exported = folder.metrics.rows("validation"), folder.checkpoint_steps(), record.exported_step
    # An earlier export stands for its step, even if that checkpoint was deleted.
    stands = exported and not any(is_incomplete(folder.path / name) for name in wanted_exports(plan.recipe))
    step = best_step(rows, train.best, [*steps, exported or 0] if stands else steps) or last
    if last < record.steps:
        ctx.display.say(f"The run ends at step {last}: {train.best} has not gained in {train.patience} validations.")
    if (best := best_step(rows, train.best)) == 0:
        ctx.display.warn(f"No step has a better {train.best} than the student had before training.")
    elif best and best != step:
        ctx.display.warn(f"Step {best} was the best, but its checkpoint is gone; step {step} is exported.")
    if step in steps:
        export_step(folder, step, folder.path, ctx, plan.recipe)
    folder.write_recipe(plan.recipe)
    record.finished_steps = record.lasting_steps
    record.exported_step, record.ended_step, record.ended_early = step, last, last < record.steps
    folder.write_record(record)
    if train.best:  # The last validation may have outdone an older checkpoint.
        folder.rotate_checkpoints(train.keep_checkpoints, train.best)


def _add_exports(plan: Plan, folder: RunFolder, ctx: CommandContext) -> None:
    """To a finished run, those that it lacks. Its recipe takes the settings that may change, such as moved paths."""
    earlier, record = folder.last_recipe(), folder.record()
    step, is_recast = record.exported_step or 0, exported_dtype(earlier) != exported_dtype(plan.recipe)
    present = [name for name in wanted_exports(earlier) if not is_incomplete(folder.path / name)]
    lacking = [name for name in wanted_exports(plan.recipe) if name not in present or (is_recast and name in CAST)]
    if not is_whole(folder.path / "tokenizer", trusts_unsealed=has_tokenizer(folder.path / "tokenizer")):
        _write_tokenizer(plan, folder)
    gone = f"{folder.path} no longer has the checkpoint of step {step}"
    if lacking and step in folder.checkpoint_steps():
        export_step(folder, step, folder.path, ctx, plan.recipe, lacking)
    elif lacking and is_recast:
        raise BadInput(f"export.dtype: {gone}; restore it")
    elif "hf" in lacking and not earlier.export.hf:
        raise BadInput(f"export.hf: {gone}; restore it")
    elif lacking:
        ctx.display.warn(f"Files of {listing(f'{name}/' for name in lacking)} are missing or cut short, and {gone}.")
    ctx.warn([warning for name in export_names(plan.recipe) for warning in changed_weights(folder.path / name)])
    if lacking or moved_inputs(folder, plan.recipe):
        folder.write_recipe(plan.recipe)
    length = "train.epochs" if plan.recipe.train.epochs else "train.steps"
    length = "train.patience" if record.ended_early else length
    ctx.display.say(f"The run in {folder.path} is finished. To go on, raise {length}.")


def _write_tokenizer(plan: Plan, folder: RunFolder) -> None:
    write_folder(folder.path / "tokenizer", plan.models.tokenizer.pretrained.save_pretrained, folder.path / "exports")


def _as_pruned(plan: Plan, kept: KeptIndices, ctx: CommandContext) -> Architecture:
    """Planning had to assume a budget's shape, and the windows and RoPE of the first layers."""
    planned, source = plan.models.student.arch, plan.models.student.source_arch
    assert source
    arch = planned.changed(**kept_sizes(source, kept))
    if count := len(plan.models.student.candidates):
        ctx.display.say(
            f"The best of {count} shapes has {arch.parameters:,} parameters: {arch.num_layers} layers of "
            f"{arch.hidden_size}, {arch.ffn_hidden_size} neurons, {arch.num_attention_heads} heads "
            f"in {arch.groups} groups"
        )
    if plan.recipe.export.hf:
        hf_config(arch)
    ctx.warn([warning for warning in nemo_warnings(arch) if warning not in nemo_warnings(planned)])
    return arch


def _require_caches(plan: Plan, record: Record, ctx: CommandContext) -> None:
    for teacher in plan.teacher.walk():
        if teacher.cache:
            plan.cache_of_weights(teacher).require_whole()
    if shards := "".join(cache.shards_digest for cache in plan.teacher.caches):
        if record.cache_shards not in (None, shards):
            paths = " or ".join(str(cache.path) for cache in plan.teacher.caches)
            ctx.display.warn(f"{paths} was filled again, from the same teacher; its targets differ by rounding.")
        record.cache_shards = shards


def start_training(plan: Plan, folder: RunFolder, ctx: CommandContext, record: Record, done: int) -> Job:
    """Make ready the folder and the checkpoints to start from, for the steps after `done`."""
    recipe, models, pruning = plan.recipe, plan.models, folder.path / "pruning.json"
    _require_caches(plan, record, ctx)
    teacher = starting.ready(plan.teacher, plan.server_use, ctx)
    for key, name in served_models(teacher).items():
        if record.inputs.setdefault(key, name) != name:
            raise BadInput(
                f"{key}: this run was taught by {record.inputs[key]!r}, and the server now has {name!r}; serve that"
            )
    start, kept, search = None, None, dict[str, Any]()
    if not done or recipe.student.lora:  # Otherwise the checkpoint holds every weight.
        is_known = done and (pruning.exists() or (recipe.student.prune and recipe.student.prune.parameters))
        kept, search = (starting.read_kept(pruning), {}) if is_known else starting.select_kept(plan, ctx)
        if kept:
            record.student = _as_pruned(plan, kept, ctx)
            models = models.with_student(record.student)
        start = starting.student_start(recipe, models.student, kept, ctx)
    weights, arch = models.student.weights, models.student.arch
    quantization = Quantization.of(recipe.student.quantize, arch, record.input_amax)
    student = ModelCheckpoint(arch, start, weights.key if weights else "student", quantization)
    if quantization and quantization.of_inputs and not done:
        record.input_amax = ctx.on_ranks(Entrypoint.CALIBRATE, plan.job_for(student))
        student = dataclasses.replace(
            student, quantization=dataclasses.replace(quantization, input_amax=record.input_amax)
        )
    record.sources = record.sources or sources_of(plan, teacher)
    folder.start(record, recipe, done)
    _write_tokenizer(plan, folder)
    if kept and not (done and pruning.exists()):
        starting.write_pruning(pruning, kept, search)
    elif not done:
        pruning.unlink(missing_ok=True)
    ends = stop_tokens(models.student.arch, models.tokenizer.pretrained, plan.corpus.end_tokens)
    is_due = done == record.steps or done % (recipe.train.eval_every or 1) == 0
    return Job(
        *(recipe, plan.layout, plan.corpus, models.vocab_size, student, teacher),
        saves_in_background=can_save_in_background(plan.workload),
        shortfall=sum(count for _, count in plan.short_steps),
        valleys=record.valleys,
        asking=Asking(ends, plan.questions, folder.path / "tokenizer"),
        validates_first=is_due and bool(done) and not folder.metrics.has_validation(done),
    )


def _train(plan: Plan, folder: RunFolder, ctx: CommandContext, record: Record, done: int, until: float) -> None:
    ctx.warn(plan.warnings)
    recipe, job = plan.recipe, start_training(plan, folder, ctx, record, done)
    resumed = f", resuming after step {done}" if done else ""
    ctx.display.say(f"Training to step {record.steps} in {recipe.train.precision}{resumed}; logs are in {folder.logs}")
    pace = Pace(plan.workload)
    with Trackers(recipe, folder, done) as trackers, ctx.display.training(done, record.steps):

        def listener(event: object) -> None:
            ctx.display(event)
            if isinstance(event, dict):
                trackers.log(event)
                if line := pace.after(event):
                    ctx.display.say(line)

        try:
            span = (done, record.steps, until)
            record.peak_memory = ctx.on_ranks(Entrypoint.TRAIN, job, *span, listener=listener, can_stop=True)
        finally:
            folder.remove_unfinished_checkpoints()
