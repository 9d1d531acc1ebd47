"""The shipped recipes at their real sizes, and a step of each feature, on the simulated GPU."""

import dataclasses

import pytest

from nemo_distill.plan.specs import as_one
from nemo_distill.plan.speed import micro_batches
from nemo_distill.recipe.shipped import shipped_recipes
from tests import marks
from tests.simulated.gpu import workload_of

SMALL = "llama31-8b-to-llama32-1b"
LARGE = "llama31-70b-multi-node"
FOR_GPUS = [name for name, file in shipped_recipes().items() if "GPUs with" in file.read_text()]
HIDDEN = "loss.hidden=[{student: decoder.layers.3, teacher: decoder.layers.7}, {student: decoder, teacher: decoder}]"
WINDOW = "student.config.window_size=[1023, 0]"
LONGROPE = (
    "student.config={scale_factor: null, rope_scaling: {rope_type: longrope, original_max_position_embeddings: 1024, "
    f"attention_factor: 1.2, short_factor: {[1] * 32}, long_factor: {[4] * 32}}}}}"
)
GPT2 = "student.config={scale_factor: null, position_embedding_type: learned_absolute, normalization: LayerNorm}"
LORA = "student.lora.rank=16"


def each_stage(job):
    """A rank of each pipeline stage; where there is a choice, not the first."""
    size = job.layout.ranks // job.layout.pipeline
    return range(size - 1, job.layout.ranks, size)


def assert_estimate_holds(job, outcomes):
    """`check`'s, against the fullest rank. The optimizer's state is there from step 2 on, or after a resume."""
    assert workload_of(job).peak == pytest.approx(max(outcome.peak_bytes for outcome in outcomes), rel=0.1)


def test_the_recipes_for_gpus_are_found():
    assert {SMALL, LARGE} < set(FOR_GPUS)


@pytest.mark.parametrize("name", FOR_GPUS)
def test_a_recipe_for_gpus(simulated_gpu, name):
    job = simulated_gpu.job(name, "sampling.max_new_tokens=1", "eval.samples=0")
    outcomes = [simulated_gpu.check(job, rank, steps=2) for rank in each_stage(job)]
    for stage, logs in enumerate(outcome.logs for outcome in outcomes):
        assert len(logs["step 2"].syncs) == 2
        calls = logs["step 2/micro-batches"].calls
        student, teacher = (
            sum(job.layout.layers_by_stage(model.arch.num_layers)[stage :: job.layout.pipeline])
            for model in (job.student, job.teacher.checkpoint)
        )
        # Micro-batches of several documents each. A teacher in its own layout has as many passes.
        count = micro_batches(workload_of(job))
        assert calls["_flash_attention_forward"] == count * (student + teacher)
        assert calls["_flash_attention_backward"] == count * student
        assert not calls["scaled_dot_product_attention"]
    assert max(outcome.peak_bytes for outcome in outcomes) < workload_of(job).capacity
    if not job.recipe.train.on_policy:  # Those rows are shorter here than the estimate must allow for.
        assert_estimate_holds(job, outcomes)


BOTH_LARGE = "student.weights=hf://meta-llama/Llama-3.1-70B"
SIZES = {
    "70b-into-70b-on-512": [
        BOTH_LARGE,
        "parallel={nodes: 64, devices: 8, tensor: 8, pipeline: 8}",
        "train.recompute=full",
    ],
    "70b-on-512": ["parallel={nodes: 64, devices: 8, tensor: 8, context: 2}"],
    "128k-tokens": [
        "parallel={nodes: 8, devices: 8, tensor: 4, context: 8}",
        "data.seq_length=131072",
        "train.recompute=full",
    ],
}


@pytest.mark.parametrize("name", marks.cases(SIZES, "128k-tokens"))
def test_the_memory_estimate_at_the_largest_sizes(simulated_gpu, name):
    job = simulated_gpu.job(LARGE, *SIZES[name], micro_batches=8 if BOTH_LARGE in SIZES[name] else 1)
    assert_estimate_holds(job, [simulated_gpu.check(job, each_stage(job)[0], done=1, steps=2)])


@pytest.mark.parametrize(
    "overrides",
    [
        marks.slow([LORA, "student.lora.l1=1e-6", "parallel.tensor=2"]),
        [LORA, "train.recompute=full", "parallel.pipeline=2"],
        ["teacher.cache={path: cache, mode: top_k}", "parallel.context=2"],
        ["teacher.cache={path: cache, mode: sample}", "parallel.tensor=2", "parallel.sequence=false"],
        [HIDDEN, "loss.balance=nemo", "parallel.tensor=2", "parallel.pipeline=2"],
        ["train.recompute=full", "student.config={hidden_dropout: 0.1, attention_dropout: 0.1}"],
        ["train.recompute=selective", WINDOW, "parallel.context=2", "loss.logits={top_k: 64, divergence: jsd}"],
        ["parallel.pipeline=2", "parallel.virtual_pipeline=4", "loss.lm.dft=true", "loss.average=sequence"],
        [LONGROPE, "parallel.context=2"],
        [GPT2],
        ["teacher.weights=hf://Qwen/Qwen3-8B", "loss.logits.cross_tokenizer=true", "parallel.tensor=2"],
        ["student.quantize=nvfp4", "student.freeze=[embedding]", "parallel.tensor=2", "student.config.num_layers=2"],
        ["student.quantize=fp8", "train.recompute=full", "student.config.num_layers=2"],
        marks.slow(["student.quantize=int4", "parallel.tensor=2", "student.config.num_layers=2"]),
        marks.slow(["student.quantize=int8", "parallel.tensor=2", "student.config.num_layers=2"]),
    ],
    ids=[
        "lora",
        "lora-recompute",
        "top-k-cache",
        "sample-cache",
        "hidden",
        "recompute",
        "selective",
        "interleaved",
        "longrope",
        "gpt2",
        "cross-tokenizer",
        *("nvfp4", "fp8", "int4", "int8"),
    ],
)
def test_a_features_step_and_its_memory(simulated_gpu, overrides):
    job = simulated_gpu.job(SMALL, *overrides)
    outcomes = [simulated_gpu.check(job, rank, done=1, steps=2) for rank in each_stage(job)]
    for calls in (outcome.logs["step 2/micro-batches"].calls for outcome in outcomes):
        count = micro_batches(workload_of(job))
        assert calls["_flash_attention_backward"] == count * job.student.arch.num_layers // job.layout.pipeline
    assert_estimate_holds(job, outcomes)


def test_several_teachers_make_the_host_wait_no_more_than_one(simulated_gpu):
    job = simulated_gpu.job(
        SMALL, "teacher.parallel.tensor=2", "teacher.config.num_layers=2", "student.config.num_layers=2"
    )
    teachers = [dataclasses.replace(job.teacher, name=name) for name in ("a", "b")]
    job.recipe.teacher, job.recipe.teachers = None, {one.name: one.section for one in teachers}
    for source in job.corpus.train.sources + job.corpus.validation.sources:
        source.teacher = "b"
    logs = simulated_gpu.check(dataclasses.replace(job, teacher=as_one(teachers)), rank=1, steps=2).logs
    assert len(logs["step 2"].syncs) == 2
    assert logs["step 2/micro-batches"].calls["_flash_attention_forward"] == 2 * (2 + 2)  # The other has no row.


def test_fp32_takes_one_call_a_layer_but_for_a_window(simulated_gpu):
    few = ("teacher.config.num_layers=3", "student.config.num_layers=2")
    job = simulated_gpu.job("lora", "train.precision=fp32", "data.seq_length=4096", WINDOW, *few)
    calls = simulated_gpu.check(job).logs["step 1/micro-batches"].calls
    assert calls["_efficient_attention_forward"] == 2 * 3  # the teacher's
    assert calls["scaled_dot_product_attention"] > 2 * 2


def test_the_head_has_no_buffer_of_the_output_layers_size(simulated_gpu):
    job = simulated_gpu.job(
        LARGE, "parallel={nodes: 4, devices: 8, tensor: 4, pipeline: 2}", "teacher.config.num_layers=2"
    )
    made = simulated_gpu.check(job, rank=31).logs["step 1/micro-batches"].allocations
    rows = 128_256 // 4
    assert any(shape[-1:] == (rows,) for shape in made)  # the logits
    assert not made[rows, 4096]


def test_a_save_and_a_resume_handle_a_ranks_share_alone(simulated_gpu):
    job = simulated_gpu.job(LARGE, "parallel={nodes: 4, devices: 8}", "teacher.cache.path=cache", "data.seq_length=512")
    job.recipe.train.save_every = 1
    logs = simulated_gpu.check(job, rank=13, done=1, steps=3).logs
    share = pytest.approx(14 * job.student.arch.parameters / 32, rel=0.001)
    assert logs["resume"].calls["bytes read"] == share
    assert not logs["resume"].calls["bytes read into main memory"]
    assert logs["save"].bytes_to_host == share  # Step 2's; the last is written straight from the device.
    assert logs["save"].calls["bytes written"] / 2 == share
    assert not [name for name in logs["save"].calls if "reduce" in name or "gather" in name]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("tensor_left_on_the_host", r"aten.mul.Tensor got a \[\d+\] tensor on the host"),
        ("collective_on_the_host", r"allreduce.* tensor on the host"),
        ("value_read_in_a_micro_batch", "a sync in a micro-batch: a value at .*faults.py"),
        ("blocking_copy_in_a_micro_batch", "a sync in a micro-batch: a blocking copy"),
        ("mask_selects_in_a_micro_batch", "a sync in a micro-batch: the size of index"),
        ("three_more_syncs_in_a_step", "5 syncs in step 1"),
        ("recomputation_by_keyword", "would not keep the GPU's generator"),
        ("mask_not_aligned", "a mask that is not aligned"),
    ],
)
def test_a_planted_fault_is_caught(simulated_gpu, fault, message):
    few = "{num_layers: 2, window_size: [7, 0]}"
    overrides = (f"student.config={few}", f"teacher.config={few}", "train.precision=fp32", "train.recompute=full")
    with pytest.raises(AssertionError, match=message):
        simulated_gpu.check(simulated_gpu.job("lora", *overrides), fault=fault)
