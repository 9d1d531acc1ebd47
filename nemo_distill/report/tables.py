"""What commands print when they are done."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from rich import box
from rich.table import Table
from rich.text import Text

from nemo_distill.errors import printable
from nemo_distill.report.terminal import console
from nemo_distill.report.verdict import up_to_export, verdict
from nemo_distill.runs.folder import RunFolder
from nemo_distill.storage import in_units

_RESULTS = {"student": "NeMo student", "hf": "Hugging Face model", "adapter": "PEFT adapter"}
_RESULTS |= {"quantized": "Quantised model", "quantized-vllm": "The same, for vLLM", "report.html": "Report"}


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[str]], numbers: bool = True, text_columns: int = 1
) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_header=any(headings), pad_edge=False, show_lines=not numbers)
    for number, heading in enumerate(headings):
        table.add_column(
            Text(printable(heading)), justify="right" if number >= text_columns and numbers else "left", overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console().print(table, soft_wrap=False)


def print_facts(facts: Iterable[tuple[str, object]]) -> None:
    for name, value in facts:
        console().print(printable(f"{name:<19} {value}"))


def print_results(folder: Path) -> None:
    print_facts((label, folder / name) for name, label in _RESULTS.items() if (folder / name).exists())


def print_outcome(folder: RunFolder) -> None:
    record = folder.record()
    figures = verdict(record, up_to_export(record, folder.metrics.rows("validation")))
    after = "After" if record.exported_step == record.steps else f"Step {record.exported_step:,}"
    print_table(("", "Before", after, "Teacher"), ((f.label, f.before, f.after, f.teacher) for f in figures))
    if peak := record.peak_memory:
        print_facts([("Peak memory a rank", in_units(peak))])
    print_results(folder.path)
