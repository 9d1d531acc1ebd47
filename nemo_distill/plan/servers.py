"""Whether a served teacher suits a recipe's tokenizer, settings and rows. It is asked before any rank starts."""

import dataclasses
from collections.abc import Callable, Iterator

from nemo_distill.data.corpus import Corpus
from nemo_distill.data.documents import Document, documents_of
from nemo_distill.data.sequences import TaughtBy
from nemo_distill.errors import BadInput
from nemo_distill.plan.models import ResolvedModels
from nemo_distill.plan.specs import TeacherSpec
from nemo_distill.recipe import Recipe
from nemo_distill.serving import preflight
from nemo_distill.serving.connection import Connection, Refused
from nemo_distill.serving.protocols import Protocol, prompt_for, protocol_for

_LOOKED_AT = 2048  # of a source's longest sequences that the teacher has a row in


@dataclasses.dataclass(frozen=True)
class ServerUse:
    """What a command will ask of its servers."""

    recipe: Recipe
    models: ResolvedModels
    corpus: Corpus | None
    """None while the data is not prepared."""
    command: str

    def _long_documents(self, name: str, corpus: Corpus, above: int) -> Iterator[Document]:
        isolate, with_context = self.recipe.data.isolate_documents, self.command == "cache"
        for split in (corpus.validation,) if self.command == "eval" else (corpus.train, corpus.validation):
            for number, source in enumerate(split.sources):
                left = _LOOKED_AT * ((source.teacher or "") == name or bool(source.rows.counts["teacher"]))
                for tokens, index in source.longest_first(isolate, with_context):
                    if tokens < above or not left:
                        break
                    sequence = TaughtBy(split.sequence_of(number, index, with_context), name)
                    left -= bool(documents := documents_of([sequence], isolate))
                    above = max([above, *(len(prompt_for(document)) for document in documents)])
                    yield from documents

    def _require_prompts_fit(self, teacher: TeacherSpec, corpus: Corpus, room: int) -> None:
        if corpus.longest_prompt <= room:
            return
        for source in corpus.train.sources:
            for row in range(len(source.rows)):
                own, seen = (len(source.rows.column(name, row)) for name in ("prompt", "teacher_prompt"))
                if (
                    own < self.recipe.data.seq_length
                    and max(own, seen) > room
                    and source.teacher_of(row) == teacher.name
                ):
                    raise BadInput(
                        f"{source.rows.origin(row)}: the prompt has {max(own, seen):,} tokens, and the server of "
                        f"{teacher.key}.url takes {room:,}; shorten it, or serve a longer context"
                    )

    def _require_room(self, teacher: TeacherSpec, protocol: Protocol, length: int | None) -> None:
        recipe, corpus, room = self.recipe, self.corpus, length - protocol.reserve if length else 0
        if corpus and length and self.command == "generate":
            self._require_prompts_fit(teacher, corpus, room)
        if not corpus or self.command == "generate":
            return
        answered = min(recipe.data.seq_length, corpus.longest_prompt + recipe.sampling.max_new_tokens)
        if recipe.train.on_policy and length and answered > room:
            raise BadInput(
                f"a prompt and the student's answer may have {answered:,} tokens, and the server of {teacher.key}.url "
                f"takes {room:,}; lower data.seq_length or sampling.max_new_tokens, or serve a longer context"
            )
        documents = self._long_documents(teacher.name, corpus, room)
        if longest := max(documents, key=lambda document: len(prompt_for(document)), default=None):
            preflight.require_length(protocol, longest, length, self.models.vocab_size)

    def checked(self, teacher: TeacherSpec, on_retry: Callable[[str], None] = lambda problem: None) -> TeacherSpec:
        """With its model's name and its length. Raises `BadInput`, or `Away` once the teacher's timeout has passed."""
        protocol, size = protocol_for(connection := Connection(teacher.section, teacher.key)), self.models.vocab_size
        connection.on_retry = on_retry
        try:
            protocol.model, length = preflight.served_model(protocol)
            preflight.require_tokenizer(protocol, self.models.tokenizer, length)
            if self.command != "generate":
                preflight.require_scores(protocol, teacher.section.server_entries, size)
            self._require_room(teacher, protocol, length)
        except Refused as error:
            raise BadInput(str(error)) from None
        section = teacher.section.model_copy(update={"model": protocol.model})
        return dataclasses.replace(teacher, section=section, server_length=length)
