"""Tiny random models, a byte-level tokenizer, and rows with very uneven targets."""

import copy
import json
import random

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCABULARY = 259  # odd, so that tensor parallelism must pad it
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
FULL, SLIDING = "full_attention", "sliding_attention"
MIXED = {"sliding_window": 8, "layer_types": [SLIDING, FULL, SLIDING, SLIDING], "num_hidden_layers": 4}
YARN = {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}}
GEMMA = MIXED | {"head_dim": 16, "query_pre_attn_scalar": 6, "rope_local_base_freq": 50.0, "rope_theta": 900.0}
GEMMA |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}


def longrope(channels):
    """For so many channels of a head. Of `uneven_rows`, three are longer than its original length, and one as long."""
    factors = {"short_factor": [1 + n / 4 for n in range(channels // 2)]}
    factors["long_factor"] = [2.0 + 3 * n for n in range(channels // 2)]
    lengths = {"original_max_position_embeddings": 30, "max_position_embeddings": 240}
    return lengths | {"rope_scaling": {"type": "longrope"} | factors}


def tokenizer(reverse=False):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet(), reverse=reverse)
    backend = Tokenizer(models.BPE({token: n for n, token in enumerate(["<pad>", "<s>", "</s>", *alphabet])}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, **special)


def save_model(folder, family="llama", seed=0, num_labels=None, **settings):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.15, "pad_token_id": 0}
    head = {"num_labels": num_labels} if num_labels else {}
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(sizes | head | settings))
    torch.manual_seed(seed)
    kind = transformers.AutoModelForSequenceClassification if num_labels else transformers.AutoModelForCausalLM
    model = kind.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:  # Norms of ones and biases of zeros would hide a mix-up.
                parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def uneven_rows(seed=0):
    """In a row with few targets they all lie early, so under context parallelism a rank has none."""
    generator, rows = random.Random(seed), []
    for length, targets in ((33, 32), (40, 8), (23, 2), (37, 1), (12, 11), (7, 3), (30, 20), (5, 1)):
        ids = [generator.randrange(3, VOCABULARY) for _ in range(length)]
        rows.append({"input_ids": ids, "labels": [token if 0 < n <= targets else -100 for n, token in enumerate(ids)]})
    return rows


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
