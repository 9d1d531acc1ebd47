"""Changing a Hugging Face folder by hand, and taking one through our reader and writer."""

import json

import torch

from nemo_distill.hf.files import write_hf
from nemo_distill.hf.folder import HfWeights
from nemo_distill.hf.reader import read_hf
from nemo_distill.hf.reading import read_architecture
from nemo_distill.hf.tensors import require_whole
from tests import tiny

GONE = object()
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 16}


def edit(folder, file="config.json", **changes):
    content = json.loads((folder / file).read_text()) | changes
    (folder / file).write_text(json.dumps({name: value for name, value in content.items() if value is not GONE}))
    return folder


def exported(source, target, tokenizer=None, end_tokens=()):
    arch = read_architecture(source, "weights")
    require_whole(source, arch, "weights")
    task = "single_label" if arch.num_labels else "language_model"
    write_hf(target, arch, read_hf(HfWeights(source, arch, "weights")), task, tokenizer or tiny.tokenizer(), end_tokens)
    return target


def assert_same_logits(first, second):
    """Even in float64, `transformers` norms, rotates and routes in float32."""
    first, second = (torch.tensor(logits, dtype=torch.float64) for logits in (first, second))
    torch.testing.assert_close(first, second, rtol=0, atol=1e-5)
