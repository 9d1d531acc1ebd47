"""What is asked of vLLM and of SGLang, and how their replies are read. Shapes: n targets, k entries each."""

import abc
import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from nemo_distill.data.batches import PerTarget
from nemo_distill.data.documents import Document
from nemo_distill.data.endings import up_to_end
from nemo_distill.serving.connection import Connection

_LEAST_REST = 1e-7  # A server's log-probabilities are fp32, so 1 - Σ p has no digits below this.
_ROUNDING = 0.05


class Position(NamedTuple):
    """The distribution from which a prompt's token was predicted."""

    top: list[tuple[int, float]]
    """Ids and log-probabilities, the likeliest first."""
    own: float
    """The log-probability of that token."""


class Drawing(NamedTuple):
    temperature: float
    top_p: float
    seed: int
    limit: int
    ends: list[int]
    """The usual one first."""
    encode: Callable[[str], list[int]]
    """For a server that gives text alone."""


def prompt_for(document: Document) -> list[int]:
    """A server scores the tokens that it is given, so the last target's label is one of them."""
    return [*document.tokens[: document.targets[-1] + 1].tolist(), int(document.labels[-1])]


class Protocol(abc.ABC):
    """Its methods raise `ServerError`, and threads may share it."""

    reserve: int
    """Tokens of its length that the server keeps for itself."""

    def __init__(self, connection: Connection) -> None:
        self.connection, self.model = connection, connection.section.model

    @abc.abstractmethod
    def _positions(self, prompt: list[int], first: int, k: int) -> list[Position]:
        """Those that predict `prompt[first + 1 :]`."""

    @abc.abstractmethod
    def _answer(self, prompt: list[int], drawing: Drawing) -> list[int]: ...

    @abc.abstractmethod
    def spelling(self, prompt: list[int]) -> list[str | None]:
        """The text that the server has for each id but the first, where it tells."""

    @contextlib.contextmanager
    def _reading(self, wanted: str) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError):
            key, api = self.connection.key, self.connection.section.api or "vllm"
            raise self.connection.refusal(f"does not give {wanted} as {api} does; check {key}.api") from None

    def answer(self, prompt: list[int], drawing: Drawing) -> list[int]:
        """The new tokens, with the end token if it came to one."""
        with self._reading("an answer"):
            tokens = [int(token) for token in self._answer(prompt, drawing)[: drawing.limit]]
        return up_to_end(tokens, drawing.ends)

    def targets(self, document: Document, k: int, vocab_size: int) -> PerTarget:
        """`indices` and `logprobs` [n, k], and `rest` and `teacher_ce` [n].

        A server's softmax also spans the padding rows beyond `vocab_size`. Those among the k are taken out of it.
        """
        prompt, first, k = prompt_for(document), int(document.targets[0]), min(k, vocab_size)
        with self._reading(f"{k} log-probabilities for each token of a prompt"):
            if len(positions := self._positions(prompt, first, k)) != len(prompt) - 1 - first:
                raise ValueError
            chosen = [positions[target - first] for target in document.targets.tolist()]
            table = np.array([position.top[:k] for position in chosen], np.float64).reshape(len(chosen), k, 2)
            own = np.array([position.own for position in chosen], np.float64)
        indices, logprobs = table[..., 0].astype(np.int64), table[..., 1]
        if not np.isfinite(logprobs[:, 0]).all():
            raise self.connection.refusal("gives NaN or infinity; check its weights")
        logprobs = np.where(np.isnan(logprobs), -np.inf, logprobs)  # SGLang writes null for a probability of 0.
        if (logprobs > _ROUNDING).any() or (np.exp(logprobs).sum(1) > 1 + _ROUNDING).any():
            raise self.connection.refusal(
                "gives logits in the place of log-probabilities; start vLLM without --logprobs-mode"
            )
        rest = np.log(np.maximum(1 - np.exp(logprobs).sum(1), _LEAST_REST))
        # A label that is not the next token is known only if it is among the k. Else its probability has this bound.
        listed = np.where(indices == document.labels[:, None], logprobs, np.minimum(rest, logprobs[:, -1])[:, None])
        is_next = (np.array(prompt)[document.targets + 1] == document.labels) & ~np.isnan(own)
        label = np.where(is_next, own, listed.max(1))
        is_padding = indices >= vocab_size
        logprobs[is_padding], indices[is_padding] = -np.inf, -1
        rest[(~is_padding).sum(1) == vocab_size] = -np.inf
        total = np.log(np.exp(logprobs).sum(1) + np.exp(rest))
        found = {"logprobs": logprobs - total[:, None], "rest": rest - total, "teacher_ce": total - label}
        return {"indices": indices} | {name: values.astype(np.float32) for name, values in found.items()}


class Vllm(Protocol):
    """OpenAI's `/v1/completions`, with vLLM's additions. Other servers of that API, such as llama.cpp's, can answer."""

    reserve = 1

    def _choice(self, prompt: list[int], **settings: Any) -> Any:
        return self.connection.ask("/v1/completions", {"model": self.model, "prompt": prompt} | settings)["choices"][0]

    def _scored(self, prompt: list[int], k: int) -> Any:
        return self._choice(prompt, max_tokens=1, temperature=1.0, prompt_logprobs=k)["prompt_logprobs"]

    def _positions(self, prompt: list[int], first: int, k: int) -> list[Position]:
        # The list's first item is null. Each other has the k likeliest tokens, and the prompt's own if it is not one.
        return [
            Position(
                sorted(((int(number), one["logprob"]) for number, one in entries.items()), key=lambda pair: -pair[1]),
                entries[str(token)]["logprob"],
            )
            for token, entries in zip(prompt[first + 1 :], self._scored(prompt, k)[first + 1 :], strict=True)
        ]

    def spelling(self, prompt: list[int]) -> list[str | None]:
        with self._reading("the log-probabilities of a prompt"):
            scored = list(zip(prompt, self._scored(prompt, 1), strict=True))[1:]
            return [entries[str(token)].get("decoded_token") for token, entries in scored]

    def _answer(self, prompt: list[int], drawing: Drawing) -> list[int]:
        settings: dict[str, Any] = {"temperature": drawing.temperature, "top_p": drawing.top_p, "seed": drawing.seed}
        # A server would fill these from the model's generation config, or with defaults of its own.
        settings |= {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0, "stop_token_ids": drawing.ends}
        choice = self._choice(prompt, max_tokens=drawing.limit, return_token_ids=True, **settings)
        if ids := choice.get("token_ids"):
            return list(ids)
        # llama.cpp's `logprobs` have ids too, but leave out each token that ends within a character.
        return drawing.encode(choice["text"]) + (drawing.ends[:1] if choice["finish_reason"] == "stop" else [])


class Sglang(Protocol):
    """Its native `/generate`."""

    reserve = 7

    def _scored(self, prompt: list[int], first: int, k: int, **settings: Any) -> Any:
        body: dict[str, Any] = {"input_ids": prompt, "sampling_params": {"max_new_tokens": 0, "temperature": 1.0}}
        body |= {"return_logprob": True, "logprob_start_len": first, "top_logprobs_num": k}
        return self.connection.ask("/generate", body | settings)["meta_info"]

    def _positions(self, prompt: list[int], first: int, k: int) -> list[Position]:
        # Both lists start at the token `first`, with null. An entry is a log-probability, an id and a text.
        found = self._scored(prompt, first, k)
        both = zip(found["input_top_logprobs"][1:], found["input_token_logprobs"][1:], strict=True)
        return [Position([(entry[1], entry[0]) for entry in top], own[0]) for top, own in both]

    def spelling(self, prompt: list[int]) -> list[str | None]:
        with self._reading("the log-probabilities of a prompt"):
            return [
                entry[2]
                for entry in self._scored(prompt, 0, 1, return_text_in_logprobs=True)["input_token_logprobs"][1:]
            ]

    def _answer(self, prompt: list[int], drawing: Drawing) -> list[int]:
        settings: dict[str, Any] = {
            "temperature": drawing.temperature,
            "top_p": drawing.top_p,
            "sampling_seed": drawing.seed,
        }
        settings |= {"max_new_tokens": drawing.limit, "top_k": -1, "stop_token_ids": drawing.ends, "no_stop_trim": True}
        return list(self.connection.ask("/generate", {"input_ids": prompt, "sampling_params": settings})["output_ids"])


def protocol_for(connection: Connection) -> Protocol:
    return (Sglang if connection.section.api == "sglang" else Vllm)(connection)
