"""The loss across tokenizers as docs/cross-tokenizer.md defines it: a target at a time, in float64."""

import dataclasses
import functools
import math
import re

import torch
from transformers.models.gpt2.tokenization_gpt2 import bytes_to_unicode

_BYTES = {character: byte for byte, character in bytes_to_unicode().items()}
ENDS = {"</s>", "<|stop|>", "<|text|>"}


class Words:
    def __init__(self, tokenizer):
        self.tokenizer, self.names = tokenizer, tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
        self.special = {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
        self.bytes = [self._bytes(number, name) for number, name in enumerate(self.names)]
        self.texts = {text for number, text in enumerate(self.bytes) if number not in self.special}

    def _bytes(self, number, name):
        if number in self.special:
            return name.encode()
        if "Ġ" in self.names:
            return bytes(map(_BYTES.get, name))
        return bytes.fromhex(name[3:5]) if re.fullmatch("<0x..>", name) else name.replace("▁", " ").encode()

    def encode(self, text):
        """A byte that is part of no character is a token of its own."""
        ids = []
        for part in re.findall("[\udc80-\udcff]|[^\udc80-\udcff]+", text.decode(errors="surrogateescape")):
            if "\udc80" <= part[0] <= "\udcff":
                ids.append(self.bytes.index(part.encode(errors="surrogateescape")))
            else:
                ids += self.tokenizer(part, add_special_tokens=False, split_special_tokens=True).input_ids
        return ids

    def starts(self, ids, text):
        """Each token's first byte, counted from where the text begins."""
        whole = b"".join(self.bytes[token] for token in ids)
        return [sum(len(self.bytes[token]) for token in ids[:n]) - whole.index(text) for n in range(len(ids))]


@dataclasses.dataclass
class Side:
    """What one model reads, and where each answer lies in that."""

    ids: list
    answers: list


@dataclasses.dataclass
class Target:
    label: int
    logits: torch.Tensor
    previous: int | None = None
    teachers: torch.Tensor | None = None
    """The logits of its pair."""


class Definition:
    def __init__(self, student, teacher):
        self.student, self.teacher = Words(student), Words(teacher)
        self.common = self.student.texts & self.teacher.texts
        self.are_same = sorted(self.student.names) == sorted(self.teacher.names)
        self.keys = [[self._key(side, n) for n in range(len(side.names))] for side in (self.student, self.teacher)]
        self.buckets = list(dict.fromkeys(self.keys[0]))
        self._members = [torch.tensor([[key == one for key in keys] for one in self.buckets]) for keys in self.keys]

    def _key(self, side, number):
        if self.are_same:
            return side.names[number]
        if number in side.special:
            return "end" if side.names[number] in ENDS else "rest"
        return max((text for text in self.common if side.bytes[number].startswith(text)), key=len, default="rest")

    def pairs(self, ours, theirs, text):
        """Of one answer's tokens: for each of the student's, the place of the teacher's that it pairs with, or None."""
        theirs = list(zip(self.teacher.starts(theirs, text), (self.keys[1][token] for token in theirs), strict=True))
        wanted = zip(self.student.starts(ours, text), (self.keys[0][token] for token in ours), strict=True)
        return [theirs.index(one) if one in theirs else None for one in wanted]

    def on_policy(self, prompt, answer, teachers_prompt):
        """Both `Side`s of an answer that the student wrote, and its text."""
        has_end = self.student.names[answer[-1]] in ENDS
        text = b"".join(self.student.bytes[token] for token in answer[: len(answer) - has_end])
        read = self.teacher.encode(text) + ([self.teacher.names.index("<|stop|>")] if has_end else [])
        both = (prompt, answer), (teachers_prompt, read)
        return *(Side(first + new, [range(len(first), len(first + new))]) for first, new in both), text

    def bucket_logits(self, logits, side):
        members = self._members[side]
        return logits[: members.shape[1]].double().expand_as(members).masked_fill(~members, -math.inf).logsumexp(1)

    @functools.cache  # noqa: B019
    def _merging(self, previous):
        own = self.student.texts - self.teacher.texts
        return [key for key in self.buckets if key in self.common and self.student.bytes[previous] + key in own]

    def terms(self, target, temperature=1.0):
        """Its `logits` term, its cross-entropy and, at a pair, the KL and whether both take the same bucket."""
        ours, own = self.bucket_logits(target.logits, 0), self.keys[0][target.label]
        entropy = ours.logsumexp(0) - target.logits[target.label]
        if target.teachers is None:
            return entropy, entropy, None, None
        theirs = self.bucket_logits(target.teachers.detach(), 1)
        for key in set(() if target.previous is None else self._merging(target.previous)) - {own}:
            theirs[self.buckets.index(key)] = -math.inf
        p, log_q = (theirs / temperature).softmax(0), (ours / temperature).log_softmax(0)
        kl = temperature**2 * (p[p > 0] * (p[p > 0].log() - log_q[p > 0])).sum()
        return (
            kl + ours[self.buckets.index(own)] - target.logits[target.label],
            entropy,
            kl,
            ours.argmax() == theirs.argmax(),
        )

    def targets(self, student, teacher, ours, theirs, texts, window=None):
        """Those of a row, from two `transformers` models and their `Side`s."""
        logits, found = student(torch.tensor([ours.ids])).logits[0], []
        with torch.no_grad():
            other = teacher(torch.tensor([theirs.ids[:window]])).logits[0]
        for own, answer, text in zip(ours.answers, theirs.answers, texts, strict=True):
            pairs = self.pairs([ours.ids[n] for n in own], [theirs.ids[n] for n in answer], text)
            for place, pair in zip(own, pairs, strict=True):
                is_read = pair is not None and 0 < answer[pair] <= len(other)
                previous, teachers = ours.ids[place - 1], other[answer[pair] - 1] if is_read else None
                target = Target(ours.ids[place], logits[place - 1], previous if place > own[0] else None, teachers)
                found += [target] if place else []
        return found

    def losses(self, targets, loss):
        logits, lm, found = loss.get("logits", {}), loss.get("lm", {}), []
        for target in targets:
            term, entropy, *_ = self.terms(target, logits.get("temperature", 1.0))
            factor = lm.get("weight", 0) * (entropy.detach().neg().exp() if lm.get("dft") else 1)
            found.append(logits.get("weight", 1) * term + factor * entropy)
        return torch.stack(found)


def text_side(tokenizer, text, prompt=""):
    start = tokenizer("").input_ids
    first, second = (tokenizer(part, add_special_tokens=False).input_ids for part in (prompt, text))
    ids = [*start, *first, *second, tokenizer.eos_token_id]
    return Side(ids, [range(len(start + first), len(ids))])


def chat_side(tokenizer, messages):
    """An answer runs from the end of its prompt to its end token."""

    def ids_of(turns, **options):
        return tokenizer.apply_chat_template(turns, **options)

    ids, answers = ids_of(messages), []
    for number in (number for number, turn in enumerate(messages) if turn["role"] == "assistant"):
        start = len(ids_of(messages[:number], add_generation_prompt=True))
        start += tokenizer.convert_ids_to_tokens(ids[start]) == "▁"  # This space is the template's.
        end = next(n for n in range(start, len(ids)) if tokenizer.convert_ids_to_tokens(ids[n]) in ENDS)
        answers.append(range(start, end + 1))
    return Side(ids, answers)
