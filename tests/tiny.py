"""Tiny random models, a byte-level tokenizer, and rows with very uneven targets."""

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
    config = transformers.AutoConfig.for_model(family, **sizes | head | settings)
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
