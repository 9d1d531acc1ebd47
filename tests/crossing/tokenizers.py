"""Small tokenizers of each kind, trained here on a few lines, so that they split the same text differently."""

import functools
import json
import tempfile
from pathlib import Path

import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from nemo_distill.data.crossing.vocabulary import Vocabulary
from nemo_distill.data.tokenizer import Tokenizer as Loaded
from tests import tiny
from tests.crossing.definition import ENDS

_LINES = [
    "The wren sings in the hedge, and the rook answers from the tower.",
    "Name a bird that sings at night. The answer is the nightingale.",
    "Où est le café? Il est près de la forêt, à côté du château.",
    "12 and 50 make 62; 150 less 25 is 125, and 500 is ten times 50.",
    '東京は日本の首都です。 {"name": "weather", "arguments": {"city": "Oslo"}}',
]
_CALLS = "{% for c in m.tool_calls or [] %}OPEN{{ c.function | tojson }}CLOSE{% endfor %}"
CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
    + _CALLS.replace("OPEN", "<call>\n").replace("CLOSE", "\n</call>")
    + "<|stop|>\n{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
INSTRUCT = (
    "<s>{% for m in messages %}{% if m.role == 'assistant' %} {{ m.content }}"
    + _CALLS.replace("OPEN", "[").replace("CLOSE", "]")
    + "</s>{% else %}[{{ m.role }}] {{ m.content }}[/]{% endif %}{% endfor %}"
)


def _byte_level(lines, size):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    settings = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet(), "show_progress": False}
    specials = ["<|text|>", "<|start|>", "<|stop|>"]
    backend.train_from_iterator(lines, trainers.BpeTrainer(vocab_size=size, special_tokens=specials, **settings))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|text|>", chat_template=CHATML)


def _sentence_piece(lines, size, is_legacy):
    """With a token for each byte, a BOS and a dummy prefix. The legacy form has that after each special token too."""
    trained, specials = Tokenizer(models.BPE()), ["<unk>", "<s>", "</s>"]
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator(lines, trainers.BpeTrainer(vocab_size=size, show_progress=False))
    found = json.loads(trained.to_str())["model"]
    names = [*specials, *(f"<0x{byte:02X}>" for byte in range(256)), *found["vocab"]]
    numbered, merges = {name: number for number, name in enumerate(names)}, list(map(tuple, found["merges"]))
    backend = Tokenizer(models.BPE(numbered, merges, unk_token="<unk>", byte_fallback=True))
    if is_legacy:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)
    backend.decoder = decoders.Sequence(list(steps))
    return transformers.LlamaTokenizerFast(tokenizer_object=backend, chat_template=INSTRUCT, legacy=is_legacy)


@functools.cache
def tokenizer(kind):
    makers = {
        "bytes": lambda: _byte_level(_LINES, 371),
        "other_bytes": lambda: _byte_level([_LINES[0], _LINES[2], "5 0 sings bird is an"], 330),
        "pieces": lambda: _sentence_piece(_LINES[:4], 120, is_legacy=True),
        "other_pieces": lambda: _sentence_piece([_LINES[1], _LINES[4]], 90, is_legacy=False),
        "letters": tiny.tokenizer,
        "reversed_letters": lambda: tiny.tokenizer(reverse=True),
    }
    return makers[kind]()


def save_model(folder, kind, family="llama", **settings):
    """With three rows of padding."""
    words = tokenizer(kind)
    ids = {"bos_token_id": words.bos_token_id, "eos_token_id": words.eos_token_id}
    tiny.save_model(folder, family, **{"vocab_size": len(words) + 3} | ids | settings)
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        (folder / name).unlink()
    words.save_pretrained(folder)
    return folder


def loaded(kind):
    """As the package has a tokenizer."""
    with tempfile.TemporaryDirectory() as folder:
        tokenizer(kind).save_pretrained(folder)
        return Loaded(Path(folder))


@functools.cache
def vocabulary(kind):
    ends = [number for name, number in tokenizer(kind).get_vocab().items() if name in ENDS]
    return Vocabulary.of(loaded(kind), len(tokenizer(kind)), ends, kind)
