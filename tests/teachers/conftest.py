import pytest

from nemo_distill.verify.server import StandIn
from tests import tiny

WIDE = {"hidden_size": 48, "num_hidden_layers": 3, "num_key_value_heads": 4}
_MODELS = {
    "llama": WIDE,
    "tied": WIDE | {"family": "llama", "tie_word_embeddings": True, "vocab_size": 320},
    "mixtral": WIDE | {"num_local_experts": 4},
    "phi": WIDE | {"partial_rotary_factor": 0.5},  # a bias
    "gemma2": WIDE
    | {"head_dim": 8, "final_logit_softcapping": 1.5, "sliding_window": 8, "attn_logit_softcapping": None},
    "granite": WIDE | {"logits_scaling": 0.4},
    "mamba": {"hidden_size": 48, "state_size": 4},  # No mask could keep its documents apart.
}


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Teachers by name, made when they are first asked for."""
    root = tmp_path_factory.mktemp("teachers")

    def model(name):
        if not (root / name).exists():
            tiny.save_model(root / name, seed=3 + list(_MODELS).index(name), **{"family": name} | _MODELS[name])
        return root / name

    return model


@pytest.fixture
def server(models):
    """The `llama` behind both protocols, at `server.url`."""
    stand_in = StandIn(models("llama"), length=64)
    with stand_in.serving() as stand_in.url:
        yield stand_in
