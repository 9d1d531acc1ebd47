"""Models of real sizes, as their configs and a tokenizer alone."""

import json
import shutil

import yaml

from nemo_distill.hf.config import hf_config
from nemo_distill.recipe.shipped import shipped_recipes
from nemo_distill.storage import digest
from tests import tiny
from tests.simulated.gpu import MODELS
from tests.trial import Trial


def config_folder(folder, name):
    tiny.tokenizer().save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(hf_config(MODELS[name]) | {"torch_dtype": "bfloat16"}))
    return folder


def shipped(folder, monkeypatch, name, free=1 << 50):
    """A shipped recipe, once its models' configs have been fetched, on disks with so many bytes `free`."""
    monkeypatch.setenv("NEMO_DISTILL_HOME", str(folder / "home"))
    usage = shutil.disk_usage(folder)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=free))
    recipe = yaml.safe_load(shipped_recipes()[name].read_text())
    (notes := folder / "home" / "hub").mkdir(parents=True)
    for model in filter(None, (recipe[owner].get("weights") for owner in ("teacher", "student"))):
        snapshot = config_folder(folder / digest(model).ljust(40, "0"), model)
        patterns = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]
        (notes / digest(model, patterns, None)).write_text(str(snapshot))
    rows = tiny.write_rows(folder / "rows.jsonl", [{"input_ids": [5] * 4096}] * 64)
    recipe["data"] |= {"train": str(rows), "validation": str(rows)}
    return Trial.of(folder, recipe)
