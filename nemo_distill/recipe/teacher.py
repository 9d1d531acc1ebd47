"""The `teacher` section, which is also each entry of `teachers`."""

import re
import urllib.parse
from typing import Any, Literal

from pydantic import Field, field_validator, model_validator

from nemo_distill.recipe.models import Model
from nemo_distill.recipe.values import InputPath, Section, Template, about_key, seconds

NAME = re.compile(r"[^\W\d][\w-]*")
"""Of an entry of `teachers`. An override would take a dot for a step down, and a number for an item of a list."""
_OF_SERVER = ("model", "api", "top_k", "api_key_env", "timeout", "concurrency")
_OF_MEGATRON = ("nemo_recipe", "config", "parallel")


class Cache(Section):
    path: InputPath
    """The folder that `nemo-distill cache` fills and `run` reads."""
    mode: Literal["top_k", "sample"] = "top_k"
    """`top_k` keeps the likeliest tokens and one bucket for the rest; `sample` keeps draws, and is unbiased."""
    k: int | None = Field(default=None, ge=1)
    """Entries a token, of four bytes each. Default: 64 for `top_k`, 14 for `sample`; a served teacher's `top_k`."""


class TeacherParallel(Section):
    tensor: int | None = Field(default=None, ge=1)
    """The teacher's tensor parallelism, a multiple of the student's. Default: `parallel.tensor`."""
    expert: int | None = Field(default=None, ge=1)
    """The teacher's expert parallelism. Default: `parallel.expert`."""


class Teacher(Model):
    backend: Literal["auto", "megatron", "transformers"] = "auto"
    """What runs the weights. `auto` is `megatron` for a model that it has, and else `transformers`."""
    parallel: TeacherParallel | None = None
    """A layout of its own, on the student's ranks."""
    tokenizer: InputPath | None = None
    """With `loss.logits.cross_tokenizer`: `hf://org/model` or a folder. Default: the one beside its weights."""
    chat_template: Template | None = None
    """With `loss.logits.cross_tokenizer`: as `data.chat_template`. Default: its tokenizer's, or else the run's."""
    url: str | None = None
    """A server that runs the teacher, in place of `weights`, such as `http://host:8000/v1`."""
    model: str | None = None
    """The model's name on that server. Default: the only one that it serves."""
    api: Literal["vllm", "sglang"] | None = None
    """The server's protocol. Default: `vllm`."""
    top_k: int | None = Field(default=None, ge=1)
    """Log-probabilities that the server gives for each token. Default: `cache.k`, or else 20."""
    api_key_env: str | None = None
    """The name of the environment variable that holds the server's key."""
    timeout: str | None = None
    """How long a request may take with all its retries: seconds, or a duration such as `5m`. Default: `10m`."""
    concurrency: int | None = Field(default=None, ge=1)
    """Requests that a rank has under way at once. Default: 16."""
    cache: Cache | None = None
    """Train from the teacher's stored outputs, without loading it."""

    @property
    def server_entries(self) -> int:
        return self.top_k or (self.cache and self.cache.k) or 20

    @property
    def requests_at_once(self) -> int:
        return self.concurrency or 16

    @property
    def cache_entries(self) -> int:
        assert self.cache
        return self.cache.k or (self.server_entries if self.url else 64 if self.cache.mode == "top_k" else 14)

    @property
    def timeout_seconds(self) -> float:
        return _in_seconds(self.timeout or "10m")

    @field_validator("url")
    @classmethod
    def _is_address(cls, given: str) -> str:
        """No message repeats it, as it may hold a secret."""
        parts = urllib.parse.urlsplit(url := given.strip())
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise ValueError("holds a password or a query, which would be stored; give a key through api_key_env")
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or re.search(r"\s", url):
            raise ValueError("is not a server's address; write it like http://host:8000/v1")
        return url

    @field_validator("api_key_env", mode="before")
    @classmethod
    def _is_no_key(cls, given: Any) -> Any:
        if not re.fullmatch("[A-Z_][A-Z0-9_]*", str(given)):
            raise ValueError("takes a variable's name in capitals, such as TEACHER_API_KEY, and never the key itself")
        return given

    @field_validator("timeout")
    @classmethod
    def _is_duration(cls, given: str) -> str:
        if _in_seconds(given) <= 0:
            raise ValueError("the duration must be above zero")
        return given

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> "Teacher":
        if not (self.weights or self.cache or self.url):
            raise about_key("weights", "is required, or a url: a teacher without weights has nothing to teach")
        given = self.model_dump(exclude_defaults=True)
        wrong: tuple[str, ...]
        if self.url:
            wrong, reason = (
                ("weights", "backend", *_OF_MEGATRON),
                "does not apply to a served teacher (url); remove one",
            )
        else:
            # A cache stands in for a server that has gone, and the other keys may stay.
            wrong, reason = (
                _OF_SERVER if self.weights else (),
                "applies to a served teacher alone; remove it, or give url",
            )
        if key := next((key for key in wrong if key in given), None):
            raise about_key(key, reason + (" (a local one has loss.logits.top_k)" if key == "top_k" else ""))
        if self.backend == "transformers" and (key := self.megatron_key):
            raise about_key(key, "needs backend: megatron, as transformers runs the model whole and as it is stored")
        if self.url and self.cache:
            if self.cache.mode != "top_k":
                raise about_key("cache", "mode sample needs the whole vocabulary, which a server lacks; use top_k")
            if (self.cache.k or 0) > self.server_entries:
                raise about_key("cache", f"k={self.cache.k} is more than the server's top_k={self.top_k}; remove one")
        return self

    @property
    def megatron_key(self) -> str | None:
        """A key that is given, and that only Megatron can honour."""
        return next((key for key in _OF_MEGATRON if getattr(self, key)), None)


def _in_seconds(timeout: str) -> float:
    """A bare number is seconds, as to any HTTP client, and not Slurm's minutes."""
    return seconds(f"{timeout}s" if re.fullmatch(r"[\d.]+", timeout) else timeout)


def teacher_key(name: str) -> str:
    """Where a recipe has the teacher of this name. A recipe's only teacher has none."""
    return f"teachers.{name}" if name else "teacher"
