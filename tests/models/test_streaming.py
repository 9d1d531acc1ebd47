"""No process holds a whole model: ranks read their slices where they lie, and all else goes a tensor at a time."""

import random
import shutil

import pytest
import safetensors.torch
import torch
import transformers

from nemo_distill import load_recipe
from nemo_distill.families import FAMILIES
from nemo_distill.hf import lazy, reader
from nemo_distill.hf.folder import HfWeights
from nemo_distill.hf.reader import HfReader
from nemo_distill.hf.reading import read_architecture
from nemo_distill.hf.writer import SafetensorsWriter
from nemo_distill.launch.launcher import Launcher
from nemo_distill.plan.job import Export
from nemo_distill.specs.layout import Layout
from nemo_distill.specs.quantization import Quantization
from nemo_distill.specs.selection import KeptIndices, kept_sizes
from nemo_distill.storage import digest
from tests import in_rank, reference, tiny
from tests.models.folders import exported
from tests.trial import Trial, stored_tensors

IN_RANKS = "tests.models.streaming_ranks"
GPT2 = {"n_inner": 48, "n_positions": 64}
WIDE = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 4}
WIDE |= {"vocab_size": 1100, "initializer_range": 0.04}


def weights_in(folder):
    return HfWeights(folder, read_architecture(folder, "weights"), "weights")


def in_megatrons_form(folder):
    """By plain `transformers`."""
    theirs, arch = reference.load(folder).float().state_dict(), read_architecture(folder, "weights")
    rules = FAMILIES[arch.family].weights(arch)
    return {rule.ours: reference.joined(rule, [theirs[name] for name in rule.theirs]) for rule in rules}


def as_pickle(folder, **options):
    torch.save(
        safetensors.torch.load_file(file := folder / "model.safetensors"), folder / "pytorch_model.bin", **options
    )
    file.unlink()


@pytest.mark.parametrize(
    ("family", "settings", "stored"),
    [
        ("qwen2", {}, None),
        ("phi3", {}, as_pickle),
        ("gpt2", GPT2, None),
        ("gpt2", GPT2, lambda folder: as_pickle(folder, _use_new_zipfile_serialization=False)),
        ("mixtral", {"num_local_experts": 2}, None),
    ],
)
def test_any_part_of_any_tensor_is_read_right(tmp_path, monkeypatch, family, settings, stored):
    wanted, draw = in_megatrons_form(tiny.save_model(tmp_path, family, **settings)), random.Random(0)
    (stored or str)(tmp_path)
    monkeypatch.setattr(reader, "BLOCK_BYTES", 700)
    source = HfReader(weights_in(tmp_path))
    for name, whole in [*wanted.items()] * 4:
        padded = torch.cat([whole, torch.zeros_like(whole[:5])])
        box = [slice(*sorted(draw.sample(range(size + 1), 2))) for size in padded.shape]
        source.fill(found := torch.full_like(padded[*box], torch.nan), name, [part.start for part in box])
        assert torch.equal(found, padded[*box]), name


def test_files_are_written_as_the_library_writes_them(tmp_path, monkeypatch):
    monkeypatch.setattr(lazy, "BLOCK_BYTES", 700)
    source = tiny.save_model(tmp_path / "source")
    files = (folder / "model.safetensors" for folder in (source, exported(source, tmp_path / "hf")))
    assert next(files).read_bytes() == next(files).read_bytes()

    tensors = safetensors.torch.load_file(source / "model.safetensors")
    (source / "model.safetensors").unlink()
    SafetensorsWriter(source, {name: tensor.to("meta") for name, tensor in tensors.items()}, "40KB").write(tensors)
    assert len(list(source.glob("model-*-of-*.safetensors"))) > 2
    torch.testing.assert_close(
        transformers.AutoModelForCausalLM.from_pretrained(source).state_dict(), tensors, rtol=0, atol=0
    )


def test_a_random_start_has_the_weights_that_megatron_draws(tmp_path):
    kinds = {"llama": {}, "gpt2": GPT2, "mixtral": {"num_local_experts": 2}, "gemma3_text": tiny.GEMMA, "nemotron": {}}
    archs = [weights_in(tiny.save_model(tmp_path / family, family, **own)).arch for family, own in kinds.items()]
    assert in_rank.run(tmp_path, f"{IN_RANKS}:differing_random_tensors", archs, tmp_path) == []


def test_each_tensor_rank_reads_little_more_than_its_slices_from_any_kind_of_file(tmp_path):
    llama = weights_in(tiny.save_model(tmp_path / "llama", **WIDE))
    gpt2 = weights_in(tiny.save_model(tmp_path / "gpt2", "gpt2", **WIDE | {"n_inner": 1024, "n_positions": 8}))
    in_rank.run(tmp_path, f"{IN_RANKS}:write_checkpoints", llama, tmp_path)
    sources = [(llama.arch, one) for one in (llama, tmp_path / "blocks", tmp_path / "whole")] + [(gpt2.arch, gpt2)]
    found = in_rank.run(tmp_path, f"{IN_RANKS}:shares_read", sources, Layout("cpu", devices=4, tensor=4), ranks=4)
    for folder, by_rank in zip([llama.folder] * 3 + [gpt2.folder], found, strict=True):
        assert 0.8 < max(share for share, _ in by_rank) < 1.5
        wanted = in_megatrons_form(folder)
        for key, start, values in (piece for _, pieces in by_rank for piece in pieces):
            name = key.removeprefix("module.").replace("layers.", f"layers.{start[0]}.")
            padded = torch.cat([wanted[name], wanted[name].new_zeros(256, *wanted[name].shape[1:])])
            box = [slice(at, at + size) for at, size in zip(start[-values.ndim :], values.shape, strict=True)]
            assert torch.equal(torch.from_numpy(values), padded[*box]), name


def test_at_a_requeue_a_rank_reads_its_share_and_no_copy_was_made(pair, tmp_path, monkeypatch):
    monkeypatch.setenv("NEMO_DISTILL_HOME", str(tmp_path / "home"))
    model = tiny.save_model(tmp_path / "model", **WIDE)
    models = {owner: {"weights": str(model)} for owner in ("teacher", "student")}
    trial, on_ranks = Trial.of(tmp_path, pair.recipe(**models, parallel={"tensor": 2})).run(), Launcher.on_ranks

    def counting(self, function, arguments, *rest, **options):
        if function.endswith(":train"):
            function, arguments = in_rank.as_call(f"{IN_RANKS}:train_counting_reads", *arguments)
        return on_ranks(self, function, arguments, *rest, **options)

    monkeypatch.setattr(Launcher, "on_ranks", counting)
    trial.run("train.steps=2")
    share = (model / "model.safetensors").stat().st_size / 2
    for rank in range(2):
        teacher, state = map(int, (trial.path / f"read-{rank}").read_text().split())
        assert (teacher / share, state / (3 * share)) == pytest.approx((1, 1), abs=0.1)
    assert not (tmp_path / "home" / "models").exists()


def test_drawing_cutting_and_exporting_hold_less_than_three_of_the_largest_tensor(pair, tmp_path):
    sizes = {"hidden_size": 1024, "ffn_hidden_size": 2048, "num_attention_heads": 8, "num_layers": 10}
    arch = weights_in(pair.student).arch.changed(**sizes, kv_channels=128, vocab_size=16_384)
    kept = KeptIndices(list(range(9)), list(range(896)), [list(range(1920))] * 9, norm_gains=[1.0] * 21)
    cut, largest = arch.changed(**kept_sizes(arch, kept)), 4 * arch.embedding_parameters
    recipe = load_recipe(Trial.of(tmp_path, pair.recipe(student={"quantize": "int4"}, export={"dtype": "bf16"})).file)
    names = ["hf", "quantized-vllm"]
    export = Export(recipe, cut, tmp_path / "cut", pair.student, [2], names, Quantization("int4", 128))
    steps = [
        ("initialise", (arch, 0, tmp_path / "drawn")),
        ("derive", (tmp_path / "drawn", arch, "", cut, kept, 0, tmp_path / "cut")),
        ("export_student", (export, tmp_path)),
    ]
    assert 4 * cut.parameters > 4 * largest
    assert max(in_rank.run(tmp_path, f"{IN_RANKS}:growth_of_memory", arch, steps)) < 3 * largest
    exported_embedding = safetensors.torch.load_file(tmp_path / "hf" / "model.safetensors")["model.embed_tokens.weight"]
    drawn = stored_tensors(tmp_path / "drawn")["module.embedding.word_embeddings.weight"]
    assert torch.equal(exported_embedding, drawn[:, :896].bfloat16())
    shutil.rmtree(tmp_path)


def test_quantising_a_few_rows_at_a_time_changes_no_byte(pair, tmp_path):
    arch = weights_in(pair.student).arch.changed(num_layers=1)
    recipe, exports = load_recipe(Trial.of(tmp_path, pair.recipe()).file), []
    for kind, block in (("fp8", None), ("int8", None), ("int4", 16), ("nvfp4", 16)):
        names = ["hf", "quantized", *["quantized-vllm"] * kind.startswith("int")]
        quantization = Quantization(kind, block, None if kind == "int4" else [[1.0, 2.0, 3.0, 4.0]])
        exports.append(Export(recipe, arch, tmp_path / "drawn", pair.student, [2], names, quantization))
    in_rank.run(tmp_path, f"{IN_RANKS}:export_in_blocks", exports, tmp_path)
    whole, rows = ([f.read_bytes() for f in sorted(tmp_path.glob(f"{n}/*/*/*.safetensors"))] for n in ("whole", "rows"))
    assert len(whole) == 10 and whole == rows


def test_a_tied_model_whose_two_copies_differ_is_refused_before_any_rank_starts(pair, tmp_path, capsys):
    folder = shutil.copytree(pair.student, tmp_path / "model")
    tensors = safetensors.torch.load_file(file := folder / "model.safetensors")
    safetensors.torch.save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"] + 1}, file)
    assert Trial.of(tmp_path, pair.recipe(teacher={"weights": str(folder)})).command("prepare") == 2
    assert "lm_head.weight differs" in capsys.readouterr().err


def test_a_hub_model_that_an_earlier_release_converted_opens_without_its_files(pair, tmp_path, monkeypatch):
    monkeypatch.setenv("NEMO_DISTILL_HOME", str(home := tmp_path / "home"))
    snapshot = shutil.copytree(pair.teacher, tmp_path / ("a" * 40), ignore=shutil.ignore_patterns("*.safetensors"))
    patterns = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]
    (home / "hub").mkdir(parents=True)
    (home / "hub" / digest("hf://org/model", patterns, None)).write_text(str(snapshot))
    in_rank.run(tmp_path, f"{IN_RANKS}:write_checkpoints", weights := weights_in(pair.teacher), tmp_path)
    key = digest(1, [digest(snapshot.name), weights.arch.model_dump(mode="json")])
    shutil.copytree(tmp_path / "whole", home / "models" / f"converted-{key}")
    trial = Trial.of(tmp_path, pair.recipe(teacher={"weights": "hf://org/model"}, parallel={"tensor": 2})).run()
    models = reference.load(pair.student), reference.load(pair.teacher)
    reference.assert_validation_equals(trial.rows("validation")[0], *models, pair.rows)
