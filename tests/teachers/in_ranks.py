"""Functions that run in a rank's process."""

import torch

from nemo_distill.errors import BadInput
from nemo_distill.models import pretrained
from nemo_distill.models.pretrained_head import head_of
from tests.tiny import VOCABULARY


def _load(folder, dtype=torch.float32):
    return pretrained.load(folder, None, "teacher.weights", dtype, torch.device("cpu"), trust_remote_code=False)


@torch.compiler.set_stance("force_eager")
def head_logits(folder, ids):
    weight, adjustment = head_of(model := _load(folder), "teacher.weights", VOCABULARY)
    adjustment.apply(logits := pretrained.states_of(model, torch.tensor([ids]), [])[pretrained.FINAL][0] @ weight.T)
    return logits.tolist()


def _refusal(model):
    try:
        head_of(model, "teacher.weights", VOCABULARY)
    except BadInput as error:
        return str(error)
    return None


def refusals(plain, sound):
    """Of a model that is changed in several ways, and of `sound` ones in both precisions."""
    found = {
        (folder.name, dtype): _refusal(_load(folder, dtype))
        for folder in sound
        for dtype in (torch.float32, torch.bfloat16)
    }
    for name, change in {
        "clamped": lambda logits: logits.clamp(-20, 20),
        "one id banned": lambda logits: logits.index_fill(-1, torch.tensor([7]), -1e4),
        "a second head": lambda logits: logits + 0.1 * logits.roll(1, -1),
    }.items():
        model = _load(plain)
        model.register_forward_hook(lambda _m, _i, out, change=change: setattr(out, "logits", change(out.logits)))
        found[name] = _refusal(model)
    model = _load(plain)
    model.model.norm.register_forward_hook(lambda _m, _i, states: states + states.mean(1, keepdim=True))
    return found | {"not causal": _refusal(model)}
