"""A teacher cache on disk: `cache.json`, and shards named `<split>-<number>.<checksum>.safetensors`.

A shard holds consecutive sequences: `entries` [targets, k] (see `entries`), `ends` (where each sequence's targets
end), and for validation `teacher_ce` [targets].
"""

import dataclasses
import functools
import re
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from nemo_distill.arithmetic import ceil_div
from nemo_distill.cache import entries
from nemo_distill.data.batches import PerTarget
from nemo_distill.data.sequences import Sequence
from nemo_distill.errors import BadInput, listing
from nemo_distill.recipe.comparison import OF_FIRST_READER, describe_change, differences, is_among
from nemo_distill.specs.architecture import Architecture
from nemo_distill.storage import digest, digest_content, digest_files, read_versioned, write_file, write_json

FORMAT = 1
SPLITS = ("train", "validation")
_SHARD = re.compile(r"((?:train|validation)-\d{6,})\.[0-9a-f]{32}\.safetensors")
_DRAFT = re.compile(rf"\.{_SHARD.pattern}\.[0-9a-f]{{32}}")
_SHARD_TOKENS = 1 << 19
_FEWEST_SHARDS = 16  # so that a small cache, too, loses little to an interruption


def _comparable(settings: dict[str, Any]) -> dict[str, Any]:
    if settings["teacher"]["architecture"] is None:  # A model that Megatron lacks is known by its `weights` alone.
        return settings
    arch = Architecture(**settings["teacher"]["architecture"]).spelt_out(settings["data"]["seq_length"])
    return settings | {"teacher": settings["teacher"] | {"architecture": arch.model_dump(mode="json")}}


@dataclasses.dataclass
class TeacherCache:
    path: Path
    settings: dict[str, Any]
    """All that the entries depend on: `mode`, `k`, `temperature`, `teacher`, `tokenizer` and `data`."""
    key: str = "teacher"
    """Where the recipe has its teacher."""

    def sequences(self, split: str) -> int:
        return int(self.settings["data"][split]["sequences"])

    def shard_size(self, split: str) -> int:
        by_tokens = _SHARD_TOKENS // int(self.settings["data"]["seq_length"])
        return max(1, min(by_tokens, self.sequences(split) // _FEWEST_SHARDS))

    def shard_count(self, split: str) -> int:
        return ceil_div(self.sequences(split), self.shard_size(split))

    @functools.cached_property
    def _files(self) -> dict[str, Path]:
        """Other files beside the shards are not ours."""
        return {match[1]: file for file in self.path.glob("*") if (match := _SHARD.fullmatch(file.name))}

    @property
    def shards_digest(self) -> str:
        return digest(sorted(file.name for file in self._files.values()))

    @property
    def size(self) -> int:
        """Of the shards on the disk now."""
        return sum(file.stat().st_size for file in self.path.glob("*") if _SHARD.fullmatch(file.name))

    @property
    def targets(self) -> int:
        """Those that the shards on the disk now hold."""
        total = 0
        for path in (file for file in self.path.glob("*") if _SHARD.fullmatch(file.name)):
            with safetensors.safe_open(path, "numpy") as file:
                total += file.get_slice("entries").get_shape()[0]
        return total

    def _file(self, split: str, shard: int) -> Path | None:
        return self._files.get(f"{split}-{shard:06d}")

    def recorded(self) -> dict[str, Any] | None:
        """What `cache.json` says, if there is one."""
        manifest = self.path / "cache.json"
        return read_versioned(manifest, FORMAT) if manifest.exists() else None

    def require_current(self) -> None:
        """Refuse a cache that was made from anything else. What is not at hand here is not compared."""
        record = self.recorded()
        if record is None:
            raise BadInput(
                f"{self.key}.cache.path: {self.path} holds no cache; fill it with `nemo-distill cache RECIPE`"
            )
        unknown = [f"data.{split}" for split in SPLITS if split not in self.settings["data"]]
        unknown += [] if self.settings["teacher"]["weights"] else ["teacher.weights"]
        differing = differences([_comparable(record["settings"]), _comparable(self.settings)])
        changes = [describe_change(key, *pair) for key, pair in differing.items() if not is_among(key, unknown)]
        if changes:
            remedy = f"Give another {self.key}.cache.path and run `nemo-distill cache`, or undo the change."
            if "template_date" not in record and ".content: " in "".join(changes):
                remedy += f" {OF_FIRST_READER}"
            raise BadInput("\n".join([f"the cache in {self.path} is stale (cache -> recipe):", *changes, remedy]))

    def start(self, facts: dict[str, Any]) -> None:
        """Begin a new cache, or make ready to continue this one: what is damaged will be made again.

        `facts` are what `cache.json` holds beside the settings.
        """
        if self.recorded() is None:
            if self._files:
                raise BadInput(
                    f"{self.path} holds a cache's shards but no cache.json; restore it, or give another folder"
                )
            write_json(self.path / "cache.json", {"format": FORMAT, "settings": self.settings} | facts)
        self.require_current()
        for file in [*self.damaged(), *(file for file in self.path.glob(".*") if _DRAFT.fullmatch(file.name))]:
            file.unlink(missing_ok=True)
        del self._files

    def missing(self, split: str) -> list[int]:
        return [shard for shard in range(self.shard_count(split)) if not self._file(split, shard)]

    def damaged(self) -> list[Path]:
        return sorted(file for file in self._files.values() if file.name.split(".")[1] != digest_files([file]))

    def require_whole(self) -> None:
        self.require_current()
        remedy = "run `nemo-distill cache RECIPE` again, which makes only those"
        if missing := [f"{split}-{shard:06d}" for split in SPLITS for shard in self.missing(split)]:
            raise BadInput(f"the cache in {self.path} is partial: the shards {listing(missing)} are missing; {remedy}")
        if damaged := [file.name for file in self.damaged()]:
            raise BadInput(f"the cache in {self.path} is damaged: {listing(damaged)} fail their checksums; {remedy}")

    def encoded(self, found: PerTarget) -> PerTarget:
        """A teacher's targets as a shard holds them."""
        words = entries.encode(found["indices"], found["logprobs"], found["rest"], self.settings["tokenizer"]["size"])
        return {"entries": words} | ({"teacher_ce": found["teacher_ce"]} if "teacher_ce" in found else {})

    def write(self, split: str, shard: int, counts: list[int], parts: list[PerTarget]) -> None:
        """Store a shard from each sequence's number of targets, and the `encoded` targets in order."""
        parts = parts or [{"entries": np.empty((0, self.settings["k"]), np.uint32)}]
        arrays = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        assert len(arrays["entries"]) == sum(counts)
        content = safetensors.numpy.save(arrays | {"ends": np.cumsum(counts, dtype=np.int64)})
        write_file(self.path / f"{split}-{shard:06d}.{digest_content(content)}.safetensors", content)

    def read(self, split: str, sequence: Sequence) -> PerTarget:
        shard, index = divmod(sequence.number, self.shard_size(split))
        with safetensors.safe_open(self._file(split, shard), "numpy") as file:
            start, end = [0, *file.get_tensor("ends").tolist()][index : index + 2]
            none = np.empty((0, self.settings["k"]), np.uint32)
            words = file.get_slice("entries")[start:end] if end > start else none
            found = entries.decode(words, self.settings["tokenizer"]["size"])
            if split == "validation":
                found["teacher_ce"] = (
                    file.get_slice("teacher_ce")[start:end] if end > start else np.empty(0, np.float32)
                )
            return found
