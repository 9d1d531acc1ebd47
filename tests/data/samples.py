"""A tokenizer with one token a byte, so that lengths can be counted by eye, and ways to look at prepared data."""

import json
import re
from pathlib import Path

import numpy as np
import tokenizers

from nemo_distill.data.corpus import prepare_corpus
from nemo_distill.data.forms import RowMaker
from nemo_distill.data.records import named
from nemo_distill.data.rows import NO_TARGET
from nemo_distill.data.sources import parts_of
from nemo_distill.data.tokenizer import Tokenizer
from nemo_distill.recipe.data import Data, Source

BOS, EOS = 256, 257


def byte_tokenizer(folder: Path, template=None, adds_bos=False, alphabet=None, end="<end>") -> Tokenizer:
    letters = alphabet or sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({letter: number for number, letter in enumerate(letters)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(["<s>", "</s>", "<turn>", end, "<return>"])
    if adds_bos:
        core.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    folder.mkdir(parents=True, exist_ok=True)
    core.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": template}))
    return Tokenizer(folder)


def jsonl(path: Path, records) -> str:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def texts(lengths):
    """Documents of these many tokens, with the end token. Each has its own letter."""
    return [{"text": chr(97 + number % 26) * (length - 1)} for number, length in enumerate(lengths)]


def answer(prompt: int, targets: int, **more):
    """A row of `prompt` tokens, then `targets` with the end token."""
    return {"prompt": "p" * prompt, "completion": "a" * (targets - 1)} | more


def read(path, **settings):
    """A source's records."""
    source = Source(path=str(path), **settings)
    found = (row for part in parts_of(source, "train") for _, row in named(part.read(), part.name, source.fields))
    return [reading.record for reading in found]


def row_of(tokenizer: Tokenizer, record, **task):
    [(_, row)] = RowMaker(tokenizer, **task).rows(named([(7, record)], "rows.jsonl", {}), "rows.jsonl")
    return row


def marked(tokenizer: Tokenizer, row, prefix="") -> str:
    """A row's text with its targets in «»."""
    tokens = row.columns[f"{prefix}tokens"]
    targets = row.columns.get(f"{prefix}labels", tokens) != NO_TARGET
    targets[0] = False
    cuts = np.flatnonzero(np.diff(targets)) + 1
    stretches = (tokenizer.pretrained.decode(stretch.tolist()) for stretch in np.split(tokens, cuts))
    return "".join(f"«{text}»" if number % 2 else text for number, text in enumerate(stretches))


def prepared(tokenizer: Tokenizer, train, report=lambda name, tokens: None, **settings):
    return prepare_corpus(Data(train=train, **settings), RowMaker(tokenizer), report)


def segments(split, **how):
    return [segment for sequence in split.between(0, len(split), **how) for segment in sequence.segments]


def say(role, content, **keys):
    return {"role": role, "content": content} | keys


def calling(name, arguments):
    return say("assistant", "", tool_calls=[{"type": "function", "function": {"name": name, "arguments": arguments}}])


def targets(tokenizer: Tokenizer, row) -> list[str]:
    return re.findall("«(.*?)»", marked(tokenizer, row), re.DOTALL)


def noted(row) -> list[str]:
    return sorted(f"{notice.name} {name}".strip() for notice, name in row.notes)
