"""What these tests have a rank run."""

import torch

from nemo_distill.conversion.nemo_files import write_context
from nemo_distill.hf.reading import read_architecture
from tests import tiny


def write_contexts(folders):
    """As an export would, into each Hugging Face folder."""
    for folder in folders:
        write_context(folder, read_architecture(folder, "weights"), torch.float32, tiny.tokenizer())
