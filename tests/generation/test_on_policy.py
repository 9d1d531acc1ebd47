"""Sampled steps: equal to float64 on the answers that were drawn, and the same in another layout and after a stop."""

import json

import pytest
import torch

from nemo_distill.recipe.loading import checked_again, load_recipe
from tests import reference, tiny
from tests.layouts import parallel
from tests.trial import Trial

ANSWERED = [{"prompt": f"Count to {'x' * n}", "completion": "y" * (n + 1)} for n in range(5)]
ALONE = [{"prompt": "p" * 26}, {"messages": [{"role": "user", "content": "Hi <b>"}]}]
LOSS = {"lm": {"weight": 0.5}, "average": "sequence"}


def batch_of(trial, step):
    return json.loads((trial.path / f"batch-{step}.json").read_text())


@pytest.fixture
def recipe(pair, tmp_path):
    rows = str(tiny.write_rows(tmp_path / "rows.jsonl", [*ANSWERED, *ALONE, {"text": "Plain words."}]))
    train = {"steps": None, "epochs": 2.5, "global_batch_size": 16, "on_policy": 0.5, "save_every": 1, "eval_every": 3}
    sampling = {"max_new_tokens": 7, "samples": 2, "top_p": 0.95, "batch_size": 3}
    return pair.recipe(data={"train": rows, "validation": rows}, train=train, sampling=sampling, loss=LOSS)


def test_a_mixed_step(pair, recipe, tmp_path, around, accelerator, capsys):
    around("recording_batches")
    recipe["train"] |= {"accelerator": accelerator, "keep_checkpoints": 3}
    trial = Trial.of(tmp_path, recipe).run()
    student, teacher, rows = reference.load(pair.student), reference.load(pair.teacher), batch_of(trial, 1)
    own, data = ([row for row in rows if row["own"] == is_own] for is_own in (True, False))
    logits = {"logits": {"divergence": "reverse_kl"}}
    losses = [reference.row_losses(student, teacher, row, logits | ({} if row["own"] else LOSS)) for row in rows]
    reference.assert_step_equals(trial, torch.stack([one.mean() for one in losses]).mean(), student.named_parameters())

    prompts = [tiny.tokenizer().decode(reference.prompt_of(row)) for row in own]
    assert prompts[::2] == prompts[1::2] and own[::2] != own[1::2]
    assert sum("ppp" in prompt or "Hi" in prompt for prompt in prompts) == 4
    assert 4 <= len(data) <= 8 and sum("Plain" in tiny.tokenizer().decode(row["input_ids"]) for row in data) == 2
    answers = [row["input_ids"][len(reference.prompt_of(row)) :] for row in own]
    assert max(len(row["input_ids"]) for row in own) == 48 and max(map(len, answers)) == 7
    assert trial.rows()[0]["answer_tokens"] == sum(map(len, answers)) / len(own)
    assert trial.rows()[0]["truncated"] == sum(answer[-1] != 2 for answer in answers) / len(own)
    assert [len(batch_of(trial, step)) for step in (1, 2, 3)] == [16, 16, 8]

    def rendered(question):
        return tiny.tokenizer()(f"<s>user\n{question}</s>\n<s>assistant\n").input_ids

    held = [
        reference.answered(rendered(row["prompt"]), [*tiny.tokenizer()(row["completion"]).input_ids, 2])
        for row in ANSWERED
    ]
    held += [{"input_ids": [*tiny.tokenizer()("Plain words.").input_ids, 2]}]
    for prompt in map(rendered, ("p" * 26, "Hi <b>")):
        held.append(reference.answered(prompt, reference.greedy(student, prompt, min(7, 48 - len(prompt)))))
    reference.assert_validation_equals(trial.rows("validation")[0], student, teacher, held)
    assert "Perplexity" not in capsys.readouterr().out

    other = Trial.of(tmp_path, recipe | {"parallel": parallel("tp2-sp", accelerator)}, "other")
    assert other.command("run", "train.time_limit=0.001s") == 75
    other.run(f"parallel={parallel('dp2', accelerator)}", "sampling.batch_size=64")
    assert [batch_of(other, step) for step in (1, 2, 3)] == [batch_of(trial, step) for step in (1, 2, 3)]
    for name in ("loss", "grad_norm", "lm_loss"):
        assert [row.get(name) for row in other.rows()] == pytest.approx(
            [row.get(name) for row in trial.rows()], rel=1e-3
        )
    assert other.folder.samples.rows() == trial.folder.samples.rows()
    assert [row["step"] for row in trial.folder.samples.rows()] == [0] * 4 + [3] * 4


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (
            "sampling.samples=3",
            "global_batch_size=16 counts answers, and is not a multiple of sampling.samples=3; use 18",
        ),
        ("loss.logits.weight=0", "train.on_policy would learn nothing"),
        ("loss.balance=nemo", "leaves out the answers of train.on_policy"),
        ("train.on_policy=1.5", "train.on_policy"),
    ],
)
def test_refusals(recipe, tmp_path, capsys, override, message):
    assert Trial.of(tmp_path, recipe).command("check", override) == 2
    assert message in capsys.readouterr().err


def test_check_counts_the_cache_and_data_shows_prompts_alone(recipe, tmp_path, capsys):
    trial = Trial.of(tmp_path, recipe)
    assert trial.command("check") == 0
    # The teacher: keys and values of 5 layers, 2 heads of 12, in fp32, for 3 rows of 45 + 7 tokens.
    size = f"{2 * 5 * 2 * 12 * 4 * 3 * 52 / 1024:.1f} KiB"
    assert f"Teacher's KV cache  {size} on a rank while it decodes: 3 rows" in capsys.readouterr().out
    assert trial.command("data", "--show", 8) == 0
    assert "rows.jsonl:6: a prompt alone, of 45 tokens" in capsys.readouterr().out


def test_the_default_divergence_follows_an_assignment(pair, tmp_path):
    recipe = load_recipe(Trial.of(tmp_path, pair.recipe()).file)
    recipe.train.on_policy = 1
    assert checked_again(recipe).loss.logits.divergence == "reverse_kl"
    recipe.loss.logits.divergence = "forward_kl"
    assert checked_again(recipe).loss.logits.divergence == "forward_kl"
