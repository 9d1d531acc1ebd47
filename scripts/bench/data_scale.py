"""Time and peak memory of preparing generated text, at several sizes.

    python scripts/bench/data_scale.py [--megabytes 50 500] [--tokenizer hf://HuggingFaceTB/SmolLM2-135M]

Each size is prepared in a fresh process with an empty store, and then once more, which finds the store. Times leave
out loading the tokenizer; peak memory is the whole process's.
"""

import argparse
import json
import multiprocessing
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from nemo_distill.data.corpus import prepare_corpus
from nemo_distill.data.forms import RowMaker
from nemo_distill.data.tokenizer import Tokenizer
from nemo_distill.hub import local_folder
from nemo_distill.recipe.data import Data


def generate(path: Path, megabytes: int) -> None:
    """JSON lines of 50 to 800 words, drawn at random from the running text of Python's manual."""
    from pydoc_data.topics import topics

    words = np.array([word for word in " ".join(topics.values()).split() if len(word) < 16], object)
    random, size = np.random.default_rng(0), 0
    with path.open("w") as file:
        while size < megabytes * 10**6:
            text = " ".join(random.choice(words, random.integers(50, 800)))
            size += file.write(json.dumps({"text": text}) + "\n")


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000


def measure(path: Path, tokenizer: Path) -> str:
    """The cells of a row of the table."""
    os.environ["NEMO_DISTILL_HOME"] = str(path.parent / "home")
    data, maker = Data.model_validate({"train": path}), RowMaker(Tokenizer(tokenizer))
    before, wall, cpu = peak_megabytes(), time.perf_counter(), time.process_time()
    corpus = prepare_corpus(data, maker, lambda name, tokens: None)
    wall, cpu, again = time.perf_counter() - wall, time.process_time() - cpu, time.perf_counter()
    prepare_corpus(data, maker, lambda name, tokens: None)
    again = time.perf_counter() - again
    tokens = corpus.train.statistics["tokens"] + corpus.validation.statistics["tokens"]
    memory = f"{peak_megabytes():,.0f} MB | {before:,.0f} MB"
    return f"{tokens / 1e6:.1f} M | {wall:.0f} s | {cpu:.0f} s | {memory} | {again:.2f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[50, 500])
    parser.add_argument("--tokenizer", default="hf://HuggingFaceTB/SmolLM2-135M")
    arguments = parser.parse_args()
    tokenizer = local_folder(arguments.tokenizer, "--tokenizer")
    print(
        "| File | Tokens | Wall time | CPU time | Peak memory | Before preparing | Second time |\n" + "|---" * 7 + "|"
    )
    for megabytes in arguments.megabytes:
        spawn = multiprocessing.get_context("spawn")
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, mp_context=spawn) as process:
            generate(path := Path(folder) / "text.jsonl", megabytes)
            print(f"| {megabytes} MB | {process.submit(measure, path, tokenizer).result()} |", flush=True)


if __name__ == "__main__":
    main()
