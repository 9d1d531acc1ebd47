"""NeMo's and ModelOpt's distillation files, as `loss.kd_config`."""

import pytest

from nemo_distill.errors import BadInput
from nemo_distill.recipe import load_recipe
from nemo_distill.recipe.loss import Loss

RECIPE = "teacher: {weights: t}\nstudent: {}\ndata: {train: a.txt}\ntrain: {steps: 1}\nloss:\n  kd_config: kd.yaml\n"


@pytest.fixture
def loss_of(tmp_path):
    def loaded(text, *overrides):
        (tmp_path / "recipe.yaml").write_text(RECIPE)
        (tmp_path / "kd.yaml").write_text(text)
        return load_recipe(tmp_path / "recipe.yaml", overrides).loss

    return loaded


def upstream(logits=None, **keys):
    return Loss(balance="nemo", logits={"scale_by_temperature": False} | (logits or {}), **keys)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", upstream()),
        ("logit_layers: [output_layer, output_layer]\nintermediate_layer_pairs:\nkd_loss_scale: 3", upstream()),
        ("skip_lm_loss: true\nkd_loss_scale: 0", upstream()),
        ("skip_lm_loss: no\nkd_loss_scale: 3e0", upstream({"weight": 3}, lm={"weight": 1})),
        ("logit_kl_temperature: 2\nlogit_kl_topk: 8", upstream({"temperature": 2, "top_k": 8, "renormalize": True})),
        (
            "intermediate_layer_pairs: [[decoder.layers.1, decoder.layers.3], [decoder, decoder, mse]]",
            upstream(
                hidden=[
                    {"student": "decoder.layers.1", "teacher": "decoder.layers.3", "kind": "cosine"},
                    {"student": "decoder", "teacher": "decoder", "kind": "mse_mean"},
                ]
            ),
        ),
    ],
)
def test_a_file_means_what_it_means_upstream(loss_of, text, expected):
    assert loss_of(text) == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("logit_layers: [decoder, decoder]", r"only \[output_layer, output_layer\]"),
        ("kd_los_scale: 2", "did you mean 'kd_loss_scale'"),
        ("kd_loss_scale: true", "a number above 0"),
        ("logit_kl_topk: 2.5", "a whole number above 0"),
        ("intermediate_layer_pairs: [[decoder, decoder, l1]]", "cosine or mse"),
        ("intermediate_layer_pairs: [[decoder, output_layer]]", "'output_layer' is not a module that gives hidden"),
        ("skip_lm_loss: true", "is repeated"),
    ],
)
def test_errors_name_the_line_in_both_files(loss_of, line, message):
    with pytest.raises(BadInput, match=rf"recipe\.yaml:6: loss\.kd_config: .*kd\.yaml:2: .*{message}"):
        loss_of(f"skip_lm_loss: false\n{line}")


def test_it_stands_in_place_of_the_terms_but_not_of_the_average(loss_of):
    assert loss_of("", "loss.average=sequence") == upstream(average="sequence")
    with pytest.raises(BadInput, match=r"loss\.lm: cannot stand beside loss\.kd_config"):
        loss_of("", "loss.lm.weight=1")
    with pytest.raises(BadInput, match=r"cannot read .*absent\.yaml"):
        loss_of("", "loss.kd_config=absent.yaml")


@pytest.mark.parametrize(
    "text",
    ["model:\n  kd_config:\n    logit_kl_temperature: 3", "kd_config: {logit_kl_temperature: 3, criterion: null}"],
)
def test_the_settings_may_be_nested(loss_of, text):
    assert loss_of(text) == upstream({"temperature": 3})


def test_alpha_divides_the_weight_between_the_terms(loss_of):
    logits = {"weight": 0.7, "scale_by_temperature": False, "top_k": 4}
    assert loss_of("kd_loss_alpha: 0.7\nlogit_kl_topk: 4") == Loss(logits=logits, lm={"weight": 0.3})
    assert loss_of("kd_loss_alpha: 1\nintermediate_layer_pairs: [[decoder, decoder]]") == upstream(
        hidden=[{"student": "decoder", "teacher": "decoder"}]
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("kd_loss_alpha: 1.5", ":1: kd_loss_alpha: must be a number from 0 to 1"),
        ("kd_loss_alpha: 0.5\nkd_loss_scale: 2", ":2: kd_loss_scale: .*cannot stand beside kd_loss_alpha"),
        (
            "kd_loss_alpha: 0.5\nintermediate_layer_pairs: [[decoder, decoder]]",
            "set loss.lm.weight, loss.logits.weight",
        ),
        ("logit_kl_topk: 4\nlogit_kl_top_p: 0.9", ":2: logit_kl_top_p: is not supported"),
        ("model:\n  seq_length: 8\n  kd_config: {}", ":2: model.seq_length: .*move the keys under model.kd_config to"),
        ("model:\n  kd_config:\n    kd_los_scale: 1", ":3: model.kd_config.kd_los_scale: unknown key"),
    ],
)
def test_what_a_newer_or_nested_file_cannot_mean(loss_of, text, message):
    with pytest.raises(BadInput, match=message):
        loss_of(text)
