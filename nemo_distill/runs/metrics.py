"""`metrics.jsonl`: one JSON object a line, and each (split, step) once."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from nemo_distill.errors import BadInput
from nemo_distill.storage import write_file

Row = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Metrics:
    path: Path

    def rows(self, split: str | None = None) -> list[Row]:
        """A last line that is still being written, or was cut short by a crash, is left out."""
        lines = self.path.read_bytes().split(b"\n")[:-1] if self.path.exists() else []
        rows = []
        for number, line in enumerate(lines, 1):
            try:
                rows.append(json.loads(line))
            except ValueError:
                raise BadInput(f"{self.path}:{number}: not JSON; remove that line") from None
        return [row for row in rows if split in (None, row["split"])]

    def append(self, row: Row) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps(row) + "\n")
            file.flush()
            os.fsync(file.fileno())

    def rewind(self, step: int) -> None:
        """Forget what a run that continues after `step` will record again."""
        kept = [row for row in self.rows() if row["step"] <= step] if step else []
        write_file(self.path, "".join(json.dumps(row) + "\n" for row in kept))
