"""The answers that `generate` has written so far, as token ids, in a hidden folder beside its output.

`generation.json` holds what they depend on. Each `rows-N.json` holds the answers to some rows from row N on.
"""

import dataclasses
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nemo_distill.errors import BadInput, listing
from nemo_distill.recipe.generation import Generate
from nemo_distill.storage import digest, digest_files, read_versioned, write_file, write_json

FORMAT = 1
RowAnswers = list[list[int]]
"""One for each sample. None at all for a row that has no prompt, or no room for an answer."""


@dataclasses.dataclass(frozen=True)
class AnswerFolder:
    output: Path

    @property
    def path(self) -> Path:
        return Generate(self.output).folder

    @property
    def _record_file(self) -> Path:
        return self.path / "generation.json"

    def _record(self) -> dict[str, Any]:
        return read_versioned(self._record_file, FORMAT) if self._record_file.exists() else {}

    def require_own_output(self) -> None:
        if self.output.suffix not in (".jsonl", ".ndjson") or self.output.is_dir():
            raise BadInput(f"--to {self.output}: `generate` writes JSON lines; name a file that ends in .jsonl")
        if self.output.exists() and digest_files([self.output]) not in self._record().get("outputs", ()):
            raise BadInput(f"--to {self.output} holds what `generate` did not write; move it, or name another file")

    def start(self, settings: dict[str, Any]) -> None:
        """Answers that were begun with other settings are neither mixed with new ones nor replaced."""
        record, settings = self._record(), {name: digest(value) for name, value in settings.items()}
        changed = [name for name, value in settings.items() if record.get("settings", {}).get(name) != value]
        if changed and any(self.path.glob("rows-*.json")):
            raise BadInput(
                f"the answers for {self.output} were begun with other {listing(changed)}; undo that, name another file "
                f"with --to, or remove {self.path} and any {self.output.name} to start anew"
            )
        write_json(self._record_file, record | {"format": FORMAT, "settings": settings})

    def write(self, start: int, rows: list[RowAnswers]) -> None:
        write_file(self.path / f"rows-{start:012d}.json", json.dumps({"digest": digest(start, rows), "rows": rows}))

    def _shards(self) -> Iterator[list[RowAnswers]]:
        start = 0
        while True:
            try:
                shard = json.loads((self.path / f"rows-{start:012d}.json").read_bytes())
                if shard["digest"] != digest(start, shard["rows"]):
                    return
            except (FileNotFoundError, ValueError, KeyError, TypeError):
                return
            yield shard["rows"]
            start += len(shard["rows"])

    def rows(self) -> Iterator[RowAnswers]:
        """From the first row on, up to one that is missing or damaged."""
        return itertools.chain.from_iterable(self._shards())

    def publish(self, draft: Path) -> None:
        """Give a written file the output's name. Whenever this is interrupted, the output is known as ours."""
        self.require_own_output()
        record = self._record()
        write_json(self._record_file, record | {"outputs": [*record.get("outputs", ())[-8:], digest_files([draft])]})
        draft.replace(self.output)
