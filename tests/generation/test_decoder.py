"""The decoder against `transformers`, and its draws in every layout. tests/pairs has it with each family."""

import dataclasses
import io
import random

import pytest
import torch
from rich.console import Console

from nemo_distill import load_recipe
from nemo_distill.launch.launcher import Launcher
from nemo_distill.plan.job import Asking
from nemo_distill.report.terminal import Display
from nemo_distill.workflows import starting
from nemo_distill.workflows.context import CommandContext
from tests import in_rank, marks, reference, tiny
from tests.generation.test_sampler import assert_follow, chances
from tests.layouts import parallel
from tests.trial import Trial

ENDS = list(range(2, 30))  # so many that answers end at uneven lengths
_draw = random.Random(0)
PROMPTS = [tuple(_draw.randrange(30, tiny.VOCABULARY) for _ in range(length)) for length in (9, 1, 33, 2, 17, 5, 26)]
UNEVEN = [(prompt, 40 - 5 * number, number) for number, prompt in enumerate(PROMPTS)]
SHARED = [(PROMPTS[2], 2, key) for key in range(5)]
MANY = [(PROMPTS[3], 2, key) for key in range(1500)]
GREEDY, WARM = (0.0, 1.0), (0.8, 0.9)
CASES = {
    "greedy": (UNEVEN, GREEDY, 1),
    "greedy, as on a GPU": (UNEVEN, GREEDY, 16),
    "sampled": (UNEVEN + SHARED, WARM, 1),
    "sampled, in other company": ([*SHARED[::-1], UNEVEN[0]], WARM, 3),
    "one row": (UNEVEN[:1], GREEDY, 1),
    "shared": (SHARED, WARM, 1),
    "many": (MANY, WARM, 1),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "num_hidden_layers": 4}
    return tiny.save_model(tmp_path_factory.mktemp("model"), "qwen3_moe", head_dim=16, **experts)


def decoded(pair, model, folder, layout, accelerator="cpu", cases=CASES):
    sections = {"teacher": {"weights": str(model)}, "student": {"weights": str(model)}, "sampling": {"batch_size": 512}}
    trial = Trial.of(folder, pair.recipe(accelerator, parallel=parallel(layout, accelerator), **sections))
    ctx = CommandContext(Launcher(folder / "logs"), Display(Console(file=io.StringIO())))
    plan = ctx.plan(load_recipe(trial.file))
    job = dataclasses.replace(plan.job_for(starting.loaded(plan.models.student, ctx)), asking=Asking(ENDS))
    call = in_rank.as_call("tests.generation.in_ranks:decode", job, list(cases.values()))
    return dict(zip(cases, ctx.launcher.on_ranks(*call, job.layout, lambda event: None, precision="fp32"), strict=True))


@pytest.fixture(scope="module")
def alone(pair, model, tmp_path_factory):
    return decoded(pair, model, tmp_path_factory.mktemp("alone"), "one")


def test_greedy_answers_are_those_of_transformers(model, alone):
    theirs, wanted = reference.load(model), []
    for prompt, limit, _ in UNEVEN:
        whole = theirs.generate(torch.tensor([prompt]), max_new_tokens=limit, do_sample=False, eos_token_id=ENDS)
        wanted.append(whole[0, len(prompt) :].tolist())
    assert len(set(map(len, wanted))) > 3
    assert alone["greedy"][0] == alone["greedy, as on a GPU"][0] == wanted


def test_finished_rows_are_dropped_and_a_shared_prompt_is_prefilled_once(alone):
    answers, (prefill, *steps) = alone["greedy"]
    assert prefill == sum(len(prompt) - 1 for prompt in PROMPTS)
    assert sum(steps) == sum(map(len, answers))
    assert alone["shared"][1][:2] == [len(PROMPTS[2]) - 1, len(SHARED)]


def test_a_draw_does_not_depend_on_the_other_rows(alone):
    answers = alone["sampled"][0]
    assert alone["sampled, in other company"][0] == [*answers[len(UNEVEN) :][::-1], answers[0]]
    assert len(set(map(tuple, answers[len(UNEVEN) :]))) > 1


def test_samples_follow_the_models_distribution(model, alone):
    def after(text):
        with torch.no_grad():
            return chances(theirs(torch.tensor([text])).logits[:, -1], *WARM)

    theirs, answers, first = reference.load(model), alone["many"][0], PROMPTS[3]
    assert_follow([answer[0] for answer in answers], wanted := after(first))
    going = [token for token in wanted.nonzero()[:, 0].tolist() if token not in ENDS]
    second = sum(wanted[token] * after((*first, token)) for token in going) / wanted[going].sum()
    assert_follow([answer[1] for answer in answers if len(answer) > 1], second)


@pytest.mark.parametrize("layout", ["tp2-ep2", "dp2-pp2-interleaved", marks.slow("cp2")])
def test_every_layout_writes_the_same(pair, model, alone, tmp_path, accelerator, layout):
    found = decoded(pair, model, tmp_path, layout, accelerator, CASES | {"many": (MANY[:50], WARM, 1)})
    for name, (answers, _) in found.items():
        assert answers == alone[name][0][: len(answers)] and answers, name
