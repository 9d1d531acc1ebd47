"""A teacher with a tokenizer of its own: finding that, and what the two vocabularies share."""

import copy
import dataclasses
import sys
from collections.abc import Iterator

from nemo_distill.data.chat import usable_template
from nemo_distill.data.crossing.buckets import Buckets
from nemo_distill.data.crossing.pairs import Crossing
from nemo_distill.data.crossing.vocabulary import Vocabulary
from nemo_distill.data.survey import Survey
from nemo_distill.data.tokenizer import Tokenizer
from nemo_distill.errors import BadInput
from nemo_distill.hf.tokens import stop_tokens
from nemo_distill.hub import local_folder
from nemo_distill.plan.architectures import with_stretched_length
from nemo_distill.plan.specs import TeacherSpec
from nemo_distill.recipe import Recipe
from nemo_distill.specs.architecture import Architecture


@dataclasses.dataclass(frozen=True)
class OtherTokenizer:
    tokenizer: Tokenizer
    location: str
    borrows_template: bool
    """It has no chat template, and is given the run's."""
    crossing: Crossing


def _vocabulary(
    owner: str, tokenizer: Tokenizer, rows: int | None, arch: Architecture | None, ends: list[int], recipe: Recipe
) -> Vocabulary:
    """Its end tokens are those of its chat template, and those at which the model stops."""
    template = usable_template(tokenizer, recipe.data)
    found = {tokenizer.vocabulary[token] for token in (template.end_tokens if template else ())}
    found |= set(stop_tokens(arch, tokenizer.pretrained, []) if arch else ())
    found |= {number for number, token in tokenizer.pretrained.added_tokens_decoder.items() if token.special} & {*ends}
    found |= {tokenizer.pretrained.eos_token_id} - {None}
    return Vocabulary.of(tokenizer, min(tokenizer.size, rows or tokenizer.size), found, owner)


def other_tokenizer(
    recipe: Recipe, teachers: list[TeacherSpec], own: Tokenizer, student: Architecture
) -> OtherTokenizer | None:
    if not (recipe.loss.logits.cross_tokenizer and teachers):  # An export looks for no teacher.
        return None
    (teacher,) = teachers
    if not (location := teacher.section.tokenizer or (teacher.stored and teacher.stored.tokenizer)):
        raise BadInput("teacher.tokenizer: the teacher brings no Hugging Face tokenizer; give its folder or hf:// name")
    folder, template = local_folder(location, "teacher.tokenizer"), teacher.section.chat_template
    theirs = Tokenizer(folder, recipe.trust_remote_code, template)
    if borrows := not (template or theirs.has_template) and own.has_template:
        theirs.pretrained.chat_template = copy.copy(own.pretrained.chat_template)
    arch = teacher.arch if teacher.model else None
    ends = teacher.pretrained.end_tokens if teacher.pretrained else []
    ours = _vocabulary("student", own, student.vocab_size, student, [], recipe)
    other = _vocabulary("teacher", theirs, teacher.vocab_size, arch, ends, recipe)
    window = min(teacher.positions, with_stretched_length(arch).seq_length if arch else sys.maxsize)
    crossing = Crossing(ours, other, Buckets.of(ours, other), int(window), recipe.data.isolate_documents)
    return OtherTokenizer(theirs, location, borrows, crossing)


def on_policy_warnings(recipe: Recipe, other: OtherTokenizer | None, survey: Survey) -> Iterator[str]:
    """Within a bucket the data chooses, so a student that reads only its own answers has nothing to hold it there."""
    if not (other and recipe.train.on_policy) or other.crossing.buckets.are_tokens:
        return
    own_rows = survey.columns["prompt" if recipe.train.on_policy == 1 else "unanswered"]
    if own_rows and own_rows == survey.columns["tokens"]:
        yield (
            "The student writes every answer, and a teacher with another tokenizer cannot correct all of its tokens, "
            "so the student may collapse. Give rows with answers, as from `nemo-distill generate`, set "
            "train.on_policy below 1, and watch eval.score."
        )
