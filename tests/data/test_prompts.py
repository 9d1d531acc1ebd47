"""What a row's prompt is, and that a row with a new answer reads back as that prompt and that answer."""

import json

import pytest

from nemo_distill.data.corpus import prepare_corpus
from nemo_distill.data.forms import RowMaker
from nemo_distill.data.prompts import PromptMaker
from nemo_distill.data.questions import questions_of
from nemo_distill.data.records import named
from nemo_distill.data.rewriting import Answer, with_answer
from nemo_distill.recipe.data import Data, Source
from tests import tiny
from tests.data.samples import byte_tokenizer, jsonl, marked, read, row_of, say

Q, A, ASKED = say("user", "q"), say("assistant", "a"), "<s>user\nq</s>\n<s>assistant\n"
LATER = f"{ASKED}a</s>\n{ASKED}"
SHARED = [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]
CHATS = [
    ({"prompt": "q"}, ASKED, None),
    ({"Prompt": "q", "Completion": "a", "text": "q a", "loss_scale": 2, "unfinished": True}, ASKED, "a"),
    ({"prompt": "q", "completion": ""}, ASKED, None),
    ({"instruction": "q", "input": "", "system": "s"}, f"<s>system\ns</s>\n{ASKED}", None),
    ({"query": "q", "response": "a", "history": [["q", "a"]]}, LATER, "a"),
    ({"prompt": [Q]}, ASKED, None),
    ({"prompt": [Q], "completion": [A]}, ASKED, "a"),
    ({"prompt": "q", "chosen": "a", "rejected": "b"}, ASKED, "a"),
    ({"chosen": [Q, A], "rejected": [Q, say("assistant", "b")]}, ASKED, "a"),
    ({"messages": [Q, A, Q]}, LATER, None),
    ({"messages": json.dumps([Q, A, Q, A])}, LATER, "a"),
    ({"messages": [Q, say("assistant", "")]}, ASKED, None),
    ({"messages": [Q], "completion": "a"}, ASKED, "a"),
    ({"conversations": SHARED}, ASKED, "a"),
    ({"conversations": SHARED[:1]}, ASKED, None),
    ({"segments": [{"label": False, "text": "q"}, {"label": True, "text": "a</s>"}]}, "q", "a</s>"),
    ({"input_ids": [80, 64, 257], "labels": [-100, 64, 257], "attention_mask": [1, 1, 1]}, "q", "a"),
    ({"input_ids": [80, 80, 64], "completion_mask": [0, 0, 1]}, "qq", "a"),
    ({"input_ids": [80], "labels": [-100]}, "q", None),
]
PLAIN = [({"prompt": "q"}, "<s>q", None), ({"chosen": "q a", "rejected": "q b"}, "<s>q", " a")]


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return byte_tokenizer(tmp_path_factory.mktemp("chat"), tiny.TEMPLATE)


def asked_in(tokenizer, record, fields=None):
    [(_, reading)] = named([(1, record)], "f", fields or {})
    return PromptMaker(tokenizer, Data(train="f")).asked(reading)[0], reading


def rewritten(tokenizer, record, text, end="</s>", fields=None):
    asked, reading = asked_in(tokenizer, record, fields)
    tokens = tokenizer.pretrained(text + (end or ""), add_special_tokens=False).input_ids
    content = PromptMaker(tokenizer, Data(train="f")).as_content(asked, text)
    return with_answer(record, reading, asked, Answer(tokens, content, end))


@pytest.mark.parametrize(("record", "prompt", "reference"), CHATS + PLAIN)
def test_a_prompt_and_its_new_answer(chat, tmp_path, record, prompt, reference):
    tokenizer = byte_tokenizer(tmp_path, adds_bos=True) if (record, prompt, reference) in PLAIN else chat
    asked = asked_in(tokenizer, record)[0]
    assert (tokenizer.pretrained.decode(asked.prompt), asked.reference) == (prompt, reference)
    for end, last in (("</s>", "«new</s>»"), (None, "«new»")):
        new = rewritten(tokenizer, record, "new", end)
        start, _, rest = marked(tokenizer, row_of(tokenizer, new)).partition(last)
        assert start.replace("«", "").replace("»", "") == prompt and "«" not in rest
        assert new.keys() >= record.keys() - {"text", "unfinished", "attention_mask", "completion_mask"}


@pytest.mark.parametrize(
    "record",
    [
        *[{"text": "t"}, {"input_ids": [5, 6]}, {"input_ids": [5, 6], "labels": [5, 6]}, {"prompt": " "}],
        *[{"messages": [say("system", "s"), A]}, {"prompt": "q", "completion": "a", "label": False}],
    ],
)
def test_a_row_without_a_prompt(chat, record):
    assert asked_in(chat, record)[0] is None


def test_the_columns_stay_those_of_the_file(chat):
    record, fields = {"Question": "q", "gold": "a", "id": 3}, {"prompt": "question", "completion": "gold"}
    assert rewritten(chat, record, "new", fields=fields) == record | {"gold": "new"}
    record = {"prompt": "q", "completion": "old", "output": "gold", "length": "short", "text": "a source"}
    assert rewritten(chat, record, "new") == record | {"completion": "new"}
    assert "text" not in rewritten(chat, record | {"text": "q old"}, "new")
    assert rewritten(chat, {"conversations": SHARED[:1]}, "a") == {"conversations": SHARED}


@pytest.mark.parametrize(("before", "opening", "written"), [("", "<think>", "t</think>a"), ("Sure: ", "", "Sure: a")])
def test_what_a_template_writes_before_an_answer_stands_once(tmp_path, before, opening, written):
    template = tiny.TEMPLATE.replace(
        "{{ m.content }}", "{{ '" + before + "' if m.role == 'assistant' }}{{ m.content }}"
    )
    tokenizer = byte_tokenizer(tmp_path, template.replace("<s>assistant\n", f"<s>assistant\n{opening}"))
    row = row_of(tokenizer, rewritten(tokenizer, {"prompt": "q"}, written))
    assert tokenizer.pretrained.decode(row.columns["tokens"]) == f"{ASKED}{opening}{written}</s>\n"


def test_a_plain_pair_stays_outside_the_chat_template(chat):
    new = rewritten(chat, {"chosen": "H: q A: yes", "rejected": "H: q A: no"}, " new")
    assert marked(chat, row_of(chat, new)) == "H: q A:« new</s>»"


def test_open_reasoning_is_known_where_a_template_would_garble_it(chat, tmp_path):
    closing = "{{ '<think></think>' if m.role == 'assistant' and '</think>' not in m.content }}{{ m.content }}"
    thinking = byte_tokenizer(tmp_path, tiny.TEMPLATE.replace("{{ m.content }}", closing))
    for tokenizer, expected in ((chat, [False] * 3), (thinking, [True, False, False])):
        maker, asked = PromptMaker(tokenizer, Data(train="f")), asked_in(tokenizer, {"prompt": "q"})[0]
        assert [maker.would_garble(asked, text) for text in ("<think>so", "<think>so</think>a", "a")] == expected


def test_a_sources_context_is_that_of_the_rows_without_one(tmp_path):
    (document := tmp_path / "document.txt").write_bytes("One\r\n\r\ntwo é\r\n".encode("utf-8-sig"))
    rows = jsonl(tmp_path / "rows.jsonl", [{"prompt": "q"}, {"prompt": "q", "Context": "own"}])
    assert [row["context"] for row in read(rows, context=str(document))] == ["One\n\ntwo é", "own"]


@pytest.mark.parametrize("keeps_prompts", [False, True])
def test_questions_are_held_out_rows_with_their_own_records(chat, tmp_path, keeps_prompts):
    """All stand on one line, and some make no row."""
    records = [{"prompt": f"q{n}" * (n % 7 > 0), "completion": "a" * (n % 7), "id": n} for n in range(200)]
    (file := tmp_path / "rows.json").write_text(json.dumps(records))
    data = Data(train=[Source(path=str(file))])
    maker = PromptMaker(chat, data) if keeps_prompts else RowMaker(chat)
    corpus = prepare_corpus(data, maker, lambda *_: None)
    held = [segment.tokens.tolist() for one in corpus.validation.between(0, 99) for segment in one.segments]
    questions = questions_of(corpus, data, maker, 5, with_reference=True)
    assert len(questions) == 5 < len(held)
    for question in questions:
        assert question.text == question.record["prompt"] and question.reference == question.record["completion"]
        assert list(question.prompt) in [tokens[: len(question.prompt)] for tokens in held]


def test_the_built_in_questions_ask_what_their_document_says():
    trained, held = (
        read("builtin://ships", split=split, context="builtin://ships") for split in ("train", "validation")
    )
    assert all(row["completion"] in row["context"] for row in held) and not any("completion" in row for row in trained)
    assert not {row["prompt"] for row in trained} & {row["prompt"] for row in held}
