"""Architectures, checkpoints, pruning, adapters, and the model that holds student and teacher.

`architecture`, `gpt_fields`, `labels`, `selection` and the `hf_` modules need no NeMo, so a run is planned without it.
"""
