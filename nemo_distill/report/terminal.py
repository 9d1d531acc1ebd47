"""Progress: a bar on a terminal, and elsewhere one plain line at a steady interval."""

import contextlib
import datetime
import time
from collections.abc import Iterator

from rich import progress
from rich.console import Console

from nemo_distill.errors import printable
from nemo_distill.launch.messages import Notice, Progress
from nemo_distill.runs.metrics import Row

PLAIN_INTERVAL = 30.0  # seconds
_VALIDATION = {"kl": "KL", "student_ce": "student CE", "teacher_ce": "teacher CE", "top1_agreement": "agreement"}
_VALIDATION |= {"accuracy": "accuracy", "mse": "squared error", "mse_to_teacher": "squared error to teacher"}
_VALIDATION |= {"student_score": "student's score", "teacher_score": "teacher's score"}
_VALIDATION |= {"student_bits_per_byte": "student's bits per byte", "teacher_bits_per_byte": "teacher's bits per byte"}


def console(stderr: bool = False) -> Console:
    """Users' text is never read as markup, and paths are never broken."""
    made = Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not made.is_terminal:
        made.width = 120
    return made


def warn(text: str, stderr: bool = False) -> None:
    console(stderr).print(f"warning: {printable(text)}")


class _Pace:
    """Measured from the first count that it hears of, so that neither starting up nor resuming distorts it."""

    def __init__(self, done: int) -> None:
        self._done, self._then = done, time.monotonic()

    def left(self, done: int, total: int) -> str:
        if done <= self._done:
            return ""
        seconds = (time.monotonic() - self._then) / (done - self._done) * (total - done)
        return f"  {datetime.timedelta(seconds=round(seconds))} left"


class Display:
    def __init__(self, output: Console) -> None:
        self._console = output
        columns = (progress.TextColumn("{task.description}", markup=False), progress.BarColumn(bar_width=20))
        self._bars = progress.Progress(
            *(progress.SpinnerColumn(), *columns, progress.TextColumn("{task.fields[detail]}", markup=False)),
            console=output,
            transient=True,
            refresh_per_second=4,
            disable=not output.is_terminal,
        )
        self._side: progress.TaskID | None = None
        self._training: progress.TaskID | None = None
        self._steps = 0
        self._side_pace = _Pace(0)
        self._training_pace: _Pace | None = None
        self._last_line, self._labels = time.monotonic(), set[str]()

    def say(self, text: str) -> None:
        self._console.print(printable(text))

    def warn(self, text: str) -> None:
        self(Notice(f"warning: {text}"))

    def _plain(self, text: str, at_once: bool) -> None:
        if not self._console.is_terminal and (at_once or time.monotonic() - self._last_line >= PLAIN_INTERVAL):
            self._last_line = time.monotonic()
            self.say(text)

    def doing(self, label: str, done: int = 0, total: int | None = None, detail: str = "") -> None:
        """Show work other than a training step."""
        label, detail = printable(label), printable(detail)
        self._end_side_work(unless=label)
        if self._side is None:
            self._side, self._side_pace = self._bars.add_task(label, total=total, detail=""), _Pace(done)
        if total:
            detail = f"{done:,}/{total:,}{self._side_pace.left(done, total)}"
        self._bars.update(self._side, completed=done, detail=detail)
        self._plain(f"{label} {detail}".strip(), at_once=label not in self._labels)
        self._labels.add(label)

    def _end_side_work(self, unless: str = "") -> None:
        if self._side is not None and all(task.description != unless for task in self._bars.tasks):
            self._bars.remove_task(self._side)
            self._side = None

    def tokenising(self, name: str, tokens: int) -> None:
        self.doing("Tokenising", detail=f"{name}: {tokens:,} tokens" if tokens else name)

    @contextlib.contextmanager
    def training(self, done: int, steps: int) -> Iterator[None]:
        self._steps = steps
        self._training = self._bars.add_task("Training", total=steps, completed=done, detail=f"step {done}/{steps}")
        yield
        self._bars.remove_task(self._training)

    def __call__(self, event: object) -> None:
        """Show what a rank reports."""
        if isinstance(event, Progress):
            self.doing(event.label, event.done, event.total)
        elif isinstance(event, Notice) and event.text not in self._labels:
            self._labels.add(event.text)
            self.say(event.text)
        elif isinstance(event, dict):
            self._end_side_work()
            (self._step if event["split"] == "train" else self._validation)(event)

    def _step(self, row: Row) -> None:
        assert self._training is not None
        step, is_first = row["step"], self._training_pace is None
        self._training_pace = self._training_pace or _Pace(step)
        detail = f"step {step}/{self._steps}  loss {row['loss']:.4f}  {row['tokens_per_second']:,.0f} tokens/s"
        detail += f"  {row['answer_tokens']:.0f} tokens an answer" if "answer_tokens" in row else ""
        detail += self._training_pace.left(step, self._steps)
        self._bars.update(self._training, completed=step, detail=detail)
        self._plain(detail, at_once=is_first or step == self._steps)

    def _validation(self, row: Row) -> None:
        labels = _VALIDATION | ({"kl": f"KL (from {row['kl_from']})"} if "kl_from" in row else {})
        metrics = "  ".join(f"{label} {row[name]:.4f}" for name, label in labels.items() if name in row)
        self.say(f"Validation at step {row['step']}:  {metrics}")

    def __enter__(self) -> "Display":
        self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bars.stop()
