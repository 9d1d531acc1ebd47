"""The `data` section."""

import datetime
import json
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, field_validator, model_validator

from nemo_distill.errors import suggestion
from nemo_distill.hub import HUB
from nemo_distill.recipe.values import InputPath, Section, Template, about_key

ROW_FIELDS = frozenset(
    {"text", "messages", "conversations", "tools", "system", "prompt", "completion", "instruction", "input", "output"}
    | {"input_ids", "labels", "label", "channel", "loss_scale", "context", "context_id", "unfinished", "teacher"}
    | {"logprobs_indices", "logprobs_vals"}
    | {"history", "chosen", "rejected", "segments", "documents", "chat_template_kwargs", "kto_tag"}
    | {"loss_mask", "attention_mask", "position_ids", "seq_lengths"}
)
# `apply_chat_template` takes these for itself, so a template cannot be given them.
RESERVED_ARGUMENTS = frozenset(
    {"self", "conversation", "conversations", "messages", "tools", "documents", "chat_template", "strftime_now"}
    | {"add_generation_prompt", "continue_final_message", "tokenize", "padding", "truncation", "max_length"}
    | {"return_tensors", "return_dict", "return_assistant_tokens_mask", "tokenizer_kwargs"}
)


class Source(Section):
    path: InputPath
    """A file, folder or glob; a Megatron `.bin`/`.idx` pair; `hf://org/dataset`; or a `builtin://` name."""
    weight: float | None = Field(default=None, gt=0)
    """The source's share of the training tokens. Default: its size."""
    channel: str | None = None
    """Report metrics under this name, for rows that name no channel of their own."""
    teacher: str | None = None
    """The entry of `teachers` for rows that name no `teacher` of their own."""
    context: InputPath | None = None
    """A text file that is the `context` of the rows that have none: a document that the teacher alone reads."""
    fields: dict[str, str] = Field(default_factory=dict)
    """Row fields and the columns that hold them, such as `{prompt: question}`; `""` leaves a field out."""
    ignore: list[str] = Field(default_factory=list)
    """Columns and keys of turns that are not read, and of which no warning tells."""
    quotes: bool | None = None
    """Whether quotes enclose a CSV or TSV file's cells. Default: they do, unless they would join TSV rows."""
    documents: Literal["line", "paragraph", "file"] = "line"
    """What one row of a plain text file is."""
    split: str | None = None
    """The split of a dataset or of a folder. Default: `train`, or `validation` in `data.validation`."""
    subset: str | None = None
    """The configuration of a dataset on the Hugging Face hub."""

    @model_validator(mode="after")
    def _applies(self) -> "Source":
        for name in self.fields:
            if name not in ROW_FIELDS:
                advice = suggestion(name, ROW_FIELDS)
                raise about_key("fields", f"{name!r} is not a row field (write field: column); {advice}")
        if self.context and "context" in self.fields:
            raise about_key("context", "cannot stand beside fields.context; remove one of the two")
        if self.subset and not self.path.startswith(HUB):
            raise about_key("subset", f"applies to {HUB} datasets alone")
        return self


class Data(Section):
    train: list[Source] = Field(min_length=1)
    """One source or a list; a source is a path, or a mapping with `path`."""
    validation: list[Source] | None = Field(default=None, min_length=1)
    """As `train`. Default: 5% of each training source, held out by whole rows."""
    validation_tokens: int = Field(default=2_000_000, ge=2)
    """The most tokens that validation uses."""
    seq_length: int = Field(default=2048, ge=2)
    """Tokens in a sequence."""
    pack: bool = True
    """Fill each sequence with several rows. Text flows on; a row with a prompt is never split."""
    overlong: Literal["truncate", "skip", "error"] = "truncate"
    """What happens to a row with a prompt that is longer than `seq_length`."""
    chat_template: Template | None = None
    """A Jinja template or its file; `none` joins prompts and answers as plain text. Default: the tokenizer's."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Arguments for the chat template, such as `{enable_thinking: false}`. A row's own take precedence."""
    template_date: str = "2024-07-26"
    """The day that a chat template takes for today."""
    reasoning: Literal["template", "keep"] = "template"
    """`template` trains the reasoning that the chat template writes; `keep` trains every answer with its own."""
    special_tokens: Literal["warn", "tokens", "text"] = "warn"
    """What `</s>` and the like become in a row's text: `tokens`, plain `text`, or with `warn` tokens and a warning."""
    isolate_documents: bool = True
    """No attention across the rows of a sequence, and positions restart."""
    mask_eod: bool = False
    """No loss on predicting the next document's first token from a document's end."""

    @field_validator("train", "validation", mode="before")
    @classmethod
    def _as_sources(cls, given: Any) -> Any:
        items = given if isinstance(given, list | tuple) else [given]
        return [{"path": item} if isinstance(item, str | Path) else item for item in items]

    @field_validator("chat_template_kwargs")
    @classmethod
    def _as_arguments(cls, given: dict[str, Any]) -> Any:
        if reserved := sorted(given.keys() & RESERVED_ARGUMENTS):
            raise ValueError(f"{reserved[0]!r} is not an argument that a template can be given; remove it")
        return json.loads(json.dumps({key: value for key, value in given.items() if value is not None}, default=str))

    @field_validator("template_date", mode="before")
    @classmethod
    def _as_date(cls, given: Any) -> str:
        try:
            return datetime.date.fromisoformat(str(given)).isoformat()
        except ValueError:
            raise ValueError(f"{str(given)!r} is not a date; write it like 2025-01-31") from None

    @model_validator(mode="after")
    def _weights_make_sense(self) -> "Data":
        shares = [Fraction(str(source.weight)) for source in self.train if source.weight]
        if len(shares) < len(self.train) and sum(shares) >= 1:
            raise about_key("train", "the weights leave no share for the sources without one; give each a weight")
        if any(source.weight for source in self.validation or []):
            raise about_key("validation", "takes no weight: each of its tokens counts once")
        return self
