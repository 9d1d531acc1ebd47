"""`plan`: the ways to run a recipe that fit, ranked by their estimated hours, from the models' configs alone."""

import shlex
from collections.abc import Iterator

from nemo_distill.data.forms import RowMaker
from nemo_distill.data.survey import Survey, survey
from nemo_distill.errors import BadInput, printable
from nemo_distill.launch.launcher import Launcher
from nemo_distill.plan.choices import Choice
from nemo_distill.plan.disks import cache_size, needs_of, run_size
from nemo_distill.plan.duration import efficiency_of
from nemo_distill.plan.host import host_memory
from nemo_distill.plan.plan import Plan, make_plan
from nemo_distill.plan.ranking import ranking, size_for
from nemo_distill.plan.speed import StepTime, bubble_share
from nemo_distill.recipe import Recipe
from nemo_distill.recipe.data import Data
from nemo_distill.report.tables import print_facts, print_table
from nemo_distill.report.terminal import console, warn
from nemo_distill.runs.metrics import as_json_text
from nemo_distill.specs.layout import Layout
from nemo_distill.storage import home, in_units
from nemo_distill.workflows import facts


def _disks(plan: Plan, best: Choice) -> dict[str, int]:
    sizes = {"home": 0, "run": 0, "hub": 0, "cache": 0}
    for need in needs_of(plan):
        sizes[need.kind] += need.size if need.kind != "cache" else 0
    caches = (cache_size(plan, teacher.section.cache_entries) or 0 for teacher in best.work.to_cache)
    return sizes | {"run": run_size(plan), "cache": sum(caches)}


def _row(number: int, choice: Choice, plan: Plan) -> tuple[str, ...]:
    work, train, hours = choice.work, choice.work.recipe.train, choice.hours
    own = [one.layout_on(work.layout).short for one in work.constraints.apart if one.runs_on_megatron]
    is_cached = plan.models.teachers and not ("teacher" in work.constraints.models or work.constraints.apart)
    teacher = "cached" if is_cached else own[0] if len(own) == 1 else ""
    step = StepTime(work, efficiency_of(plan.workload).share).seconds().total
    return (
        *(str(number), work.layout.short, teacher, str(train.micro_batch_size), train.recompute),
        *(f"{choice.peak / 2**30:.1f}", f"{bubble_share(work):.0%}", f"{step:.3g}"),
        "?" if not hours else f"{hours:.3g}" if hours < 100 else f"{hours:,.0f}",
    )


def _facts(plan: Plan, size: Layout, best: Choice, verdict: str) -> Iterator[tuple[str, object]]:
    yield from facts.of_models(plan)
    yield from facts.of_length(plan)
    yield "Ranks", size.where
    yield from facts.of_machine(plan.workload)
    yield from [("A cache", verdict)] if verdict else ()
    folders = {"run": "output_dir", "cache": "the cache", "home": "NEMO_DISTILL_HOME", "hub": "the hub's cache"}
    sizes = _disks(plan, best)
    yield "Disk", ", ".join(f"{in_units(sizes[kind])} in {name}" for kind, name in folders.items() if sizes[kind])
    if best.hours:
        yield "The best", facts.duration(best.hours, best.work)


def _as_json(plan: Plan, choices: list[Choice]) -> dict[str, object]:
    layouts = [
        {
            "overrides": choice.overrides,
            "gpu_gib": round(choice.peak / 2**30, 3),
            "host_gib": round(sum(host_memory(choice.work).values()) / 2**30, 3),
            "hours": choice.hours,
        }
        for choice in choices
    ]
    efficiency = efficiency_of(plan.workload)
    return {
        "layouts": layouts,
        "disk_gib": {kind: round(size / 2**30, 6) for kind, size in _disks(plan, choices[0]).items()},
        "efficiency": {"share": efficiency.share, "is_assumed": efficiency.is_assumed},
    }


def print_plan(recipe: Recipe, ranks: int | None, as_json: bool) -> None:
    def surveyed(data: Data, maker: RowMaker) -> Survey:
        try:
            return survey(data, maker, in_haste=True)
        except BadInput as error:
            warn(f"The data was not read, so every sequence counts as full. {error}", stderr=True)
            return Survey.unknown()

    plan = make_plan(recipe, Launcher(home() / "logs"), surveyed, elsewhere=True, may_lack=True, any_layout=True)
    choices, verdict = ranking(plan, size := size_for(plan, ranks))
    if as_json:
        print(as_json_text(_as_json(plan, choices), indent=1))
        return
    print_facts(_facts(plan, size, choices[0], verdict))
    headings = ("", "Layout", "Teacher", "Micro-batch", "Recompute", "GiB", "Bubble", "s/step", "Hours")
    print_table(headings, (_row(number, one, plan) for number, one in enumerate(choices, 1)), text_columns=3)
    for number, choice in enumerate(choices, 1):
        console().print(printable(f"{number:>2}  {shlex.join(choice.overrides) or '(the recipe as it is)'}"))
