"""The lines in which `check` and `plan` describe a plan."""

from collections.abc import Iterator

from nemo_distill.plan.disks import Need, cache_size
from nemo_distill.plan.duration import efficiency_of, hours_of, in_words, jobs_for
from nemo_distill.plan.freezing import frozen_parameters
from nemo_distill.plan.host import SAVING, host_memory, least_host_memory
from nemo_distill.plan.memory import FORWARD, kv_cache_size
from nemo_distill.plan.plan import Plan
from nemo_distill.plan.specs import TeacherSpec
from nemo_distill.plan.speed import StepTime
from nemo_distill.plan.workload import MEASURING, Workload
from nemo_distill.recipe.schema import Slurm
from nemo_distill.specs.architecture import Architecture
from nemo_distill.specs.quantization import Quantization
from nemo_distill.storage import in_units

Facts = Iterator[tuple[str, object]]


def _teacher(teacher: TeacherSpec, plan: Plan) -> str:
    if teacher.is_served:
        section = teacher.section
        return f"{section.model or 'served'} at {section.url}, its top {section.server_entries} tokens"
    if teacher.pretrained:
        model, adapted = teacher.pretrained.description, ", with an adapter" if teacher.pretrained.adapter else ""
        kind = f"{model.model_type}, {model.num_layers} layers of {model.hidden_size}{adapted}"
        return f"{model.parameters:,} parameters ({kind}), run by transformers"
    own = teacher.layout_on(plan.layout).splits if teacher.model and teacher.section.parallel else ""
    return _described(teacher.arch) + (f", in its own layout ({own})" if own else "") if teacher.model else "its cache"


def _described(arch: Architecture) -> str:
    experts = f", {arch.num_moe_experts} experts" if arch.num_moe_experts else ""
    return f"{arch.parameters:,} parameters ({arch.family}, {arch.num_layers} layers of {arch.hidden_size}{experts})"


def of_models(plan: Plan) -> Facts:
    student, section = plan.models.student, plan.recipe.student
    for teacher in plan.models.teachers:
        yield f"Teacher {teacher.name}".strip(), _teacher(teacher, plan)
    shapes = f"the best of {len(student.candidates):,} shapes; the largest has " if student.candidates else ""
    yield "Student", shapes + _described(student.arch)
    if quantization := Quantization.of(section.quantize, student.arch):
        yield "Quantised to", quantization
    if frozen := frozen_parameters(section.freeze, student.arch):
        yield "Frozen", f"{frozen:,} parameters"


def of_tokenizers(plan: Plan) -> Facts:
    yield "Tokenizer", f"{plan.recipe.tokenizer}, {plan.models.tokenizer.size:,} tokens"
    if not (other := plan.models.other):
        return
    borrowed = ", under the run's chat template" if other.borrows_template else ""
    yield "Teacher's tokenizer", f"{other.location}, {other.tokenizer.size:,} tokens{borrowed}"
    counts, about = plan.survey.columns, "" if plan.survey.exact else "about "
    paired = "known once the student has answered" if counts["tokens"] else "unknown"
    if counts["given_targets"]:
        paired = f"{about}{counts['paired_targets'] / counts['given_targets']:.1%} of the targets"
    if counts["cross_tokens"]:
        paired += f"; the teacher reads {counts['cross_tokens_in_all'] / counts['tokens_in_all']:.2f} times the tokens"
    yield "Paired", f"{paired}; {other.crossing.buckets.student.max() + 1:,} buckets"


def of_length(plan: Plan) -> Facts:
    train, about = plan.recipe.train, "" if plan.survey.exact or plan.recipe.train.steps else "about "
    if steps := plan.steps:
        tokens = steps * train.global_batch_size * plan.recipe.data.seq_length
        yield "Length", f"{about}{steps:,} step{'' if steps == 1 else 's'}, up to {tokens:,} tokens"
    else:
        yield "Length", f"train.epochs={train.epochs:g}, of data whose size is unknown"


def of_batch(plan: Plan) -> Facts:
    train = plan.recipe.train
    each = train.global_batch_size // (train.micro_batch_size * plan.layout.data)
    share = f"a rank takes {each} × {train.micro_batch_size} sequences (gradient accumulation × micro-batch)"
    yield "Batch", f"{train.global_batch_size} × {plan.recipe.data.seq_length} tokens; {share}"


def of_machine(work: Workload) -> Facts:
    yield "Hardware", work.machine.described(work.recipe.train.precision)
    yield "Efficiency", efficiency_of(work)


def duration(hours: float, work: Workload) -> str:
    recipe, text = work.recipe, f"about {in_words(hours)}"
    if work.layout.accelerator == "gpu" and hours * work.layout.ranks >= 0.1:
        text += f", or {hours * work.layout.ranks:,.{1 if hours * work.layout.ranks < 100 else 0}f} GPU hours"
    if work.layout.nodes > 1 or recipe.slurm != Slurm():
        jobs = jobs_for(hours, recipe)
        text += f", in {jobs} job{'' if jobs == 1 else 's'} of slurm.time"
    return text


def of_time(work: Workload) -> Facts:
    if work.command == "generate":
        return
    step = StepTime(work, efficiency := efficiency_of(work).share).seconds()
    shares = ", ".join(f"{name} {part / step.total:.0%}" for name, part in step._asdict().items() if part)
    if step.total:  # Else a server does all the work.
        yield "A step", f"{step.total:.3g} s ({shares})"
    if hours := hours_of(work, efficiency):
        yield "Time", duration(hours, work)
    if (
        work.filling
        and not work.filling.constraints.problem(work.layout)
        and (hours := hours_of(work.filling, efficiency))
    ):
        yield "  filling the cache", f"{duration(hours, work)}, before that"


def of_memory(work: Workload) -> Facts:
    recipe, layout, phases = work.recipe, work.layout, work.phases
    for owner, decoded in work.decoded.items():
        if arch := work.constraints.models.get(owner):
            size = in_units(kv_cache_size(recipe, layout, arch, decoded))
            rows = f"{decoded.slots(recipe, layout)} rows of up to {decoded.tokens:,} tokens"
            yield f"{owner.title()}'s KV cache", f"{size} on a rank while it decodes: {rows}"
    fullest = work.fullest_phase
    yield "Memory of a rank", f"{in_units(work.peak)} of {in_units(max(work.capacity, 0))} usable, for {fullest}"
    yield from ((f"  {name}", in_units(size)) for name, size in phases[fullest].items())
    if work.filling and not work.filling.constraints.problem(layout):
        phases = phases | {"filling the cache": work.filling.phases[FORWARD]}
    each = (f"{in_units(sum(parts.values()))} for {name}" for name, parts in phases.items())
    yield from [("  by phase", "; ".join(each))] if len(phases) > 1 else ()
    if work.measuring and work.measuring.layout != layout:
        yield "  uncut model", f"{MEASURING} runs on {work.measuring.layout}"
    parts = host_memory(work)
    without = f"; {in_units(least_host_memory(work))} without the copy of {SAVING}" if SAVING in parts else ""
    yield "Memory of a node", f"{in_units(sum(parts.values()))} of main memory{without}"


def of_disks(plan: Plan, needs: list[Need]) -> Facts:
    for cache in plan.teacher.caches:
        size = cache_size(plan, int(cache.settings["k"]))
        about = "up to " if plan.recipe.teachers else "" if plan.survey.exact else "about "
        state = "" if cache.recorded() else "; to be filled by `nemo-distill cache`"
        yield "Teacher cache", f"{about + in_units(size) if size else 'of unknown size'} in {cache.path}{state}"
    for number, need in enumerate(need for need in needs if need.size):
        yield (
            "" if number else "Disk",
            f"{in_units(need.size)} for {need.purpose} in {need.folder} ({in_units(need.free)} free)",
        )
    if tasks := list(plan.preparation.slow_tasks()):
        yield "To prepare", "; ".join(tasks)
