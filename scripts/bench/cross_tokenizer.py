"""The fused head across tokenizers, beside its floor, the ordinary head and TRL's `ULDLoss`: forward and backward.

    python scripts/bench/cross_tokenizer.py [--device cuda] [--tokens N] [--student NAME --teacher NAME]

The vocabularies, the text and its pairs are real, and the layers random. TRL's rows need trl on the path.
Times and memory are taken as in head.py.
"""

import argparse
import functools
import importlib.metadata
import time
import types
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from head import Case, Layers, hardware, main_grad, measure, ours, table, whole_product
from torch import Tensor

from nemo_distill.data.crossing.buckets import Buckets
from nemo_distill.data.crossing.pairs import Answer, Crossing, Flag
from nemo_distill.data.crossing.vocabulary import Vocabulary
from nemo_distill.data.tokenizer import Tokenizer
from nemo_distill.hub import local_folder
from nemo_distill.losses.buckets import BucketShard
from nemo_distill.losses.cross_tokenizer import cross_tokenizer_loss
from nemo_distill.losses.products import cpu_multiplies, logits_buffer, write_logits

WIDTHS = {"cpu": (576, 960), "cuda": (2048, 4096)}


def floor(layers: Layers, chunk: int, write: Callable[..., None]) -> Callable[..., None]:
    """The four products alone, as in head.py."""
    student, weight, teacher, teacher_weight = (tensor.detach() for tensor in layers)
    own, other = (logits_buffer(student, chunk, len(one), student.dtype).zero_() for one in (weight, teacher_weight))
    hidden_grad, weight_grad = torch.zeros_like(student), torch.zeros_like(weight)

    def products(*_: Tensor) -> None:
        for hidden, theirs, out in zip(*(one.split(chunk) for one in (student, teacher, hidden_grad)), strict=True):
            write(other[: len(hidden)], theirs, teacher_weight)
            write(logits := own[: len(hidden)], hidden, weight)
            torch.mm(logits, weight, out=out)
            weight_grad.addmm_(logits.T, hidden)

    return products


def trl_cases(
    layers: Layers, tokenizers: list[Tokenizer], sides: list[Vocabulary], ids: list[list[int]]
) -> Iterator[Case]:
    """On whole logits, as `GOLDTrainer` gives them. The teacher's states are drawn for its own count of tokens."""
    try:
        from trl.experimental.gold import GOLDConfig
        from trl.experimental.gold.gold_trainer import ULDLoss
    except ImportError as error:
        print(f"TRL is not measured ({error}); install trl==1.20.0.")
        return
    device, defaults = (
        layers[0].device,
        {name: field.default for name, field in GOLDConfig.__dataclass_fields__.items()},
    )
    tokens = [torch.tensor([one], device=device) for one in ids]
    labels = [one.index_fill(1, one.new_zeros(1), -100) for one in tokens]
    ends = [torch.tensor([0, *map(len, side.spelt(one))]).cumsum(0) for side, one in zip(sides, ids, strict=True)]
    offsets = [torch.stack([one[:-1], one[1:]], 1)[None] for one in ends]

    def loss(made: Callable[..., Tensor], student: Tensor, weight: Tensor, teacher: Tensor, other: Tensor) -> Tensor:
        own, theirs = (
            states[torch.arange(len(one)) % len(states)] for states, one in zip((student, teacher), ids, strict=True)
        )
        return made((own @ weight.T)[None], (theirs @ other.T)[None], *labels, *tokens, *offsets)

    for name, is_hybrid in (("ULD", False), ("hybrid", True)):
        config = types.SimpleNamespace(**defaults | {"uld_use_hybrid_loss": is_hybrid})
        made = ULDLoss(config, *(one.pretrained for one in tokenizers), device)
        title = f"TRL {importlib.metadata.version('trl')} {name}"
        yield Case(title, functools.partial(loss, made), layers, beside="across tokenizers")


def all_cases(names: list[str], count: int, device: str, dtype: torch.dtype) -> Iterator[Case]:
    tokenizers = [Tokenizer(local_folder(f"hf://{name}", name)) for name in names]
    sides = [Vocabulary.of(one, one.size, [one.end_token], name) for one, name in zip(tokenizers, names, strict=True)]
    crossing = Crossing(sides[0], sides[1], Buckets.of(*sides), window=0)
    prose = " ".join(" ".join(topics.values()).split())
    text = b"".join(sides[0].spelt(sides[0].encode(prose[: 8 * count].encode())[: count + 1]))
    ids = [side.encode(text) for side in sides]
    own, other = ((tokens := np.array(one), tokens) for one in ids)
    flags = crossing.columns(own, other, [Answer(range(len(ids[0])), range(len(ids[1])), [text])])["pair_flags"]
    given = {"labels": own[0][1:], "previous": own[0][:-1], "paired": flags[1:] & Flag.PAIRED > 0}
    targets = {name: torch.tensor(values, device=device) for name, values in given.items()}
    buckets = BucketShard(map(torch.from_numpy, crossing.buckets.tables), len(sides[0]), device=device)
    print(f"{len(flags) - 1:,} tokens, {given['paired'].mean():.1%} paired; vocabularies of {len(sides[0]):,} and")
    print(f"{len(sides[1]):,} in {buckets.shard.real:,} buckets; hidden {WIDTHS[device]}", flush=True)

    (h, H), N = WIDTHS[device], len(flags) - 1
    shapes = ((N, h), 1), ((len(sides[0]), h), 2.5 / h**0.5), ((N, H), 1), ((len(sides[1]), H), 2.5 / H**0.5)
    a, b, c, d = (torch.randn(shape, device=device, dtype=dtype) * scale for shape, scale in shapes)
    layers = a.requires_grad_(), b.requires_grad_(), c, d

    def across(*tensors: Tensor, times: int = 1, **options: Any) -> Tensor:
        more = {name: values.repeat(times) for name, values in targets.items()}
        settings: dict[str, Any] = more | options | {"main_grad": main_grad(b.shape, b.device)}
        return cross_tokenizer_loss(tensors[0], tensors[1], tensors[2], tensors[3], buckets, **settings).total

    yield Case("floor, all tokens at once", floor(layers, N, whole_product), layers)
    yield Case("floor, with the head's products", floor(layers, min(N, 1024), write_logits), layers)
    yield Case("across tokenizers", across, layers)
    settings: dict[str, Any] = {"temperature": 2.0, "lm_weight": 1.0}
    yield Case("with lm, at temperature 2", functools.partial(across, **settings), layers, beside="across tokenizers")
    yield Case("the ordinary head", ours, layers, beside="across tokenizers")
    many = a.detach().repeat(10, 1).requires_grad_(), b, c.repeat(10, 1), d
    yield Case("ten times the tokens", functools.partial(across, times=10), many, beside="across tokenizers", once=True)
    yield from trl_cases(layers, tokenizers, sides, ids)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=WIDTHS, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tokens", type=int, help="default: 8,192 on GPU, 1,024 on CPU")
    parser.add_argument("--student", default="distilbert/distilgpt2")
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--seconds", type=float, default=120, help="time for all, though two rounds always run")
    given = parser.parse_args()
    deadline, on_gpu = time.perf_counter() + given.seconds, given.device == "cuda"
    torch.manual_seed(0)
    dtype = torch.bfloat16 if on_gpu or cpu_multiplies(torch.bfloat16) else torch.float32
    print(f"{hardware(given.device)}, torch {torch.__version__}, {dtype}")
    cases = list(
        all_cases([given.student, given.teacher], given.tokens or (8192 if on_gpu else 1024), given.device, dtype)
    )
    for number in range(1, 31):  # The first round compiles.
        for case in cases:
            if not (case.once and case.times):
                measure(case)
        if number > 1 and time.perf_counter() + sum(case.times[-1] for case in cases if not case.once) > deadline:
            break
    print(f"Best of {number} rounds.\n", *table(cases, {}), sep="\n")


if __name__ == "__main__":
    main()
