"""Whether it worked: a run's headline metrics, as text for the terminal and the page."""

import dataclasses
import math
import re
from collections.abc import Callable

from nemo_distill.recipe.generation import ANSWER_METRICS
from nemo_distill.recipe.yaml_file import dump_yaml
from nemo_distill.runs.folder import Record
from nemo_distill.runs.metrics import Row

_SPARSE_SOURCES = {
    "mixed": "targets of several kinds",
    "top_k": "top-k targets",
    "sample": "sampled targets",
    "rows": "the rows' log-probabilities",
}


@dataclasses.dataclass(frozen=True)
class Figure:
    """One line of the verdict. A cell that does not apply is empty."""

    label: str
    before: str
    after: str
    teacher: str


def number(value: float) -> str:
    """About four significant digits."""
    if not value or 999.95 <= abs(value) < 1e7:
        return f"{value:,.0f}"
    return f"{value:#.4g}" if 1e-3 <= abs(value) < 1000 else f"{value:.2e}"


def without_float_noise(yaml_text: str) -> str:
    """Such as the 2.9999999999999997e-05 that a tenth of a learning rate is."""
    noisy = r"(?m)^( *\w+: )(\d+\.\d{12,}(?:e-\d+)?)$"
    return re.sub(
        noisy, lambda match: match[1] + dump_yaml([float(f"{float(match[2]):.10g}")]).strip("-[] \n"), yaml_text
    )


def percent(share: float) -> str:
    return f"{share:.1%}" if math.isfinite(share) else str(share)


def count(value: int) -> str:
    unit, size = next((pair for pair in (("B", 1e9), ("M", 1e6), ("K", 1e3)) if value >= 0.99995 * pair[1]), ("", 1))
    return f"{value / size:.4g}{unit}"


def perplexity(cross_entropy: float) -> float:
    try:
        return math.exp(cross_entropy)
    except OverflowError:
        return math.inf


def sparse_note(source: str | None) -> str:
    """What follows the name of a metric whose row has `kl_from` or `logits_from`."""
    return f" (from {_SPARSE_SOURCES.get(source, source)})" if source else ""


@dataclasses.dataclass(frozen=True)
class Measure:
    """A metric of the validation rows, and how it is shown."""

    label: str
    key: str
    teacher_key: str = ""
    is_share: bool = False
    convert: Callable[[float], float] = float

    @property
    def of_answers(self) -> bool:
        return self.key in ANSWER_METRICS

    @property
    def phrase(self) -> str:
        """For the middle of a sentence."""
        return self.label if self.label.startswith("KL") else self.label[0].lower() + self.label[1:]

    def text(self, row: Row, key: str = "") -> str:
        value = row.get(key or self.key)
        return "" if value is None else (percent if self.is_share else number)(self.convert(value))

    def figure(self, before: Row, after: Row, last: Row) -> Figure:
        """The student's values in `before` and `after`, and the teacher's in `last`."""
        teacher = self.text(last, self.teacher_key) if self.teacher_key else ""
        return Figure(self.label + self.note(last), self.text(before), self.text(after), teacher)

    def note(self, row: Row) -> str:
        return sparse_note(row.get("kl_from")) if self.key == "kl" else ""


def measures(record: Record, row: Row) -> list[Measure]:
    """Those that a validation row holds and that mean something for its task."""
    known = [
        Measure("Score", "student_score", "teacher_score"),
        Measure("Answers that stop", "student_stopped", "teacher_stopped", is_share=True),
        Measure("KL to the teacher", "kl"),
        Measure("Squared error to the teacher", "mse_to_teacher"),
    ]
    if record.student.num_labels:
        known += [
            Measure("Accuracy", "accuracy", "teacher_accuracy", is_share=True),
            Measure("Cross-entropy", "student_ce", "teacher_ce"),
            Measure("Squared error", "mse", "teacher_mse"),
        ]
    elif "answers_from" not in row:  # A model's perplexity on its own answers says nothing of their worth.
        known.append(Measure("Perplexity", "student_ce", "teacher_ce", convert=perplexity))
        known.append(Measure("Bits per byte", "student_bits_per_byte", "teacher_bits_per_byte"))
    if "mse_to_teacher" not in row:  # In regression, agreement is no more than having the same sign.
        known.append(Measure("Top-1 agreement", "top1_agreement", is_share=True))
    known.append(Measure("Targets that pair", "paired", is_share=True))
    return [measure for measure in known if measure.key in row]


def _size(record: Record) -> list[Figure]:
    student = record.student.parameters
    if not (teacher := record.teacher.parameters if record.teacher else record.teacher_parameters):
        return [Figure("Parameters", "", count(student), "")]
    relative = Figure("Size against the teacher", "", percent(student / teacher), "")
    return [Figure("Parameters", "", count(student), count(teacher)), relative]


def _gap_closed(before: Row, after: Row) -> list[Figure]:
    """The share of the way from the starting student to the teacher, in the first metric in which it was behind."""
    for name, key, goal in (
        ("cross-entropy", "student_ce", None if "answers_from" in after else after.get("teacher_ce")),
        ("squared error", "mse", after.get("teacher_mse")),
        ("KL" + sparse_note(after.get("kl_from")), "kl", 0.0),
        ("squared error to the teacher", "mse_to_teacher", 0.0),
    ):
        if goal is None or key not in before or key not in after:
            continue
        gap = before[key] - goal
        if 1e-6 + goal / 100 < gap < math.inf and math.isfinite(after[key]):  # A share of less would be noise.
            share = (before[key] - after[key]) / gap
            return [Figure(f"Gap closed in {name}", "", percent(share) if share <= 1 else "over 100%", "")]
    return []


def up_to_export(record: Record, validation_rows: list[Row]) -> list[Row]:
    """A finished run is judged at the step that it has exported."""
    return [row for row in validation_rows if not record.is_finished or row["step"] <= (record.exported_step or 0)]


def verdict(record: Record, validation_rows: list[Row]) -> list[Figure]:
    """`before` is the row of step 0, and `after` the last row if that is another. A row without a step is `after`."""
    before = next((row for row in validation_rows if row.get("step") == 0), {})
    last = validation_rows[-1] if validation_rows else {}
    after = {} if last is before else last
    figures = [measure.figure(before, after, last) for measure in measures(record, last)]
    if "student_score" not in last:  # The run is under way.
        figures[:0] = [measure.figure(before, {}, before) for measure in measures(record, before) if measure.of_answers]
    return _size(record) + figures + _gap_closed(before, after)
