"""Runs across two tokenizers, through the command line, against the definition in float64."""

import json
import math
import types

import pytest
import torch
import torch.nn.functional as F
import transformers

from tests import marks, reference, tiny
from tests.crossing import tokenizers
from tests.crossing.definition import Definition, chat_side, text_side
from tests.layouts import parallel
from tests.trial import Trial

TEXTS = ["The rook sings 150 times at night, près du château.", "東京 is 50 ☂ from the hedge", "12"]
TALKS = [
    ["Name a bird", "The wren, or the nightingale", "Où?", "À côté de la forêt, à 東京 ☂"],
    ["12 and 50?", "62, and 500 is more"],
    ["Say it", "5"],
]
HALF = {"logits": {"cross_tokenizer": True, "weight": 0.7, "temperature": 1.5}, "lm": {"weight": 0.3}}


def messages_of(talk):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(talk)]


ROWS = [{"text": text} for text in TEXTS] + [{"messages": messages_of(talk)} for talk in TALKS]


def setting(folder, student, teacher, rows=ROWS, of_teacher=(), **sections):
    models = types.SimpleNamespace(
        student=tokenizers.save_model(folder / "student", student, seed=2, tie_word_embeddings=True),
        teacher=tokenizers.save_model(folder / "teacher", teacher, seed=1, hidden_size=48, **dict(of_teacher)),
    )
    data = str(tiny.write_rows(folder / "rows.jsonl", rows))
    recipe = {
        "teacher": {"weights": str(models.teacher)},
        "student": {"weights": str(models.student)},
        "data": {"train": data, "validation": data, "seq_length": 128, "pack": False},
        "loss": HALF,
        "optim": {"lr": 1e-3, "clip_grad": 0},
        "train": {"steps": 1, "global_batch_size": len(rows), "precision": "fp32", "accelerator": "cpu"},
        "logging": {"tensorboard": False},
    }
    for name, given in sections.items():
        recipe[name] = recipe.get(name, {}) | given if isinstance(given, dict) else given
    words = tokenizers.tokenizer(student), tokenizers.tokenizer(teacher)
    loaded = {owner: reference.load(path) for owner, path in vars(models).items()}
    return types.SimpleNamespace(trial=Trial.of(folder, recipe), words=words, definition=Definition(*words), **loaded)


def sides_of(case, row):
    if "text" in row:
        return *(text_side(words, row["text"]) for words in case.words), [row["text"].encode()]
    texts = [turn["content"].encode() for turn in row["messages"] if turn["role"] == "assistant"]
    return *(chat_side(words, row["messages"]) for words in case.words), texts


def targets_of(case, sides, window=None):
    return [one for side in sides for one in case.definition.targets(case.student, case.teacher, *side, window)]


def assert_step_equals(case, targets, loss=HALF):
    reference.assert_step_equals(
        case.trial, case.definition.losses(targets, loss).mean(), case.student.named_parameters()
    )
    paired = sum(target.teachers is not None for target in targets) / len(targets)
    assert case.trial.rows()[0]["paired"] == pytest.approx(paired)
    return paired


@torch.no_grad()
def validation_of(case, sides):
    terms = [case.definition.terms(target) for target in targets_of(case, sides)]
    nats, sizes = [sum(entropy for _, entropy, *_ in terms), 0.0], [0, 0]
    for *both, texts in sides:
        for number, (side, words) in enumerate(
            zip(both, (case.definition.student, case.definition.teacher), strict=True)
        ):
            unpredicted = words.bytes[side.ids[0]] if side.answers[0][0] == 0 else b""
            sizes[number] += sum(map(len, texts)) - len(unpredicted)
        ids, places = torch.tensor(both[1].ids), torch.tensor([n for answer in both[1].answers for n in answer if n])
        logits = case.teacher(ids[None]).logits[0, places - 1, : len(case.words[1])]
        nats[1] += F.cross_entropy(logits, ids[places], reduction="sum")
    pairs = [term for term in terms if term[2] is not None]
    found = {"kl": sum(term[2] for term in pairs) / len(pairs), "paired": len(pairs) / len(terms)}
    found |= {"top1_agreement": sum(term[3] for term in pairs) / len(pairs), "target_tokens": len(terms)}
    for owner, total, size in zip(("student", "teacher"), nats, sizes, strict=True):
        found |= {f"{owner}_ce": total / len(terms), f"{owner}_bits_per_byte": total / math.log(2) / size}
    return {name: float(value) for name, value in found.items()}


@pytest.mark.parametrize(
    ("student", "teacher", "layout", "section"),
    [
        ("bytes", "pieces", "tp2-pp2-cp2", {}),
        ("pieces", "bytes", "tp2", {"backend": "transformers"}),
        ("other_bytes", "bytes", "dp2", {"parallel": {"tensor": 2}}),
        marks.slow("other_pieces", "pieces", "cp2", {"backend": "transformers"}),
    ],
)
def test_loss_gradients_and_validation_equal_the_definition(tmp_path, accelerator, student, teacher, layout, section):
    train = {"accelerator": accelerator, "micro_batch_size": 3}
    case = setting(tmp_path, student, teacher, parallel=parallel(layout, accelerator), train=train)
    case.trial.run(*(f"teacher.{key}={value}" for key, value in section.items()))
    sides = [sides_of(case, row) for row in ROWS]
    assert 0.3 < assert_step_equals(case, targets_of(case, sides)) < 0.95
    wanted = validation_of(case, sides)
    assert {name: case.trial.rows("validation")[0][name] for name in wanted} == pytest.approx(wanted, rel=1e-4)


@pytest.mark.parametrize("isolate", [True, False])
def test_with_the_same_tokens_under_other_ids_it_is_the_ordinary_loss(tmp_path, isolate):
    """Texts flow over several sequences, conversations are packed, and one is truncated."""
    data = {"pack": True, "seq_length": 64, "isolate_documents": isolate}
    case = setting(tmp_path, "letters", "reversed_letters", data=data, train={"global_batch_size": 4, "steps": 2})
    order = case.words[1].convert_tokens_to_ids(case.words[0].convert_ids_to_tokens(range(tiny.VOCABULARY)))
    for layer in (case.teacher.model.embed_tokens, case.teacher.lm_head):
        layer.weight.data[: tiny.VOCABULARY] = layer.weight.data[order]
    case.teacher.float().save_pretrained(same := tmp_path / "same")
    case.words[0].save_pretrained(same)
    ordinary = Trial(tmp_path / "ordinary.yaml")
    ordinary.file.write_text(case.trial.file.read_text())
    ordinary.run(f"output_dir={ordinary.path}", f"teacher.weights={same}", "loss.logits.cross_tokenizer=false")
    case.trial.run()
    for split in ("train", "validation"):
        for found, wanted in zip(case.trial.rows(split), ordinary.rows(split), strict=True):
            names = wanted.keys() - {"split", "time", "tokens_per_second"}
            assert {name: found[name] for name in names} == pytest.approx({n: wanted[n] for n in names}, rel=1e-4)
            assert found["paired"] == 1
    torch.testing.assert_close(case.trial.gradients(), ordinary.gradients(), rtol=1e-4, atol=1e-6)


def test_a_row_beyond_the_teachers_window_keeps_its_paired_start(tmp_path, capsys):
    case = setting(tmp_path, "bytes", "letters", ROWS[:3], {"family": "gpt2", "n_positions": 24})
    case.trial.run()
    assert "2 of 3 rows are longer for the teacher than its window of 24 tokens" in capsys.readouterr().out
    sides = [sides_of(case, row) for row in ROWS[:3]]
    whole = sum(pair is not None for a, b, (text,) in sides for pair in case.definition.pairs(a.ids, b.ids, text))
    targets = targets_of(case, sides, window=24)
    assert 0 < assert_step_equals(case, targets) * len(targets) < whole - len(sides)


def test_the_teacher_is_shown_a_rows_context_and_reads_plain_text_if_told(tmp_path):
    rows = [{"prompt": "Name it:", "completion": "the nightingale", "context": "It sings at night"}]
    case = setting(tmp_path, "bytes", "pieces", rows, loss={"lm": {"weight": 9, "dft": True}})
    case.trial.run("teacher.chat_template=none")
    ours = chat_side(case.words[0], messages_of(["Name it:", "the nightingale"]))
    theirs = text_side(case.words[1], "the nightingale", "It sings at night\n\nName it:")
    targets = targets_of(case, [(ours, theirs, [b"the nightingale"])])
    assert_step_equals(case, targets, HALF | {"lm": {"weight": 9, "dft": True}})


def test_on_policy_the_teacher_reads_the_bytes_that_the_student_wrote(tmp_path, capsys):
    prompts = [messages_of(talk[:1]) for talk in TALKS]
    sections = {"train": {"on_policy": 1}, "sampling": {"max_new_tokens": 9, "temperature": 0}, "eval": {"samples": 3}}
    case = setting(tmp_path, "bytes", "other_bytes", [{"messages": one} for one in prompts], **sections)
    case.trial.run()
    sides, definition, ends = [], case.definition, (0, 2)
    for messages in prompts:
        own, other = (words.apply_chat_template(messages, add_generation_prompt=True) for words in case.words)
        answer = reference.greedy(case.student, own, 9, ends, len(case.words[0]))
        *both, text = definition.on_policy(own, answer, other)
        sides.append((*both, [text]))
    assert any("\ufffd" in texts[0].decode(errors="replace") for *_, texts in sides)
    assert_step_equals(case, targets_of(case, sides), HALF | {"lm": {}})

    def teachers_answer(messages, limit):
        prompt = case.words[1].apply_chat_template(messages, add_generation_prompt=True)
        return case.words[1].decode(reference.greedy(case.teacher, prompt, limit, ends, len(case.words[1])))

    wanted = [teachers_answer(one, 9) for one in prompts]
    assert [row["teacher"] for row in case.trial.folder.samples.rows()[:3]] == wanted
    assert case.trial.command("generate", "--to", answers := tmp_path / "answers.jsonl") == 0
    assert [json.loads(line)["messages"][-1]["content"] for line in answers.read_text().splitlines()] == wanted
    capsys.readouterr()
    assert case.trial.command("eval", "--json", "--prompt", "Say it") == 0
    result, last = json.loads(capsys.readouterr().out), case.trial.rows("validation")[-1]
    assert (result["continuations"][0]["teacher"], result["kl"]) == (wanted[2], pytest.approx(last["kl"]))
    exported = transformers.AutoTokenizer.from_pretrained(case.trial.path / "hf")
    assert exported.get_vocab() == case.words[0].get_vocab()
