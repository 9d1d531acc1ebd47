"""Every piece of a conversation is in the tokens, or counted, under templates that drop or rewrite some."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nemo_distill.data import answers
from nemo_distill.data.chat import ChatTemplate, end_of_turn_tokens
from nemo_distill.data.forms import RowMaker
from nemo_distill.recipe.data import Data
from tests.data.samples import byte_tokenizer, calling, marked, noted, row_of, say, targets
from tests.data.templates import TEMPLATES, WITH_CALLS

TOOLS = [{"type": "function", "function": {"name": "sow", "description": "Sows seeds."}}]
THOUGHTS = [
    *(say("user", "q1"), say("assistant", "a1", reasoning_content="r1")),
    *(say("user", "q2"), say("assistant", "a2", reasoning_content="r2")),
]
INLINE = [
    say(one["role"], f"<think>r{one['content'][1]}</think>" * (len(one) > 2) + one["content"]) for one in THOUGHTS
]
AGENT = [
    *(say("user", "q1"), calling("sow", {"seed": "rye"}), say("tool", "done"), say("assistant", "a1")),
    *(say("user", "q2"), say("assistant", "a2")),
]


@pytest.mark.parametrize(
    ("template", "record", "expected"),
    [
        ("faithful", {"messages": [say("system", " s\n"), *AGENT], "tools": TOOLS}, []),
        ("no-system", {"system": "Be kind.", "messages": AGENT[-2:]}, ["DROPPED the system text"]),
        ("no-system", {"system": "Be kind.", "prompt": "Be kind.", "completion": "ok"}, ["DROPPED the system text"]),
        ("no-system", {"context": "A hint.", "messages": AGENT[-2:]}, ["DROPPED the system text"]),
        ("bare", {"messages": AGENT[-2:], "tools": TOOLS}, ["DROPPED the tool list"]),
        ("bare", {"messages": AGENT[-2:], "documents": [{"text": "d"}]}, ["DROPPED the documents"]),
        ("bare", {"messages": [say("user", "q", name="Ann"), say("assistant", "a")]}, ["KEYS `name`"]),
        ("faithful", {"messages": [say("user", "q", name="Ann"), say("assistant", "a", refusal=None)]}, []),
        ("bare", {"prompt": AGENT[:3], "completion": "a"}, ["DROPPED arguments of tool calls", "DROPPED tool calls"]),
        ("bare", {"messages": AGENT[-2:], "chat_template_kwargs": {"mood": "ok", "x": None}}, ["ARGUMENTS `mood`"]),
        ("bare", {"messages": AGENT[-2:], "chat_template_kwargs": {"role": "cook"}}, ["ARGUMENTS `role`"]),
        ("clipping", {"prompt": "short", "completion": "an answer of some length"}, ["DROPPED answers"]),
        ("clipping", {"prompt": "a question of some length", "completion": "short"}, ["DROPPED questions"]),
        ("careless", {"messages": AGENT}, ["DROPPED arguments of tool calls", "DROPPED tool results"]),
        ("last-thought", {"messages": THOUGHTS[2:]}, []),
        ("last-thought", {"messages": THOUGHTS}, ["REASONING"]),
        ("stripping", {"messages": INLINE[2:]}, ["REASONING"]),
        ("bare", {"messages": INLINE}, []),
        ("bare", {"messages": THOUGHTS}, ["REASONING"]),
        ("endless", {"messages": AGENT[-2:]}, ["NO_END"]),
        ("escaping", {"prompt": 'say "é"\n\ttwice', "completion": "a"}, []),
    ],
)
def test_what_a_template_leaves_out_is_named(under, template, record, expected):
    assert noted(row_of(under(template), record)) == expected


@pytest.mark.parametrize(
    "turn",
    [
        say("assistant", "a", reasoning="r"),
        say("assistant", "a", thinking="r", reasoning_content=None),
        say("assistant", [{"type": "thinking", "thinking": "r", "signature": "x"}, {"type": "text", "text": "a"}]),
        say("assistant", [{"type": "reasoning", "value": "r"}, {"type": "text", "value": "a"}]),
    ],
)
def test_reasoning_is_given_under_the_key_that_the_template_reads(under, turn):
    row = row_of(tokenizer := under("last-thought"), {"messages": [say("user", "q"), turn]})
    assert (targets(tokenizer, row), noted(row)) == (["<think>r</think>a<end>"], [])


@pytest.mark.parametrize(
    ("template", "turns", "answer"),
    [
        ("last-thought", THOUGHTS, "«<think>r{0}</think>a{0}<end>»"),
        ("stripping", INLINE, "<think>«r{0}</think>a{0}<end>»"),
        ("bare", THOUGHTS, "«<think>\nr{0}\n</think>\n\na{0}<end>»"),
    ],
)
def test_every_answer_can_keep_its_reasoning(under, template, turns, answer):
    row = row_of(tokenizer := under(template), {"messages": turns}, data=Data(train="-", reasoning="keep"))
    assert marked(tokenizer, row) == "".join(f"<turn>user:q{n}<end><turn>assistant:{answer.format(n)}" for n in (1, 2))
    assert not noted(row)


def test_template_arguments_of_the_recipe_and_of_a_row(under):
    tokenizer, data = under("moody"), Data(train="-", chat_template_kwargs={"mood": "calm"}, template_date="2031-02-03")
    record = {"prompt": "q", "completion": "a"}
    assert marked(tokenizer, row_of(tokenizer, record)).startswith("26 Jul 2024 plain<turn>")
    assert marked(tokenizer, row_of(tokenizer, record, data=data)).startswith("03 Feb 2031 calm<turn>")
    own = row_of(tokenizer, record | {"chat_template_kwargs": '{"mood": "wild"}'}, data=data)
    assert (marked(tokenizer, own)[:16], noted(own)) == ("03 Feb 2031 wild", [])
    asked = RowMaker(tokenizer, data=data).prompt_ids("q")
    assert tokenizer.pretrained.decode(asked) == "03 Feb 2031 calm<turn>user:q<end><turn>assistant:"


@pytest.mark.parametrize("keys", [{"template_date": "3 May"}, {"chat_template_kwargs": {"tokenize": True}}])
def test_template_settings_that_cannot_be_used(keys):
    with pytest.raises(ValueError, match=r"is not a date|is not an argument"):
        Data(train="-", **keys)


@pytest.mark.parametrize("arguments", [{"seed": "rye"}, '{"seed": "rye"}'])
@pytest.mark.parametrize("template", ["faithful", "arguments-as-text", "alternating"])
def test_calls_under_templates_with_other_needs(under, template, arguments):
    turns = [AGENT[0], calling("sow", arguments), *AGENT[2:]]
    row = row_of(tokenizer := under(template), {"messages": turns, "tools": TOOLS})
    assert (targets(tokenizer, row), noted(row)) == (['sow{"seed": "rye"}<end>', "a1<end>", "a2<end>"], [])


def test_the_next_roles_marker_ends_an_answer_and_the_last_one_too(under):
    tokenizer = under("next-role")
    assert marked(tokenizer, row_of(tokenizer, {"messages": AGENT})) == (
        '<end>q1<turn>«sow{"seed": "rye"}<return>»done<turn>«a1<end>»q2<turn>«a2<end>»'
    )
    assert targets(tokenizer, row_of(tokenizer, {"messages": AGENT[:2]})) == ['sow{"seed": "rye"}<return>']


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("faithful", ["<end>"]),
        ("next-role", ["<end>", "<return>"]),
        ("channels", ["<return>"]),
        ("endless", []),
        ("broken", []),
        (None, []),
    ],
)
def test_the_tokens_that_end_a_turn(under, template, expected):
    tokenizer = under(template)
    assert tokenizer.pretrained.convert_ids_to_tokens(end_of_turn_tokens(tokenizer)) == expected


def test_a_token_that_also_lies_inside_answers_ends_none(under):
    row = row_of(tokenizer := under("channels"), {"messages": THOUGHTS})
    assert targets(tokenizer, row) == ["a1<end>", "r2<end>a2<return>"]
    assert row.ends == [tokenizer.vocabulary["<return>"]]


@pytest.mark.parametrize("template", ["last-thought", "alternating", "next-role", "numbering"])
def test_a_long_conversation_has_the_same_targets_by_excerpts(under, monkeypatch, template):
    turns = [
        turn | {"weight": int(n % 7 != 3)} if turn["role"] == "assistant" else turn for n, turn in enumerate(AGENT * 9)
    ]
    tokenizer, record = under(template), {"messages": turns, "tools": TOOLS}
    by_excerpts = marked(tokenizer, row_of(tokenizer, record))
    monkeypatch.setattr(answers, "_WHOLE", len(turns))
    assert by_excerpts == marked(tokenizer, row_of(tokenizer, record))
    assert by_excerpts.count("«") == sum(turn.get("weight", 0) for turn in turns)


@pytest.mark.parametrize("template", ["last-thought", "numbering"])
def test_the_turns_that_are_rendered_follow_a_conversations_length(under, monkeypatch, template):
    sizes, render = [], ChatTemplate.render
    monkeypatch.setattr(
        ChatTemplate,
        "render",
        lambda self, turns, *more, **keys: sizes.append(len(turns)) or render(self, turns, *more, **keys),
    )

    def work(rounds):
        sizes.clear()
        row_of(under(template), {"messages": THOUGHTS * rounds}, data=Data(train="-", reasoning="keep"))
        return sum(sizes)

    assert work(80) < 4.6 * work(20)


@st.composite
def conversations(draw):
    """A record, and its pieces. Each is a word that stands nowhere else."""
    pieces = []

    def piece():
        pieces.append(f"W{len(pieces)}X" + draw(st.sampled_from(["", " and some more words"])))
        return draw(st.sampled_from(["", " ", "\n"])) + pieces[-1]

    def some(**makers):
        return {key: make() for key, make in makers.items() if draw(st.integers(0, 4)) == 4}

    def thought():
        return some(**{draw(st.sampled_from(["reasoning_content", "thinking"])): piece})

    turns = [say("system", piece())] if draw(st.booleans()) else []
    for _ in range(draw(st.integers(1, 2))):
        turns.append(say("user", piece(), **some(name=piece)))
        if draw(st.integers(0, 2)) == 2:
            turns += [calling(piece().strip(), {"key": piece()}) | thought(), say("tool", piece())]
        inline = f"<think>{piece()}</think>" if draw(st.integers(0, 4)) == 4 else ""
        turns.append(say("assistant", inline + piece(), **({} if inline else thought())))
    extras = some(
        tools=lambda: [{"type": "function", "function": {"name": piece().strip(), "description": piece()}}],
        chat_template_kwargs=lambda: {"mood": piece()},
        remark=piece,
    )
    return {"messages": turns} | extras, pieces


@settings(max_examples=250, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(conversations(), st.sampled_from(sorted(TEMPLATES.keys() - {"broken", "endless"})), st.booleans())
def test_a_row_is_counted_exactly_if_a_piece_is_not_in_its_tokens(under, drawn, template, keep):
    (record, pieces), tokenizer = drawn, under(template)
    try:
        row = row_of(tokenizer, record, data=Data(train="-", reasoning="keep" if keep else "template"))
    except ValueError as error:
        assert "drops this row's tool calls" in str(error) and "tool_calls" in json.dumps(record)
        assert template not in WITH_CALLS
        return
    text, learnt = marked(tokenizer, row), "".join(targets(tokenizer, row))
    assert bool(noted(row)) == any(piece not in text for piece in pieces)
    answered = json.dumps([turn for turn in record["messages"] if turn["role"] == "assistant"])
    assert all((piece in learnt) == (piece in answered) for piece in pieces if piece in text)
    assert not (keep and "REASONING" in noted(row))


def test_reasoning_in_tags_is_not_given_a_second_pair(under):
    tokenizer = under("always-thinking")
    inline, apart = (row_of(tokenizer, {"messages": turns}) for turns in (INLINE, THOUGHTS))
    assert targets(tokenizer, inline) == targets(tokenizer, apart) == [f"<think>r{n}</think>a{n}<end>" for n in (1, 2)]
    assert noted(inline) == []


def test_reasoning_without_an_answer_is_counted(under):
    cut_off = [*THOUGHTS[:3], say("assistant", "", reasoning_content="r2", type="message")]
    assert noted(row_of(under("faithful"), {"messages": cut_off})) == ["NO_ANSWER"]


@pytest.mark.parametrize("result", [[], ["rye", "oats"], [{"id": 3, "text": "rye"}, {"id": 4, "text": "oats"}]])
def test_a_list_from_a_tool_is_written_as_json(under, result):
    row = row_of(under("faithful"), {"messages": [*AGENT[:2], say("tool", result), AGENT[3]]})
    assert f"<turn>tool:{json.dumps(result)}<end>" in marked(under("faithful"), row)


def test_a_result_inside_an_answer_is_counted(tmp_path):
    template = (
        "{% for m in messages %}{% if m.role != 'tool' %}<turn>{{ m.role }}:{% for c in m.tool_calls %}"
        "{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
        "{{ loop.nextitem.content if m.tool_calls and not loop.last }}{{ m.content }}<end>{% endif %}{% endfor %}"
    )
    turns = [AGENT[0], AGENT[1] | {"content": "Wait."}, *AGENT[2:4]]
    assert noted(row_of(byte_tokenizer(tmp_path, template), {"messages": turns})) == ["RESULTS_TRAINED"]
