"""The features, the pairs of them that are refused, and few cases that hold every other pair.

A new feature is a new value here, with its settings in `inputs.py`, and its formula in `expected.py` if it has one.
"""

import itertools
import random
import types

# Each family or loss here costs about ten runs. So Qwen3's layers are left to its MoE, and the skewed KLs to `jsd`,
# whose path they share.
DENSE = ("llama", "mistral", "qwen2", "nemotron", "gemma3_text", "phi3", "smollm3", "gpt2")
FEATURES = {
    "teacher": ("live", "nemo", "top_k_cache", "sample_cache", "rows", "no_teacher"),
    "kind": ("colocated", "own_layout", "transformers", "served", "several"),
    "student": ("whole", "random", "pruned", "lora", "classifier", "quantized", "frozen"),
    "family": (*DENSE, "mixtral", "qwen3_moe"),
    "loss": ("forward_kl", "reverse_kl", "jsd", "top_k", "dft", "hidden", "cross_tokenizer"),
    "data": ("ids", "text", "chat", "megatron", "context"),
    "layout": ("one", "dp2", "tp2-sp", "pp2", "pp2-interleaved", "cp2", "ep2"),
    "answers": ("given", "on_policy"),
    "resume": ("no_stop", "same_layout", "other_layout"),
}
FEATURE_OF = {value: name for name, values in FEATURES.items() for value in values}
CACHES = ("top_k_cache", "sample_cache")
_OTHER_DIVERGENCES = ("reverse_kl", "jsd")

# What `check` says.
_REFUSALS = [
    (CACHES, ["classifier"], "teacher.cache does not apply to task"),
    (CACHES, ["top_k"], "loss.logits.top_k applies to a live teacher"),
    (CACHES, ["hidden"], "loss.hidden needs a live teacher"),
    (["sample_cache"], _OTHER_DIVERGENCES, "loss.logits.divergence=.* cannot come from samples"),
    (["rows"], _OTHER_DIVERGENCES, "log-probabilities in rows give forward_kl"),
    (["no_teacher"], _OTHER_DIVERGENCES, "loss.logits needs a teacher"),
    (["rows", "no_teacher"], ["top_k", "hidden"], "loss.hidden and loss.logits.top_k need a teacher"),
    (["rows"], ["classifier"], "`logprobs_indices` does not apply to task"),
    (["live", "nemo", "rows", "no_teacher"], ["context"], "`context`.* set teacher.cache.path"),
    (["top_k", "hidden"], ["context"], "`context`.* set teacher.cache.path"),
    (["classifier"], ["top_k"], "loss.logits.top_k does not apply to task"),
    (["classifier"], ["dft"], "loss.lm.dft does not apply to task"),
    (["classifier"], ["megatron"], "Megatron files hold no labels"),
    (["classifier"], ["context"], "`context` does not apply to task"),
    (["on_policy"], [*CACHES, "rows", "no_teacher"], "train.on_policy needs a teacher that can score new text"),
    (["on_policy"], ["classifier"], "train.on_policy does not apply to task"),
    (["on_policy"], ["text", "megatron"], "train.on_policy answers prompts, and no training row has one"),
    (["on_policy"], ["context"], "train.on_policy cannot show the teacher a row's `context`"),
    (["served"], ["sample_cache"], "mode sample needs the whole vocabulary"),
    (["served"], ["jsd"], "teacher.url gives log-probabilities at temperature 1 alone"),
    (["served"], ["hidden"], "loss.hidden needs the teacher's weights"),
    (["several"], ["hidden"], "loss.hidden pairs the student with one model"),
    (["served", "transformers"], ["classifier"], "teacher.(url|backend: transformers) does not apply to task"),
    (["transformers"], ["nemo"], "has no config.json, so transformers cannot load it"),
    (["quantized"], ["gpt2"], "student.quantize cannot export a GPT-2"),
    (["cross_tokenizer"], [*CACHES, "served", "classifier"], "does not work with loss.logits.cross_tokenizer"),
    (["cross_tokenizer"], ["rows", "no_teacher"], "loss.logits.cross_tokenizer needs a teacher"),
    (["cross_tokenizer"], ["several"], "loss.logits.cross_tokenizer pairs the student with one model"),
    (["cross_tokenizer"], ["ids", "megatron"], "loss.logits.cross_tokenizer needs text"),
    (DENSE, ["ep2"], "parallel.expert=2 needs a model with experts"),
]
REFUSED = {frozenset(pair): words for first, second, words in _REFUSALS for pair in itertools.product(first, second)}
UNSAYABLE = {frozenset(("rows", "megatron"))}  # Such files have no columns.
UNSAYABLE |= {frozenset(("cross_tokenizer", "context"))}  # It needs no cache there, and is in tests/crossing.
UNSAYABLE |= set(map(frozenset, [("served", "nemo"), *itertools.product(FEATURES["kind"][1:], ("rows", "no_teacher"))]))


def pairs_in(values):
    return set(map(frozenset, itertools.combinations(values, 2)))


ALL_PAIRS = {pair for pair in pairs_in(FEATURE_OF) if len({FEATURE_OF[value] for value in pair}) == 2}
WORKING = ALL_PAIRS - REFUSED.keys() - UNSAYABLE


def _may_join(value, chosen):
    together = {value, *chosen}
    # A random student takes its family from the teacher, and is else a Llama.
    is_llama = "random" in together and together & {"rows", "no_teacher", "served", "several"}
    if is_llama and together & {*FEATURES["family"][1:], "ep2"}:
        return False
    return all(frozenset((value, other)) in WORKING for other in chosen)


def _case_around(pair, left, draw):
    chosen = sorted(pair)
    for name in draw.sample(list(FEATURES), len(FEATURES)):
        if not any(FEATURE_OF[value] == name for value in chosen):
            if not (choices := [value for value in FEATURES[name] if _may_join(value, chosen)]):
                return []
            gains = {value: sum(frozenset((value, other)) in left for other in chosen) for value in choices}
            chosen.append(max(choices, key=lambda value: gains[value] + draw.random()))
    return chosen


def case_of(*values):
    """The first value of each feature that is not given."""
    return types.SimpleNamespace(
        **{name: choices[0] for name, choices in FEATURES.items()} | {FEATURE_OF[value]: value for value in values}
    )


def covering_cases():
    """Greedily: each case is the best of some that are drawn around the pairs that are left."""
    left, draw, cases = set(WORKING), random.Random(0), []
    while left:
        seeds = draw.choices(sorted(left, key=sorted), k=60)
        best = max((_case_around(pair, left, draw) for pair in seeds), key=lambda case: len(pairs_in(case) & left))
        assert best, f"no case holds any of {seeds}"
        cases.append(case_of(*best))
        left -= pairs_in(best)
    return cases
