"""What planning knows of a model that has no `Architecture`."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Description:
    model_type: str
    parameters: int
    num_layers: int
    hidden_size: int
    vocab_size: int
    widest_layer: int
    """The most outputs of a linear layer other than the output layer."""
    positions: int | None
    """The longest document that it can read, if it has a table of positions."""
    bits: int | None
    """Of a quantised weight."""
    modules: list[str]
    """The names that a hidden pair may give."""
