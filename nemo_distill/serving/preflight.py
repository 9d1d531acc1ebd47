"""What is asked of a server before any work rests on it. Each fault is a `BadInput` that names the key to change."""

import re
from collections.abc import Iterator

import numpy as np

from nemo_distill.data.documents import Document
from nemo_distill.data.tokenizer import Tokenizer
from nemo_distill.errors import BadInput, listing
from nemo_distill.serving.connection import Refused
from nemo_distill.serving.protocols import Protocol, prompt_for

_WORDS = 12
_ABSENT = (404, 405, 501)


def served_model(protocol: Protocol) -> tuple[str, int | None]:
    """The model's name, and its longest prompt and answer if the server tells."""
    connection, wanted = protocol.connection, protocol.model
    try:
        cards = {str(card["id"]): card for card in connection.ask("/v1/models")["data"]}
    except (LookupError, TypeError):
        raise connection.refusal("gives no list of models at /v1/models; check the address") from None
    if wanted not in cards and (wanted or len(cards) != 1):
        names = connection.quoted(listing(map(repr, cards), most=12)) or "nothing"
        problem = f"does not serve {wanted!r}, but {names}" if wanted else f"serves {names}"
        raise BadInput(f"{connection.key}.model: {connection.root} {problem}; name one of those")
    card = cards[name := wanted or next(iter(cards))]
    if connection.section.api == "sglang" and card.get("parent"):
        raise BadInput(
            f"{connection.key}.model: SGLang's /generate would leave the adapter {name!r} out; serve it merged"
        )
    return name, card.get("max_model_len") or cards.get(card.get("parent"), {}).get("max_model_len")


def _words(tokenizer: Tokenizer) -> Iterator[int]:
    """Ids from all over the vocabulary whose text is plain, and so is the same to every library."""
    special = tokenizer.pretrained.added_tokens_decoder
    for part in np.array_split(np.arange(tokenizer.size), _WORDS):
        plain = (n for n in part.tolist() if re.fullmatch(" ?[A-Za-z0-9]+", tokenizer.pretrained.decode([n])))
        if (number := next((n for n in plain if n not in special), None)) is not None:
            yield number


def require_tokenizer(protocol: Protocol, tokenizer: Tokenizer, length: int | None) -> None:
    """By `/tokenize`, or behind a gateway that lacks it, by the texts that come with log-probabilities."""
    connection, ids = protocol.connection, list(_words(tokenizer)) or [0, 1]
    words = [tokenizer.pretrained.decode([number]).strip() for number in ids]
    text = " ".join(["a", *words])
    try:
        # vLLM and SGLang read `prompt`, and llama.cpp `content`.
        body = {"model": protocol.model, "prompt": text, "content": text, "add_special_tokens": False}
        theirs = list(connection.ask("/tokenize", body)["tokens"])
        ours = tokenizer.pretrained(text, add_special_tokens=False).input_ids[1:]  # Some put a space before the first.
        difference = theirs[-len(ours) :] != ours and f"{text!r} ends in the ids {theirs[-8:]}, and not {ours[-8:]}"
    except (Refused, LookupError, TypeError) as error:
        if isinstance(error, Refused) and error.status not in _ABSENT:
            raise
        spelt = zip(ids, words, protocol.spelling([ids[0], *ids][: (length or 99) - protocol.reserve]), strict=False)
        wrong = ((n, ours, its) for n, ours, its in spelt if its is not None and its.strip(" Ġ▁") != ours)
        difference = next((f"id {n} is {its!r}, and not {ours!r}" for n, ours, its in wrong), False)
    if difference:
        raise BadInput(
            f"{connection.key}.url: {protocol.model} has another tokenizer than the run's ({tokenizer.folder}): there "
            f"{connection.quoted(difference)}; teacher and student must number tokens alike, so take a student of the "
            "teacher's family"
        )


def require_scores(protocol: Protocol, k: int, vocab_size: int) -> None:
    ids, key = np.array([vocab_size // 2, vocab_size // 3]), protocol.connection.key
    try:
        protocol.targets(Document(ids, np.arange(2), ids[::-1], np.arange(2), "a trial prompt"), k, vocab_size)
    except Refused as error:
        if error.status in (400, 422) and re.search("logprobs", str(error)):
            remedy = f"lower it, or start vLLM with --max-logprobs {k}"
            raise BadInput(f"{key}.top_k={k} is more than the server gives; {remedy}\n  {error}") from None
        advice = (
            ""
            if error.status or "does not give" not in str(error)
            else ". A server without them, such as llama.cpp's, can only `generate`"
        )
        raise BadInput(f"{error}{advice}" + (f"; check {key}.api" if error.status in _ABSENT else "")) from None


def require_length(protocol: Protocol, longest: Document, length: int | None, vocab_size: int) -> None:
    """Near the limit that the server tells, or if it tells none, the document is tried."""
    tokens, said = len(prompt_for(longest)), ""
    if length and tokens <= length - protocol.reserve:
        return
    if not length or tokens < length:
        try:
            protocol.targets(longest, 1, vocab_size)
            return
        except Refused as error:
            said = f"\n  {error}"
    raise BadInput(
        f"{longest.origin}: its {tokens:,} tokens are too many for the server of {protocol.connection.key}.url"
        + (f", whose length of {length:,} must also hold a reply" if length else "")
        + f"; lower data.seq_length, or raise vLLM's --max-model-len or SGLang's --context-length{said}"
    )
