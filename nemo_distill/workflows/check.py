"""`check`: all that can be known before a GPU is booked, from configs and a sample of the data."""

from collections.abc import Iterator

from nemo_distill.data.survey import survey
from nemo_distill.errors import BadInput
from nemo_distill.launch.launcher import Launcher
from nemo_distill.plan.memory import kv_cache_size
from nemo_distill.plan.plan import Plan, make_plan
from nemo_distill.plan.record import record_of
from nemo_distill.plan.resources import MemoryCheck, cache_size, host_memory, require_disk, run_size
from nemo_distill.recipe import Recipe
from nemo_distill.recipe.schema import Slurm
from nemo_distill.report.tables import print_facts, print_table
from nemo_distill.report.terminal import console, warn
from nemo_distill.runs.continuation import require_continuable
from nemo_distill.runs.folder import RunFolder
from nemo_distill.specs.architecture import Architecture
from nemo_distill.storage import home, in_units


def checked_plan(
    recipe: Recipe, command: str, elsewhere: bool, cache_may_be_missing: bool, by: str = "teacher"
) -> Plan:
    plan = make_plan(recipe, Launcher(home() / "logs"), survey, command, elsewhere, by)
    require_disk(plan)
    if command == "run":
        require_continuable(RunFolder.of(recipe), plan.recipe, record_of(plan, read_weights=False))
    if cache := plan.teacher.cache:
        must_be_whole = command == "run" and not cache_may_be_missing
        if must_be_whole and plan.survey.corpus:
            cache.require_whole()
        elif must_be_whole or cache.recorded():
            cache.require_current()
    return plan


def _described(arch: Architecture) -> str:
    experts = f", {arch.num_moe_experts} experts" if arch.num_moe_experts else ""
    return f"{arch.parameters:,} parameters ({arch.family}, {arch.num_layers} layers of {arch.hidden_size}{experts})"


def _facts(plan: Plan, memory: MemoryCheck) -> Iterator[tuple[str, object]]:
    recipe, train, about = plan.recipe, plan.recipe.train, "" if plan.survey.exact else "about "
    if plan.models.teacher:
        yield "Teacher", _described(plan.models.teacher.arch)
    yield "Student", _described(plan.models.student.arch)
    yield "Tokenizer", f"{recipe.tokenizer}, {plan.models.tokenizer.size:,} tokens"
    yield "Layout", f"{plan.layout}, {train.precision}"
    if plan.constraints.trains:
        each = train.global_batch_size // (train.micro_batch_size * plan.layout.data)
        share = f"a rank takes {each} × {train.micro_batch_size} sequences (gradient accumulation × micro-batch)"
        yield "Batch", f"{train.global_batch_size} × {recipe.data.seq_length} tokens; {share}"
        if plan.steps:
            steps = f"{about if train.epochs else ''}{plan.steps:,} step{'' if plan.steps == 1 else 's'}"
            yield "Length", f"{steps}, up to {plan.steps * train.global_batch_size * recipe.data.seq_length:,} tokens"
        else:
            yield "Length", f"{train.epochs} epochs"
        yield "Disk", f"up to {in_units(run_size(plan))} in {recipe.output_dir}"
    if cache := plan.teacher.cache:
        size, state = cache_size(plan), "" if cache.recorded() else "; to be filled by `nemo-distill cache`"
        yield "Teacher cache", f"{about + in_units(size) if size else 'of unknown size'} in {cache.path}{state}"
    for owner, arch, decoded in zip(plan.constraints.models, plan.resident, plan.decoded, strict=False):
        if size := kv_cache_size(recipe, plan.layout, arch, decoded):
            rows = f"{decoded.slots(recipe, plan.layout)} rows of up to {decoded.tokens:,} tokens"
            yield f"{owner.title()}'s KV cache", f"{in_units(size)} on a rank while it decodes: {rows}"
    parts, assumed = plan.memory(), "" if memory.is_known else " (a GPU of 80 GiB is assumed)"
    needed, usable = in_units(sum(parts.values())), in_units(memory.capacity(plan.layout))
    yield "Memory of a rank", f"{needed} of {usable} usable{assumed}"
    yield from ((f"  {name}", in_units(size)) for name, size in parts.items())
    yield "Memory of a node", f"{in_units(host_memory(plan))} of main memory"


def _sources(plan: Plan) -> Iterator[tuple[str, ...]]:
    about, train = "" if plan.survey.exact else "about ", plan.recipe.train
    seen = plan.steps and plan.steps * train.global_batch_size // plan.recipe.copies
    if train.epochs and plan.survey.sequences:
        seen = round(train.epochs * plan.survey.sequences)
    if plan.command == "generate":
        seen = plan.survey.sequences
    for source in plan.survey.sources:
        passes = seen and source.share and source.sequences and seen * source.share / source.sequences
        tokens = f"{about}{source.tokens:,}" if source.tokens else "unknown"
        yield source.name, tokens, f"{about}{passes:.3g}" if passes else "unknown"


def check(recipe: Recipe, command: str, gpu_gibibytes: float | None, by: str = "teacher") -> None:
    for_cluster = recipe.parallel.nodes > 1 or recipe.slurm != Slurm()
    elsewhere = for_cluster or recipe.train.accelerator == "gpu" or bool(gpu_gibibytes)
    plan = checked_plan(recipe, command, elsewhere, cache_may_be_missing=True, by=by)
    memory = MemoryCheck(plan, gpu_gibibytes and gpu_gibibytes * 2**30)
    print_facts(_facts(plan, memory))
    print_table(("Source", "Tokens", "Passes"), _sources(plan))
    for warning in plan.warnings:
        warn(warning)
    if problem := memory.problem():
        raise BadInput(problem + ("" if memory.is_known else ". For other GPUs than 80 GiB ones, give --gpu-memory"))
    console().print("All checks passed.")
