"""Greedy answers to validation prompts: their scores, the share that stop, and samples to read."""

import functools
from typing import Any

import torch

from nemo_distill.data.questions import Question, spread
from nemo_distill.data.scores import Scorer
from nemo_distill.data.tokenizer import load_pretrained
from nemo_distill.generation.batch import Request
from nemo_distill.generation.sampler import Sampler
from nemo_distill.launch import rank_io
from nemo_distill.launch.messages import Progress
from nemo_distill.models.distiller import STUDENT, TEACHER
from nemo_distill.plan.job import Job
from nemo_distill.training.runner import ModelRunner


class GreedyAnswers:
    """Each is written once: the teacher's for good, and the student's until `forget_students`.

    The methods are collective. Text and scores are made on the first rank alone, and are empty on the others.
    """

    def __init__(self, runner: ModelRunner) -> None:
        self._runner, self._job = runner, runner.job
        owners = (STUDENT, TEACHER) if self._job.teacher.can_answer else (STUDENT,)
        self._known: dict[str, dict[Request, list[int]]] = {owner: {} for owner in owners}

    @property
    def owners(self) -> list[str]:
        return list(self._known)

    @functools.cached_property
    def _tokenizer(self) -> Any:
        return load_pretrained(self._job.asking.tokenizer, self._job.recipe.trust_remote_code)

    def _job_of(self, owner: str) -> Job:
        return self._job.for_teacher if owner == TEACHER else self._job

    def _text(self, tokens: list[int], owner: str) -> str:
        if owner == TEACHER and (crossing := self._job.corpus.crossing):
            return crossing.teacher.decode(tokens)
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def forget_students(self) -> None:
        self._known[STUDENT] = {}

    def to(self, requests: list[Request], by: str = STUDENT) -> list[list[int]]:
        known = self._known[by]
        new = [request for request in dict.fromkeys(requests) if request not in known]

        def progress(done: int) -> None:
            rank_io.report(Progress(f"The {by} answers", done, len(new)))

        if new:
            known.update(zip(new, self._runner.answers(new, Sampler(), by, progress), strict=True))
        return [known[request] for request in requests]

    def to_questions(self, questions: list[Question], by: str, length: int | None = None) -> list[list[int]]:
        """A `length` takes the place of the recipe's limits."""
        requests, job = [], self._job_of(by)
        for question in questions:
            prompt, own = question.teacher_prompt if by == TEACHER else question.prompt, len(question.prompt)
            limit = job.answer_limit(own, len(prompt) - own)
            if length is not None:
                limit = int(max(min(length, job.most_positions + 1 - len(prompt)), 0))
            requests.append(Request(prompt, limit, teacher=question.teacher if by == TEACHER else ""))
        return self.to(requests, by)

    def judged(self, questions: list[Question], scores: bool) -> list[dict[str, Any]]:
        """A row for each question, with each model's answer, whether that stopped, and if asked its score."""
        written = {owner: self.to_questions(questions, owner) for owner in self.owners}
        if torch.distributed.get_rank():
            return []
        scorer = Scorer(self._job.recipe.eval.score or "") if scores else None
        rows = []
        for number, question in enumerate(questions):
            row: dict[str, Any] = {"origin": question.origin, "prompt": question.text}
            row |= {} if question.reference is None else {"reference": question.reference}
            for owner, answers in written.items():
                stopped = any(token in self._job_of(owner).asking.ends for token in answers[number][-1:])
                text = self._text(answers[number][: -1 if stopped else None], owner)
                row |= {owner: text, f"{owner}_stopped": stopped}
                if scorer:
                    row[f"{owner}_score"] = scorer(text, question.reference, question.record, question.origin)
            rows.append(row)
        return rows

    def report(self, scores: bool) -> tuple[dict[str, float], list[dict[str, Any]]]:
        """The means over the job's questions if `eval.score` is set and `scores` are due, and the samples."""
        recipe, questions = self._job.recipe, self._job.asking.questions
        if not (scores and recipe.eval.score):
            return {}, self.judged(spread(questions, recipe.shown_samples), scores=False)
        rows = self.judged(questions, scores=True)
        names = [f"{owner}_{measure}" for measure in ("score", "stopped") for owner in self.owners if rows]
        means = {name: sum(row[name] for row in rows) / len(rows) for name in names}
        return means | {"scored_rows": len(rows)}, spread(rows, recipe.shown_samples)
