"""Targets under chat templates: SmolLM2's own, and small ones in the styles of other families."""

import json

import pytest

from nemo_distill.data.tokenizer import Tokenizer
from nemo_distill.errors import BadInput
from tests.data.samples import byte_tokenizer, marked, row_of


def turns(*pairs):
    return [{"role": role, "content": content} for role, content in pairs]


SYSTEM, QUESTION, ANSWER = "Be brief.", "Add these.\n\n2 and 2", "It's 4, naïvely 🙂"
CHAT = turns(("system", SYSTEM), ("user", QUESTION), ("assistant", ANSWER))
TWO_ROUNDS = turns(("user", "a"), ("assistant", "a"), ("user", "b"), ("assistant", "c"))
FORMS = {
    "messages": {"messages": CHAT},
    "json-text": {"messages": json.dumps(CHAT)},
    "parts": {
        "messages": [turn | {"content": [{"type": "text", "text": c} for c in turn["content"]]} for turn in CHAT]
    },
    "sharegpt": {
        "conversations": [
            {"from": "system", "value": SYSTEM},
            {"from": "human", "value": QUESTION},
            {"from": "gpt", "value": ANSWER},
        ]
    },
    "nemo-chat": {
        "system": SYSTEM,
        "conversations": [{"from": "User", "value": QUESTION}, {"from": "Assistant", "value": ANSWER, "label": None}],
    },
    "prompt": {"system": SYSTEM, "prompt": QUESTION, "completion": ANSWER},
    "prompt-turns": {"prompt": CHAT[:2], "completion": CHAT[2:]},
    "nemo": {"system": SYSTEM, "input": QUESTION, "output": ANSWER},
    "alpaca": {"system": SYSTEM, "instruction": "Add these.", "input": "2 and 2", "output": ANSWER},
}


@pytest.mark.parametrize("form", [*FORMS, "ids"])
def test_one_conversation_in_each_form(smollm, form):
    ids = smollm.pretrained.apply_chat_template(CHAT)
    start = len(smollm.pretrained.apply_chat_template(CHAT[:2], add_generation_prompt=True))
    labels = [-100] * start + ids[start:-1] + [-100]  # A line end follows the end-of-turn token.
    row = row_of(smollm, FORMS.get(form, {"input_ids": ids, "labels": labels}))
    assert (row.columns["tokens"].tolist(), row.columns["labels"].tolist()) == (ids, labels)
    assert labels[-2] == smollm.vocabulary["<|im_end|>"]


def test_several_turns_under_smollm(smollm):
    row = row_of(smollm, {"messages": TWO_ROUNDS, "context": "Hint."})
    rounds = (
        "<|im_end|>\n<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n«a<|im_end|>»\n"
        "<|im_start|>user\nb<|im_end|>\n<|im_start|>assistant\n«c<|im_end|>»\n"
    )
    assert row.columns["tokens"].tolist() == smollm.pretrained.apply_chat_template(TWO_ROUNDS)
    assert marked(smollm, row).endswith(f"trained by Hugging Face{rounds}")
    assert marked(smollm, row, "teacher_") == f"<|im_start|>system\nHint.{rounds}"


def template(turn, before="", prompt="<turn>assistant:"):
    ending = "{% if add_generation_prompt %}" + prompt + "{% endif %}"
    return before + "{% for m in messages %}" + turn + "{% endfor %}" + ending


STYLES = {
    "adds-bos-and-trims": (
        template("<turn>{{ m.role }}:{{ m.content | trim }}<end>", before="{{ bos_token }}"),
        "<s><turn>user:a<end><turn>assistant:«a<end>»<turn>user:b<end><turn>assistant:«c<end>»",
    ),
    "no-generation-prompt": (
        template("{{ '[I]' + m.content + '[/I]' if m.role == 'user' else m.content + eos_token }}", "<s>", ""),
        "<s>[I]a[/I]«a</s>»[I]b[/I]«c</s>»",
    ),
    "thinks-in-the-last-turn": (
        template("<turn>{{ m.role }}:{{ '(hm)' if loop.last and m.role == 'assistant' }}{{ m.content }}<end>"),
        "<turn>user:a<end><turn>assistant:«a<end>»<turn>user:b<end><turn>assistant:«(hm)c<end>»",
    ),
    "ends-the-last-turn-differently": (
        template("<turn>{{ m.role }}:{{ m.content }}{{ '<return>' if loop.last and loop.index is even else '<end>' }}"),
        "<turn>user:a<end><turn>assistant:«a<end>»<turn>user:b<end><turn>assistant:«c<return>»",
    ),
    "ends-with-eos": (
        template("{{ m.role }}: {{ m.content }}<end> ", prompt="assistant: {% else %}</s>"),
        "user: a<end> assistant: «a<end>» user: b<end> assistant: «c<end>» </s>",
    ),
    "generation-markers": (
        template("{{ m.role }}:{% generation %}{{ m.content }}{% endgeneration %}<end>", prompt="assistant:"),
        "user:a<end>assistant:«a<end>»user:b<end>assistant:«c<end>»",
    ),
}


@pytest.mark.parametrize("style", STYLES)
def test_template_styles_with_a_tokenizer_that_adds_bos(tmp_path, style):
    text, expected = STYLES[style]
    tokenizer = byte_tokenizer(tmp_path, text, adds_bos=True)
    row = row_of(tokenizer, {"messages": TWO_ROUNDS})
    assert marked(tokenizer, row) == expected
    assert row.columns["tokens"].tolist() == tokenizer.pretrained.apply_chat_template(TWO_ROUNDS)


TOOLS = [{"type": "function", "function": {"name": "add"}}]
CALL = {"name": "add", "arguments": '{"a": 2}'}
WITH_TOOLS = template(
    "{% if m.role == 'tool' and not messages[loop.index0 - 1].tool_calls %}{{ raise_exception(REFUSAL) }}{% endif %}"
    "<turn>{{ m.role }}:{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}<end>",
    before="{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}",
)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    "call",
    [
        {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "type": "function", "function": CALL}]},
        {"role": "assistant", "function_call": CALL},
        {"from": "function_call", "value": json.dumps(CALL)},
    ],
)
def test_tool_calls_are_targets_and_results_are_not(tmp_path, call, strict):
    text = (
        WITH_TOOLS.replace("REFUSAL", "'no call'") if strict else WITH_TOOLS.replace("raise_exception(REFUSAL)", "''")
    )
    tokenizer = byte_tokenizer(tmp_path, text)
    messages = [*turns(("user", "q")), call, *turns(("tool", "4"), ("assistant", "four"))]
    assert marked(tokenizer, row_of(tokenizer, {"messages": messages, "tools": json.dumps(TOOLS)})) == (
        '[add]<turn>user:q<end><turn>assistant:«add{"a": 2}<end>»<turn>tool:4<end><turn>assistant:«four<end>»'
    )


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": TWO_ROUNDS[:3], "completion": "c"},
        {"messages": [TWO_ROUNDS[0], TWO_ROUNDS[1] | {"weight": 0}, *TWO_ROUNDS[2:]]},
    ],
)
def test_answers_in_a_prompt_or_of_weight_zero_are_not_targets(smollm, record):
    assert marked(smollm, row_of(smollm, record)).partition("«")[2] == "c<|im_end|>»\n"


def test_the_recipe_chooses_the_template(tmp_path):
    text = template("{{ m.content }}<end>", prompt="")
    byte_tokenizer(tmp_path, STYLES["adds-bos-and-trims"][0])
    (tmp_path / "own.jinja").write_text(text, encoding="utf-8-sig")
    for setting, expected in {
        text: "q<end>«a<end>»",
        str(tmp_path / "own.jinja"): "q<end>«a<end>»",
        "none": "q«a</s>»",
    }.items():
        tokenizer = Tokenizer(tmp_path, chat_template=setting)
        assert marked(tokenizer, row_of(tokenizer, {"prompt": "q", "completion": "a"})) == expected


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ("hello", "must be a list of turns"),
        (turns(("narrator", "a")), "the role 'narrator'"),
        (turns(("user", [{"type": "image_url", "image_url": {}}])), "remove images"),
        (turns(("user", "\ud83d")), "half a surrogate pair"),
        ([*turns(("user", "q")), {"role": "assistant", "tool_calls": [{}]}], "a tool call must be like"),
        ([*turns(("user", "q")), {"role": "assistant", "tool_calls": [CALL]}], "drops this row's tool calls"),
    ],
)
def test_bad_conversations(smollm, messages, message):
    with pytest.raises(BadInput, match=rf"^rows\.jsonl:7: .*{message}"):
        row_of(smollm, {"messages": messages})
