"""NeMo's and ModelOpt's distillation files, read as keys of the `loss` section."""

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


def read_kd_config(path: Path) -> dict[str, Any]:
    document, lines = read_mapping(path)

    def refuse(key: str, problem: str) -> ValueError:
        return ValueError(f"{path}:{lines.get((key,), 1)}: {key}: {problem}")

    for key in document:
        if key not in _DEFAULTS:
            raise refuse(key, f"unknown key; {suggestion(str(key), _DEFAULTS)}")
    kd = _DEFAULTS | {key: value for key, value in document.items() if value is not None}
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
            raise refuse(key, f"must be a {'whole ' * whole}number above 0")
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
    return {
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
