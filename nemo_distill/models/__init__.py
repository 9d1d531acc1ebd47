"""Architectures, checkpoints, pruning, adapters, and the model that holds student and teacher.

`architecture`, `hf_config`, `hf_tensors` and `selection` need no NeMo, so a run is planned without it.
"""
