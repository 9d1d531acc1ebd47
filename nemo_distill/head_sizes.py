"""Sizes of the fused head. They stand apart from `losses/`, as the memory estimate needs them without torch."""

CHUNK_BYTES = {"cpu": 64 << 20, "gpu": 512 << 20}  # of one model's logits
WORTH_COMPILING = 1 << 22  # weights in the output layer; a toy model's whole run is shorter than the compilation
