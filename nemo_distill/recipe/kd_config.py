"""NeMo's and ModelOpt's distillation files, read as keys of the `loss` section."""

from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import Any

from nemo_distill.errors import suggestion
from nemo_distill.recipe.module_names import checked_module_name
from nemo_distill.recipe.yaml_file import read_mapping

_DEFAULTS: dict[str, Any] = {
    "logit_layers": ["output_layer", "output_layer"],
    "intermediate_layer_pairs": [],
    "skip_lm_loss": True,
    "kd_loss_scale": 1.0,
    "logit_kl_temperature": 1.0,
    "logit_kl_topk": None,
}
# Newer files weigh the terms with `kd_loss_alpha`, and have none of `_OLDER`.
_NEWER: dict[str, Any] = {"kd_loss_alpha": 1.0, "logit_kl_top_p": 1.0, "logit_kl_top_p_min_k": 1}
_OLDER = ("skip_lm_loss", "kd_loss_scale")
_IDLE = ("criterion", "loss_balancer", "freeze_mtp", "skip_frozen_mtp")  # accepted while they are off
_NESTING = ("model", "kd_config")  # as in a Megatron-Bridge override file

_Refuse = Callable[[str, str], ValueError]


def _settings(path: Path) -> tuple[dict[str, Any], _Refuse]:
    """The keys that are set, wherever in the file they stand, and a function that makes an error about a key."""
    document, lines = read_mapping(path)
    place: tuple[str, ...] = ()

    def refuse(key: str, problem: str) -> ValueError:
        return ValueError(f"{path}:{lines.get((*place, key), 1)}: {'.'.join((*place, str(key)))}: {problem}")

    for name in _NESTING:
        if isinstance(document.get(name), dict):
            for other in (key for key, value in document.items() if key != name and value is not None):
                nest = ".".join((*place, *_NESTING[_NESTING.index(name) :]))
                raise refuse(other, f"would not be used; move the keys under {nest} to the top of a file of their own")
            document, place = document[name], (*place, name)
    for key, value in document.items():
        is_idle = key == "_target_" or (key in _IDLE and not value)
        if key not in _DEFAULTS | _NEWER and not is_idle:
            raise refuse(key, f"unknown key; {suggestion(str(key), _DEFAULTS | _NEWER)}")
    return {key: value for key, value in document.items() if value is not None}, refuse


def _with_alpha(loss: dict[str, Any], given: dict[str, Any], refuse: _Refuse) -> dict[str, Any]:
    """(1 − alpha) × the labels' term + alpha × the teacher's, whose top k keep a bucket for the rest."""
    alpha = (_NEWER | given)["kd_loss_alpha"]
    for key in (key for key in _OLDER if key in given):
        raise refuse(key, "belongs to older files, and cannot stand beside kd_loss_alpha, which replaces it; remove it")
    if type(alpha) not in (int, float) or not 0 <= alpha <= 1:
        raise refuse("kd_loss_alpha", "must be a number from 0 to 1")
    if given.get("logit_kl_top_p", 1) != 1:
        raise refuse("logit_kl_top_p", "is not supported; remove it, and logit_kl_topk alone chooses the tokens")
    if loss["hidden"] and alpha < 1:
        remedy = "in place of loss.kd_config, set loss.lm.weight, loss.logits.weight and loss.hidden"
        raise refuse("kd_loss_alpha", f"below 1 it cannot stand beside intermediate_layer_pairs; {remedy}")
    return loss | {
        "balance": "nemo" if loss["hidden"] else "fixed",
        "lm": {"weight": float(1 - Fraction(str(alpha)))},
        "logits": loss["logits"] | {"weight": alpha, "renormalize": False},
    }


def read_kd_config(path: Path) -> dict[str, Any]:
    given, refuse = _settings(path)
    kd = _DEFAULTS | given
    if kd["logit_layers"] != _DEFAULTS["logit_layers"]:
        raise refuse("logit_layers", "only [output_layer, output_layer] is supported")
    skip_lm = {"true": True, "yes": True, "false": False, "no": False}.get(str(kd["skip_lm_loss"]).lower())
    if skip_lm is None:
        raise refuse("skip_lm_loss", "must be true or false")
    if skip_lm:
        kd["kd_loss_scale"] = 1.0  # Upstream ignores it then.
    for key in ("kd_loss_scale", "logit_kl_temperature", "logit_kl_topk"):
        whole = key == "logit_kl_topk"
        if kd[key] is not None and not (type(kd[key]) in (int, int if whole else float) and kd[key] > 0):
            raise refuse(key, f"must be a {'whole number' if whole else 'number'} above 0")
    pairs = kd["intermediate_layer_pairs"]
    if not isinstance(pairs, list) or not all(
        isinstance(pair, list) and len(pair) >= 2 and pair[2:] in ([], ["cosine"], ["mse"]) for pair in pairs
    ):
        raise refuse("intermediate_layer_pairs", "each entry is [student, teacher], then cosine or mse if you wish")
    try:
        for name in (name for pair in pairs for name in pair[:2]):
            checked_module_name(name)
    except ValueError as error:
        raise refuse("intermediate_layer_pairs", str(error)) from None
    loss = {
        "balance": "nemo",
        "lm": {"weight": 0.0 if skip_lm else 1.0},
        "logits": {
            "weight": kd["kd_loss_scale"],
            "temperature": kd["logit_kl_temperature"],
            "scale_by_temperature": False,
            "top_k": kd["logit_kl_topk"],
            "renormalize": kd["logit_kl_topk"] is not None,
        },
        "hidden": [
            {"student": pair[0], "teacher": pair[1], "kind": "mse_mean" if pair[2:] == ["mse"] else "cosine"}
            for pair in pairs
        ],
    }
    return _with_alpha(loss, given, refuse) if given.keys() & _NEWER else loss
