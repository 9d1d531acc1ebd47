"""`metrics.jsonl`, which has each (split, step) once, and `samples.jsonl`: one JSON object a line, with its step."""

import dataclasses
import json
import math
import os
from pathlib import Path
from typing import Any

from nemo_distill.errors import BadInput
from nemo_distill.storage import write_file

Row = dict[str, Any]


def as_json_text(row: Row, indent: int | None = None) -> str:
    """JSON has no NaN or infinity, so such a value is null."""
    return json.dumps(json.loads(json.dumps(row), parse_constant=lambda _: None), indent=indent)


def _with_nan(row: Row) -> Row:
    return {name: math.nan if value is None else value for name, value in row.items()}


@dataclasses.dataclass(frozen=True)
class Metrics:
    path: Path

    def rows(self, split: str | None = None) -> list[Row]:
        """A last line that is still being written, or was cut short by a crash, is left out."""
        lines = self.path.read_bytes().split(b"\n")[:-1] if self.path.exists() else []
        rows = []
        for number, line in enumerate(lines, 1):
            try:
                rows.append(json.loads(line, object_hook=_with_nan))
            except ValueError:
                raise BadInput(f"{self.path}:{number}: not JSON; remove that line") from None
        return [row for row in rows if split in (None, row.get("split"))]

    def has_validation(self, step: int) -> bool:
        return any(row["step"] == step for row in self.rows("validation"))

    def append(self, row: Row) -> None:
        with self.path.open("a") as file:
            file.write(as_json_text(row) + "\n")
            file.flush()
            os.fsync(file.fileno())

    def rewind(self, step: int) -> None:
        """Forget what a run that continues after `step` will record again."""
        kept = [row for row in self.rows() if row["step"] <= step] if step else []
        write_file(self.path, "".join(as_json_text(row) + "\n" for row in kept))
