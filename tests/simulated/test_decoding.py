"""On-policy steps on the simulated GPU: the host's waits, the decode step's shapes, and the KV cache's memory."""

import pytest

from nemo_distill.plan.memory import Decoded, kv_cache_size
from tests.simulated.test_recipes import LORA, each_stage

FEW_LAYERS = ["student.config.num_layers=2", "teacher.config.num_layers=2", "eval={samples: 0}"]


def on_policy(simulated_gpu, tokens, *overrides):
    return simulated_gpu.job("qwen3-8b-on-policy", *FEW_LAYERS, f"sampling.max_new_tokens={tokens}", *overrides)


@pytest.mark.parametrize(
    "overrides",
    [
        ["sampling.top_p=0.9", "parallel.tensor=2", "student.config.window_size=[63, 0]"],
        [LORA, "sampling.temperature=0", "parallel.pipeline=2"],
    ],
    ids=["tensor", "pipeline"],
)
def test_the_host_waits_once_in_16_tokens_and_those_run_one_program(simulated_gpu, overrides):
    job = on_policy(simulated_gpu, 20, *overrides)
    for rank in each_stage(job):
        logs = simulated_gpu.check(job, rank).logs
        assert len(logs["step 1/sampling"].syncs) == 2  # after 16 tokens, and for the answers
        programs = logs["step 1/sampling/token"].programs
        assert len(programs) == 20 and len(set(programs[:16])) == len(set(programs[16:])) == 1


def test_the_cache_is_as_large_as_check_says(simulated_gpu):
    job = on_policy(simulated_gpu, 2, "parallel.tensor=2")
    made = simulated_gpu.check(job).logs["step 1/sampling"].allocations
    ((layers, both, slots, heads, columns, size),) = (shape for shape in made if len(shape) == 6)
    asked = Decoded(job.recipe.train.global_batch_size, job.corpus.longest_prompt + 2)
    counted = kv_cache_size(job.recipe, job.layout, job.student.arch, asked)
    assert columns <= asked.tokens + 15
    assert counted == 2 * layers * both * slots * heads * asked.tokens * size


def test_a_planted_wait_is_caught(simulated_gpu):
    with pytest.raises(AssertionError, match=r"a sync for a token: a value at .*faults.py"):
        simulated_gpu.check(on_policy(simulated_gpu, 1), fault="value_read_for_a_token")
