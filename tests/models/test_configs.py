"""A config key that changes the mathematics is honoured or refused."""

import pytest

from nemo_distill.errors import BadInput
from nemo_distill.families import HF_FAMILIES, keys
from nemo_distill.hf.reading import read_architecture
from nemo_distill.launch.entrypoints import Entrypoint
from nemo_distill.launch.launcher import Launcher
from nemo_distill.plan.weights import ask_nemo
from nemo_distill.specs import gpt_fields
from nemo_distill.specs.architecture import CONFIG_FIELDS, Architecture
from tests import tiny
from tests.models import questions
from tests.models.folders import GONE, LLAMA3, assert_same_logits, edit, exported
from tests.tiny import FULL, SLIDING
from tests.trial import Trial

LINEAR = {"rope_type": "linear", "factor": 3.0}
YARN, LONGROPE = tiny.YARN["rope_scaling"], tiny.longrope(8)["rope_scaling"]
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}


@pytest.mark.parametrize("family", HF_FAMILIES)
def test_the_tables_know_every_key_of_both_versions(five, family):
    known = HF_FAMILIES[family].keys | keys.HARMLESS | keys.REFUSED.keys() | {"is_causal"}
    assert {*questions.keys(family), *five.keys(family)} - known == set()


@pytest.mark.parametrize("family", HF_FAMILIES)
def test_a_key_that_is_left_out_means_the_same_in_both_versions(five, tmp_path, family):
    (tmp_path / "config.json").write_text(f'{{"model_type": "{family}"}}')
    five.defaults(family, tmp_path / "five")
    bare, spelled_out = (read_architecture(folder, "weights") for folder in (tmp_path, tmp_path / "five"))
    for arch in (bare, spelled_out):
        assert arch.family == family.replace("ministral", "mistral")
    assert bare.changed(hf_settings={}) == spelled_out.changed(hf_settings={})


HONOURED = {
    "no layer slides": ("mistral", {"sliding_window": 4, "layer_types": [FULL, FULL], "head_dim": 8}),
    "every layer slides": ("mistral", {"sliding_window": 4, "layer_types": [SLIDING, SLIDING], "head_dim": 8}),
    "qwen's window": ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 0}),
    "qwen's window is off": ("qwen3", {"use_sliding_window": False, "sliding_window": 4, "max_window_layers": 0}),
    "qwen's window in no layer": ("qwen3", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 2}),
    "experts ignore layer_types": (
        "qwen3_moe",
        {"use_sliding_window": True, "sliding_window": 4, "layer_types": [FULL, FULL]},
    ),
    "mixtral's num_experts": ("mixtral", {"num_local_experts": GONE, "num_experts": 4}),
    "theta inside": ("llama", {"rope_theta": 10000, "rope_parameters": {"rope_theta": 50.0} | LINEAR}),
    "theta beside": ("llama", {"rope_theta": 50.0, "rope_parameters": LINEAR}),
    "theta inside rope_scaling": ("qwen2", {"rope_theta": GONE, "rope_scaling": {"rope_theta": 50.0} | LINEAR}),
    "type": ("mistral", {"rope_scaling": {"type": "linear", "factor": 3.0}}),
    "the same twice": ("llama", {"rope_scaling": LINEAR, "rope_parameters": LINEAR}),
    "old length beside": ("llama", {"rope_parameters": LLAMA3, "original_max_position_embeddings": 64}),
    "part inside": ("nemotron", {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.25}}),
    "part that 5 ignores": ("llama", {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5}}),
    "a mix": ("mistral", {"sliding_window": 4, "layer_types": [FULL, SLIDING], "head_dim": 8}),
    "qwen's mix": ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
    "yarn": ("qwen3_moe", {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5, "beta_fast": 4}}),
    "yarn's factor implied": (
        "mixtral",
        {"rope_parameters": YARN | {"factor": None, "truncate": False}, "head_dim": 8},
    ),
    "yarn's length beside": ("smollm3", {"rope_parameters": YARN, "original_max_position_embeddings": 512}),
    "yarn in gemma": ("gemma3_text", {"rope_scaling": YARN, "sliding_window": 4, "sliding_window_pattern": 2}),
    "longrope, short": ("llama", tiny.longrope(8)),
    "longrope, long": ("qwen2", tiny.longrope(8) | {"original_max_position_embeddings": 23}),
    "longrope of 5": ("llama", {"rope_parameters": LONGROPE | {"original_max_position_embeddings": 9, "factor": 5.0}}),
    "phi's old name": ("phi3", tiny.longrope(8) | {"rope_scaling": LONGROPE | {"type": "su"}}),
    "phi's own attention factor": ("phi3", {"rope_parameters": LONGROPE | {"attention_factor": 1.5}}),
    "smollm's interval": ("smollm3", {"no_rope_layers": GONE, "no_rope_layer_interval": 2}),
    "smollm's window": ("smollm3", {"no_rope_layers": [0, 1], "use_sliding_window": True, "sliding_window": 4}),
    "gpt-2's other names": ("gpt2", {"n_head": GONE, "num_attention_heads": 2, "activation_function": "relu"}),
    "swish": ("llama", {"hidden_act": "swish"}),
    "stale code": ("llama", {"auto_map": {"AutoModelForCausalLM": "modeling_old.LlamaForCausalLM"}, "is_causal": True}),
}


@pytest.mark.parametrize("name", HONOURED)
def test_honoured(five, tmp_path, name):
    family, changes = HONOURED[name]
    sizes = {"mixtral": {"num_local_experts": 4}, "qwen3_moe": EXPERTS}.get(family, {})
    folder = edit(tiny.save_model(tmp_path / "model", family, **sizes), **{"layer_types": GONE} | changes)
    assert_same_logits(questions.logits(exported(folder, tmp_path / "hf")), five.logits(folder))


def test_a_rotation_by_layer_type_is_that_of_the_type_in_use(tmp_path):
    folder = tiny.save_model(tmp_path, "qwen2", rope_theta=50.0, rope_scaling=LINEAR)
    plain, by_type = read_architecture(folder, "weights"), {FULL: LINEAR | {"rope_theta": 50.0}, SLIDING: {}}
    assert read_architecture(edit(folder, rope_theta=GONE, rope_scaling=GONE, rope_parameters=by_type), "") == plain


REFUSED = {
    "layers of chunked_attention": {"layer_types": ["chunked_attention"] * 2},
    "is_causal": {"is_causal": False},
    "per_layer_config": {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}},
    "transformers_weights": {"transformers_weights": "other.safetensors"},
    "quantised": {"quantization_config": {"quant_method": "fp8"}},
    "partial_rotary_factor 0.5": {"partial_rotary_factor": 0.5},
    "rope_parameters of type 'dynamic'": {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}},
    "one RoPE in rope_scaling": {"rope_parameters": {"rope_type": "default"}, "rope_scaling": LINEAR},
    "head of a MistralForTokenClassification": {"architectures": ["MistralForTokenClassification"]},
    "auto_map": {"architectures": ["BiForCausalLM"], "auto_map": {"AutoModelForCausalLM": "code.BiForCausalLM"}},
    "num_hidden_layers: Input should be greater than 0": {"num_hidden_layers": 0},
    "short_factor and long_factor need 64 numbers": tiny.longrope(8),
    "it lacks 'factor'": {"rope_scaling": {"rope_type": "linear"}},
    "config.json describes no mistral model": {"rope_scaling": "linear"},
}


@pytest.mark.parametrize("message", REFUSED)
def test_refused(tmp_path, message):
    (tmp_path / "config.json").write_text('{"model_type": "mistral", "num_hidden_layers": 2}')
    with pytest.raises(BadInput, match=f"^teacher.weights: .*{message}"):
        read_architecture(edit(tmp_path, **REFUSED[message]), "teacher.weights")


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("gemma3_text", "final_logit_softcapping", 30.0),
        ("gemma3_text", "use_bidirectional_attention", True),
        ("gemma3_text", "rope_parameters", {SLIDING: LINEAR}),
        ("gpt2", "scale_attn_by_inverse_layer_idx", True),
        ("phi3", "rope_scaling", LINEAR),
        ("nemotron", "rope_scaling", YARN),
    ],
)
def test_refused_in_one_family(tmp_path, family, key, value):
    (tmp_path / "config.json").write_text(f'{{"model_type": "{family}"}}')
    with pytest.raises(BadInput, match=f"this {family} model has .*{key}"):
        read_architecture(edit(tmp_path, **{key: value}), "teacher.weights")


def test_a_run_and_a_cache_that_gave_a_mix_one_window_stay_valid_where_it_hid_nothing(pair, tmp_path, capsys):
    """As the first release stored them."""
    mixed = tiny.save_model(tmp_path / "mixed", "mistral", head_dim=8, sliding_window=48)
    for length, code in ((48, 0), (49, 2)):
        teacher = {"weights": str(edit(mixed, layer_types=GONE)), "cache": {"path": str(tmp_path / f"cache-{length}")}}
        trial = Trial.of(tmp_path, pair.recipe(teacher=teacher, data={"seq_length": length}), f"run-{length}")
        assert trial.command("cache") == 0
        if not code:
            trial.run()
        edit(mixed, layer_types=[FULL, SLIDING])
        assert trial.command("run", "train.steps=2") == code
    assert "window_attn_skip_freq" in capsys.readouterr().err


def test_patterns_and_scalings_in_a_recipe():
    arch = Architecture(family="llama", num_layers=5, hidden_size=8, ffn_hidden_size=8, num_attention_heads=2)
    assert "rope_scaling" not in arch.model_dump(), "stored keys stay as they are"
    config = {"window_size": [3, 0], "window_attn_skip_freq": 3, "no_rope_freq": [0, 1]}
    mixed = arch.overridden(config | {"rope_scaling": YARN}, "student.config", set)
    assert [mixed.window_of(layer) for layer in range(5)] == [3, 3, None, 3, 3]
    assert [mixed.rope_of(layer) for layer in range(5)] == ["global", None, "global", None, "global"]
    assert Architecture(**mixed.model_dump(mode="json")) == mixed
    for wrong, message in (
        ({"window_attn_skip_freq": 2}, "set window_size too"),
        ({"rope_scaling": LINEAR}, "for linear scaling, set seq_len_interpolation_factor"),
        ({"rope_scalin": YARN}, "did you mean 'rope_scaling'"),
        ({"no_rope_freq": [0] * 6}, "6 entries for 5 layers"),
        ({"rope_scaling": {"type": "yarn", "factor": 2}}, "rope_scaling.original_max_position_embeddings: Field req"),
        ({"rope_scaling": YARN, "scale_factor": 8}, "with scale_factor and seq_len_interpolation_factor null"),
    ):
        with pytest.raises(BadInput, match=message):
            arch.overridden(wrong, "student.config", set)


def test_the_tables_know_every_field_of_gpt_config(tmp_path):
    fields = ask_nemo(Launcher(tmp_path), Entrypoint.GPT_CONFIG_FIELDS)
    passed_on = gpt_fields.HARMLESS | gpt_fields.ROUTER_TRAINING
    others = {name for name in fields if not gpt_fields.setter_of(name)}
    assert others - CONFIG_FIELDS - gpt_fields.UNSUPPORTED.keys() == passed_on


@pytest.mark.parametrize("config", [{"moe_router_force_load_balancing": True}, {"moe_router_topk_limited_devices": 1}])
def test_a_gpt_config_field_that_routes_otherwise_is_refused(config):
    arch = Architecture(family="mixtral", num_layers=1, hidden_size=8, ffn_hidden_size=8, num_attention_heads=2)
    assert arch.overridden({"moe_z_loss_coeff": 0.1}, "student.config", set).other == {"moe_z_loss_coeff": 0.1}
    with pytest.raises(BadInput, match=f"student.config.{next(iter(config))} is not supported"):
        arch.overridden(config, "student.config", set)
