"""A recipe as the argument of a task. Whole experiments are in tests/launch."""

import subprocess
import sys
from pathlib import Path

import yaml

RECIPES = sorted((Path(__file__).parents[2] / "recipes").glob("*.yaml"))
WRITE = """
import sys, yaml
from nemo_distill import distill, load_recipe
import fiddle
from fiddle.experimental import serialization

recipes = [load_recipe(file) for file in sys.argv[1:]]
open("tasks.json", "w").write(serialization.dump_json([fiddle.Partial(distill, recipe=one) for one in recipes]))
open("tasks.yaml", "w").write(yaml.safe_dump(recipes))
"""
READ = """
import sys
from fiddle.experimental import serialization

tasks = serialization.load_json(open("tasks.json").read())
from nemo_distill import load_recipe

assert [task.recipe for task in tasks] == [load_recipe(file) for file in sys.argv[1:]]
"""


def test_another_process_gets_the_same_recipes(tmp_path):
    (folder := tmp_path / "${HOME}").mkdir()  # It becomes part of each output_dir, and must stay text there.
    for program in (WRITE, READ):
        subprocess.run([sys.executable, "-c", program, *RECIPES], cwd=folder, check=True)
    assert [kept["name"] for kept in yaml.safe_load((folder / "tasks.yaml").read_text())] == [
        file.stem for file in RECIPES
    ]
