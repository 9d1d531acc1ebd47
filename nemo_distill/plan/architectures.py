"""The architecture that a recipe's section gives to a model: `nemo_recipe`, then `config`."""

from nemo_distill.errors import BadInput, listing
from nemo_distill.launch.entrypoints import Entrypoint
from nemo_distill.launch.launcher import Launcher
from nemo_distill.plan.weights import Weights, ask_nemo
from nemo_distill.recipe.models import Model
from nemo_distill.specs.architecture import TENSOR_SHAPING, Architecture


def configured(arch: Architecture, section: Model, owner: str, launcher: Launcher) -> Architecture:
    return arch.overridden(section.config, f"{owner}.config", lambda: ask_nemo(launcher, Entrypoint.GPT_CONFIG_FIELDS))


def with_stretched_length(arch: Architecture) -> Architecture:
    """NeMo's seq_length is that of its training, and not the length that RoPE scaling reaches."""
    return arch.changed(seq_length=max(arch.seq_length, int(arch.old_context_len * (arch.scale_factor or 0))))


def named_architecture(section: Model, owner: str, launcher: Launcher) -> Architecture:
    described = ask_nemo(launcher, Entrypoint.DESCRIBE_RECIPE, section.nemo_recipe, f"{owner}.nemo_recipe")
    return with_stretched_length(Architecture(**described["architecture"]))


def architecture_with(
    weights: Weights, base: Architecture, section: Model, owner: str, launcher: Launcher
) -> Architecture:
    """The architecture that a section gives to weights, which must still fit it."""
    stored = weights.arch
    if section.nemo_recipe:
        kept = ("vocab_size", "seq_length", "share_embeddings_and_output_weights", "num_labels", "hf_settings")
        base = named_architecture(section, owner, launcher).changed(**{name: getattr(stored, name) for name in kept})
    arch = configured(base, section, owner, launcher)
    names = [name for name in (*TENSOR_SHAPING, "vocab_size") if getattr(arch, name) != getattr(stored, name)]
    if changes := [f"{name} {getattr(arch, name)}, not {getattr(stored, name)}" for name in names]:
        remedy = "remove it, or prune the model with student.prune" if owner == "student" else "remove it"
        raise BadInput(
            f"{owner}.{'nemo_recipe' if section.nemo_recipe else 'config'} does not fit {weights.key}: it has "
            f"{listing(changes)}; {remedy}"
        )
    return arch
