"""What the tests ask of `transformers`, in either version. As a program, it answers one JSON line with another."""

import dataclasses
import inspect
import json
import logging
import re
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import torch
import transformers

from tests import tiny

IDS = [[(7 * n * n + 3 * n) % 250 + 5 for n in range(24)]]


def version():
    return transformers.__version__


def _load(folder, **options):
    (name,) = json.loads(Path(folder, "config.json").read_text())["architectures"]
    is_classifier = name.endswith("Classification")
    kind = transformers.AutoModelForSequenceClassification if is_classifier else transformers.AutoModelForCausalLM
    if not version().startswith("4"):
        options["experts_implementation"] = "eager"  # The default has no float64.
    return kind.from_pretrained(folder, dtype=torch.float64, **options)


def save(folder, family, settings, **options):
    """A tiny model without a tokenizer."""
    with tempfile.TemporaryDirectory() as scratch:
        _load(tiny.save_model(scratch, family, **settings)).float().save_pretrained(folder, **options)


def logits(folder, ids=IDS):
    return _load(folder)(torch.tensor(ids)).logits.tolist()


class _Complaints(logging.Handler):
    def __init__(self):
        super().__init__(logging.WARNING)
        self.heard = []

    def emit(self, record):
        self.heard.append(record.getMessage())


def use(folder, texts=("a 12  cats",), with_logits=True):
    """Load a folder as its user would: what comes out, and all that `transformers` complains of."""
    logging.Logger.warning_once.cache_clear()
    (logger := transformers.logging.get_logger()).addHandler(handler := _Complaints())
    try:
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            warnings.simplefilter("ignore", DeprecationWarning)
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
            model, report = _load(folder, output_loading_info=True)
            found = {"tokens": tokenizer(list(texts)).input_ids}
            found["logits"] = model(torch.tensor(IDS)).logits.tolist() if with_logits else None
            holders = {"tokenizer": tokenizer, "config": model.config}
            if model.can_generate():
                holders["generation"], prompt = model.generation_config, tokenizer(texts[0], return_tensors="pt")
                found["new"] = model.generate(**prompt, max_new_tokens=6)[0, prompt.input_ids.shape[1] :].tolist()
                with tempfile.TemporaryDirectory() as scratch:  # which validates it strictly
                    model.generation_config.save_pretrained(scratch)
            else:
                found["batched"] = model(**tokenizer(list(texts), padding=True, return_tensors="pt")).logits.tolist()
    finally:
        logger.removeHandler(handler)
    for name, holder in holders.items():
        found[name] = {token: getattr(holder, f"{token}_token_id") for token in ("bos", "eos", "pad")}
    complaints = [*handler.heard, *(warning.message for warning in warned), *filter(None, report.values())]
    return found | {"complaints": [str(complaint) for complaint in complaints]}


def keys(family):
    """Those that the family's config class has, or that its model or the attention masks look for in it."""
    config = transformers.AutoConfig.for_model(family)
    names = {*config.to_dict(), *config.attribute_map}
    if dataclasses.is_dataclass(config):
        names |= {field.name for field in dataclasses.fields(config)}
    else:  # The base class of 4.57 also holds the settings of generation.
        names -= set(config._get_global_generation_defaults())
    modelling = inspect.getmodule(transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)])
    names |= set(re.findall(r'attr\((?:self\.)?config, "(\w+)"', inspect.getsource(modelling)))
    for mask in (transformers.masking_utils.create_causal_mask, transformers.masking_utils._preprocess_mask_arguments):
        names |= set(re.findall(r'attr\(config, "(\w+)"', inspect.getsource(mask)))
    return sorted(name for name in names if not name.startswith("_"))


def defaults(family, folder):
    """Write the config that a file with nothing but a model_type stands for."""
    transformers.AutoConfig.for_model(family).save_pretrained(folder)


if __name__ == "__main__":
    answers, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        name, arguments, options = json.loads(line)
        try:
            answer = {"result": globals()[name](*arguments, **options)}
        except Exception:
            answer = {"error": traceback.format_exc()}
        print(json.dumps(answer), file=answers, flush=True)
