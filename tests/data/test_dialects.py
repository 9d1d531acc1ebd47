"""Rows as other trainers and APIs write them: what they mean, and which of their parts are counted as unused."""

import json

import numpy as np
import pytest

from nemo_distill.data.forms import RowMaker
from nemo_distill.data.records import named
from nemo_distill.data.tokenizer import Tokenizer
from nemo_distill.errors import BadInput
from nemo_distill.recipe.data import Data
from tests.data.samples import EOS, byte_tokenizer, calling, marked, noted, row_of, say, targets

Q, A, BAD = say("user", "q"), say("assistant", "a"), say("assistant", "bad")
CALL = {"name": "sow", "arguments": {"seed": "rye"}}
CALLED = 'sow{"seed": "rye"}'
REJECTED = ["COLUMNS `rejected`"]


@pytest.mark.parametrize(
    ("record", "learnt", "notes"),
    [
        ({"query": "q", "response": "a", "history": [["p", "h"]]}, "h|a", []),
        ({"instruction": "q", "output": "a", "history": '[["p", "h"]]', "id": None, "tags": []}, "h|a", []),
        ({"instruction": "q", "output": "a", "history": "of art"}, "a", ["COLUMNS `history`"]),
        ({"conversation": [{"human": "q", "assistant": "a"}]}, "a", []),
        ({"messages": [Q, A], "prompt": "q", "chosen": [Q, A]}, "a", []),
        ({"messages": [Q, A], "images": ["cat.png"], "ID": 0}, "a", ["COLUMNS `id`", "COLUMNS `images`"]),
        ({"messages": [Q, A], "rejected_response": "bad"}, "a", ["COLUMNS `rejected_response`"]),
        ({"messages": [say("system", "s"), Q, A], "system": "another"}, "a", ["COLUMNS `system`"]),
        ({"prompt": "q", "input": "left out", "completion": "a"}, "a", ["COLUMNS `input`"]),
        ({"prompt": "q", "chosen": "a", "rejected": "bad"}, "a", REJECTED),
        ({"prompt": [Q], "chosen": [A], "rejected": [BAD]}, "a", REJECTED),
        ({"prompt": "q", "chosen": [Q, A], "rejected": [Q, BAD]}, "a", REJECTED),
        ({"chosen": [Q, BAD, Q, A], "rejected": [Q, BAD, Q, BAD]}, "a", REJECTED),
        ({"messages": [Q, BAD, Q], "chosen": A, "rejected": BAD}, "a", REJECTED),
        ({"chosen_messages": [Q, A], "rejected_messages": [Q, BAD]}, "a", ["COLUMNS `rejected_messages`"]),
        ({"prompt": "q", "completion": "a", "label": True}, "a", []),
        ({"prompt": "q", "completion": "a", "label": 3}, "a", ["COLUMNS `label`"]),
        ({"conversations": [Q, A], "mask": "User"}, "a", []),
        ({"conversations": [Q, A], "mask": "Assistant"}, "a", ["COLUMNS `mask`"]),
        ({"messages": [Q, {"role": "assistant", "text": "a"}]}, "a", []),
        ({"messages": [{"role": "user", "body": "q"}, A]}, "a", ["KEYS `body`", "NO_CONTENT"]),
        ({"messages": [Q | {"train": True}, A]}, "a", ["KEYS `train` of user turns"]),
        ({"messages": [Q | {"loss_weight": 0.0}, A | {"weight": "high"}]}, "a", ["KEYS `weight`"]),
        *[
            ({"messages": [Q, BAD | mark, Q, A]}, "a", [])
            for mark in ({"loss": False}, {"loss_scale": 0}, {"train": "False"}, {"training": 0}, {"loss_weight": 0.0})
        ],
    ],
)
def test_forms_of_other_trainers(under, record, learnt, notes):
    row = row_of(tokenizer := under("bare"), record)
    assert (targets(tokenizer, row), noted(row)) == ([f"{text}<end>" for text in learnt.split("|")], notes)


@pytest.mark.parametrize("tag", [{"label": False}, {"label": "FALSE"}, {"kto_tag": False}])
def test_an_answer_to_avoid_is_skipped(under, tag):
    row = row_of(under("bare"), {"messages": [Q, BAD]} | tag)
    assert (row.target_count, noted(row)) == (0, [f"UNWANTED `{next(iter(tag))}`"])


@pytest.mark.parametrize(
    ("record", "expected", "notes"),
    [
        ({"segments": [{"label": False, "text": "<s>q"}, {"label": True, "text": "a</s>"}]}, "<s>q«a</s>»", []),
        ({"chosen": "Q: x\nA: yes", "rejected": "Q: x\nA: yuck"}, "Q: x\nA:« yes</s>»", REJECTED),
        ({"text": "ab", "system": "s", "labels": [1]}, "a«b</s>»", ["COLUMNS `labels`", "COLUMNS `system`"]),
        ({"prompt": "q", "completion": "a", "tools": [CALL]}, "q«a</s>»", ["COLUMNS `tools`"]),
    ],
)
def test_forms_without_a_template(plain, record, expected, notes):
    row = row_of(plain, record)
    assert (marked(plain, row), noted(row)) == (expected, notes)


@pytest.mark.parametrize(
    "turns",
    [
        [
            say("assistant", "So:"),
            say("tool_call", json.dumps(CALL)),
            say("tool_call", CALL),
            say("tool_response", "4"),
        ],
        [
            say(
                "assistant",
                [
                    {"type": "text", "text": "So:"},
                    *[{"type": "tool_use", "id": "1", "name": "sow", "input": {"seed": "rye"}}] * 2,
                ],
            ),
            say("user", [{"type": "tool_result", "tool_use_id": "1", "is_error": False, "content": [{"text": "4"}]}]),
        ],
        [say("assistant", ["So:", *[{"type": "tool_call", "value": json.dumps(CALL)}] * 2]), say("tool", 4)],
        [say("assistant", "So:", tool_calls=[{"name": "sow", "parameters": {"seed": "rye"}}] * 2), say("tool", "4")],
    ],
)
def test_ways_to_write_calls_and_results(under, turns):
    row = row_of(tokenizer := under("faithful"), {"messages": [Q, *turns, A]})
    assert marked(tokenizer, row) == (
        f"<turn>user:q<end><turn>assistant:«So:{CALLED * 2}<end>»<turn>tool:4<end><turn>assistant:«a<end>»"
    )
    assert not noted(row)


def test_openais_functions_are_tools_and_a_result_may_be_a_mapping(under):
    record = {"messages": [Q, calling("sow", {}), say("tool", {"ok": 1}), A], "functions": [{"name": "sow"}]}
    text = marked(tokenizer := under("faithful"), row_of(tokenizer, record))
    assert text.startswith('[{"type": "function", "function": {"name": "sow"}}]') and 'tool:{"ok": 1}<end>' in text


@pytest.mark.parametrize(
    "turn",
    [
        say("assistant", " no yes", train_detail=[{"begin_offset": 4, "end_offset": 6, "train": True}]),
        say("assistant", [{"type": "text", "text": " no ", "train": False}, {"type": "text", "text": "yes"}]),
    ],
)
def test_parts_of_an_answer_may_be_no_targets(under, turn):
    row = row_of(tokenizer := under("faithful"), {"messages": [Q, turn]})
    assert (marked(tokenizer, row), noted(row)) == ("<turn>user:q<end><turn>assistant:no «yes<end>»", [])


def test_a_turns_weight_scales_its_loss(under):
    row = row_of(under("bare"), {"messages": [Q, A | {"weight": 0.25}, Q, A], "loss_scale": 2})
    assert row.columns["loss_scale"][row.columns["labels"] != -100].tolist() == [0.5, 0.5, 2, 2]
    assert "loss_scale" not in row_of(under("bare"), {"messages": [Q, A | {"weight": 1}]}).columns


def rows_of(tokenizer, record, **fields):
    made = [row for _, row in RowMaker(tokenizer).rows(named([(1, record)], "f", fields), "f")]
    return [marked(tokenizer, row) for row in made], noted(made[0])


IDS = [64, 65, 66, 67, 68, 69]  # abcdef


@pytest.mark.parametrize(
    ("columns", "expected", "notes"),
    [
        *[({name: [0, 0, 0, 1, 1, 0]}, ["abc«de»f"], []) for name in ("completion_mask", "Assistant masks", "mask")],
        ({"loss_mask": [False, True] * 3, "labels": [-100] * 3 + IDS[3:]}, ["abc«d»e«f»"], []),
        ({"answer_start_idx": 4, "length": 6, "token_type_ids": [0] * 6}, ["abcd«ef»"], []),
        ({"special_tokens_mask": [1, 0, 0, 0, 0, 1]}, ["a«bcdef»"], ["COLUMNS `special_tokens_mask`"]),
        ({"attention_mask": [0, 1, 1, 1, 0, 0], "position_ids": [0, 0, 1, 2, 0, 0]}, ["b«cd»"], []),
        ({"attention_mask": [1, 1, 1, 0, 0, 0], "labels": IDS[:3] + [-100] * 3}, ["a«bc»def"], []),
        ({"position_ids": [0, 1, 0, 1, 2, 3]}, ["a«b»", "c«def»"], []),
        ({"position_ids": [0, 1, 7, 8, 9, 10]}, ["a«bcdef»"], ["COLUMNS `position_ids`"]),
        ({"seq_lengths": [2, 4], "completion_mask": [0, 1, 0, 0, 1, 1]}, ["a«b»", "cd«ef»"], []),
        ({"attention_mask": [1, 1, 2, 2, 2, 0]}, ["a«b»", "c«de»"], []),
        ({"seq_start_id": [0, 3], "loss_mask": [0, 1, 0, 1, 1, 0]}, ["ab«c»", "d«ef»"], []),
        ({"labels": [*IDS[1:], -100]}, ["a«bcde»f"], ["SHIFTED"]),
    ],
)
def test_columns_beside_input_ids(plain, columns, expected, notes):
    assert rows_of(plain, {"input_ids": IDS} | columns) == (expected, notes)


def test_a_mask_may_have_any_name_and_weights_but_must_line_up(plain):
    assert rows_of(plain, {"input_ids": IDS, "keep": [0, 0, 0, 0, 1, 1]}, loss_mask="keep") == (["abcd«ef»"], [])
    row = row_of(plain, {"input_ids": IDS[:3], "loss_mask": [0, 0.5, 1], "loss_scale": [1, 2, 3]})
    assert row.columns["loss_scale"].tolist() == [0, 1, 3]
    with pytest.raises(BadInput, match="`response_mask` must be a 0 or 1 for each of the 6"):
        row_of(plain, {"input_ids": IDS, "response_mask": [1, 1]})


@pytest.mark.parametrize(("ids", "value"), [([0, 0], -np.inf), ([-1, -100], -1e9), ([7, None], None)])
def test_log_probabilities_may_be_padded(plain, ids, value):
    record = {"logprobs_indices": [[6, 5, 4], [7, *ids]], "logprobs_vals": [[-1, -2, -3], [-0.5, value, value]]}
    columns = row_of(plain, {"input_ids": [5, 6, 7]} | record).columns
    assert columns["logprobs_indices"].tolist() == [6, 5, 4, 7, -1, -1]
    assert columns["logprobs_vals"].tolist() == [-1, -2, -3, -0.5, -np.inf, -np.inf]


@pytest.mark.parametrize("template", ["bare", None])
def test_text_that_spells_special_tokens(under, template):
    tokenizer, record = under(template), {"prompt": "q<end>", "completion": "use <s>old</s> new", "context": "<turn>"}
    rows = {
        mode: row_of(tokenizer, record, data=Data(train="-", special_tokens=mode))
        for mode in ("warn", "tokens", "text")
    }
    assert noted(rows["warn"]) == ["SPECIAL `</s>`", "SPECIAL `<end>`", "SPECIAL `<s>`", "SPECIAL `<turn>`"]
    assert noted(rows["tokens"]) == noted(rows["text"]) == []
    assert marked(tokenizer, rows["text"]) == marked(tokenizer, rows["tokens"]) == marked(tokenizer, rows["warn"])
    special = {mode: row.columns["tokens"][row.columns["tokens"] > 255].tolist() for mode, row in rows.items()}
    assert special["text"] == ([258, 259, 258, 259] if template else [EOS])
    assert len(special["tokens"]) == len(special["warn"]) == len(special["text"]) + 3


def test_text_that_is_kept_is_tokenised_as_any_other(smollm):
    row = row_of(smollm, {"prompt": "q", "completion": "a <|im_end|> b"}, data=Data(train="-", special_tokens="text"))
    asked = smollm.pretrained.apply_chat_template([Q], add_generation_prompt=True)
    answer = smollm.pretrained("a <|im_end|> b", split_special_tokens=True).input_ids
    smollm.pretrained("")  # This turns the splitting off again.
    assert row.columns["tokens"].tolist()[:-1] == [*asked, *answer, smollm.end_token]


def test_text_that_the_vocabulary_lacks_is_counted(tmp_path):
    byte_tokenizer(tmp_path, alphabet=["a", "b", "?"])
    rules = json.loads((tmp_path / "tokenizer.json").read_text())
    (tmp_path / "tokenizer.json").write_text(json.dumps(rules | {"model": rules["model"] | {"unk_token": "?"}}))
    (tmp_path / "special_tokens_map.json").write_text('{"unk_token": "?"}')
    tokenizer = Tokenizer(tmp_path)
    assert [noted(row_of(tokenizer, text)) for text in ("ab", "abc")] == [[], ["UNKNOWN `?`"]]
