"""`hf/` is the model that was trained, in `transformers` 4.57 and 5."""

import json
import os
import stat

import peft
import pytest
import tokenizers
import torch
import transformers

from nemo_distill.hf.adapter import write_adapter
from nemo_distill.hf.config import export_warnings, hf_config
from nemo_distill.hf.reading import read_architecture
from nemo_distill.recipe.models import Lora
from nemo_distill.specs.labels import head_order
from tests import reference, tiny
from tests.models import questions
from tests.models.folders import GONE, LLAMA3, assert_same_logits, edit, exported
from tests.trial import Trial

END, EOS, BOS, PAD = tiny.VOCABULARY, 2, 1, 0
ENDING = tiny.TEMPLATE.replace("</s>", "<end>")
ODD = {"hidden_size": 30, "head_dim": 8}  # with 4 heads


def _in_both(five, folder, **options):
    old, new = (version.use(folder, **options) for version in (questions, five))
    assert old["complaints"] == new["complaints"] == []
    assert_same_logits(old["logits"], new["logits"])
    for part in old.keys() - {"logits", "batched"}:
        assert old[part] == new[part], part
    return new


def _with_end(template=ENDING):
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<end>"]})
    tokenizer.chat_template = template
    return tokenizer


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("llama", {"rope_scaling": LLAMA3, "max_position_embeddings": 16}),
        ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}, "num_labels": 3}),
        *((family, {}) for family in ("mistral", "qwen2", "qwen3", "mixtral", "nemotron")),
        ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 6}),
    ],
)
def test_a_width_that_the_heads_do_not_divide(five, tmp_path, family, settings):
    source = tiny.save_model(tmp_path / "source", family, **ODD, **settings)
    folder = exported(source, tmp_path / "hf")
    assert_same_logits(_in_both(five, folder)["logits"], questions.logits(source))
    assert_same_logits(questions.logits(exported(folder, tmp_path / "again")), questions.logits(source))
    assert export_warnings(read_architecture(source, "")) == []


def test_a_shape_that_only_5_refuses_is_warned_of(five, tmp_path):
    source = tiny.save_model(tmp_path / "source", **ODD, attention_bias=True, mlp_bias=True)
    (warning,) = export_warnings(read_architecture(source, ""), "language_model")
    assert "not in 5" in warning and "hidden_size=30" in warning
    assert_same_logits(questions.logits(folder := exported(source, tmp_path / "hf")), questions.logits(source))
    with pytest.raises(RuntimeError, match="not a multiple"):
        five.logits(folder)


def test_a_qwen2_without_qwens_tokenizer_is_warned_of(five, pair, tmp_path):
    (warning,) = export_warnings(read_architecture(pair.student, "").changed(add_qkv_bias=True))
    assert "exported as a qwen2" in warning
    folder, composed = exported(tiny.save_model(tmp_path / "source", "qwen2"), tmp_path / "hf"), ["e\u0301"]
    assert five.use(folder, texts=composed)["tokens"] != questions.use(folder, texts=composed)["tokens"]


def test_an_adapter_names_the_revision_of_its_base(pair, tmp_path):
    write_adapter(tmp_path, {}, read_architecture(pair.student, ""), Lora(), "org/model", "v2")
    config = peft.PeftConfig.from_pretrained(tmp_path)
    assert (config.base_model_name_or_path, config.revision) == ("org/model", "v2")


@pytest.mark.parametrize(
    "student",
    [
        {"prune": {"hidden_size": 30, "num_layers": 2}, "lora": {"rank": 2}},
        {"config": {"hidden_size": 22, "kv_channels": 6, "num_layers": 1, "qk_layernorm": True, "window_size": [5, 0]}},
    ],
)
def test_pruned_and_random_students(five, pair, tmp_path, student):
    trial = Trial.of(tmp_path, pair.recipe(student={"weights": None} | student, optim={"lr": 0.01})).run()
    models = reference.load(trial.path / "hf"), reference.load(pair.teacher)
    reference.assert_validation_equals(trial.rows("validation")[-1], *models, pair.rows)
    logits = _in_both(five, trial.path / "hf")["logits"]
    if "lora" in student:  # transformers finds the adapter's base by itself.
        assert_same_logits(reference.load(trial.path / "adapter")(torch.tensor(questions.IDS)).logits.tolist(), logits)


@pytest.mark.parametrize(
    ("template", "end_tokens", "stops", "tokenizers_eos"),
    [
        (ENDING, [END], [END, EOS], END),
        (ENDING, [END, EOS], [END, EOS], EOS),  # Documents ended with it.
        (ENDING + "{{ eos_token }}", [END], [END, EOS], EOS),  # Prompts would change.
        (ENDING, [40], [40, EOS], EOS),  # An ordinary token would become special.
        (ENDING, [], EOS, EOS),
    ],
)
def test_stop_tokens(five, tmp_path, template, end_tokens, stops, tokenizers_eos):
    """In this tokenizer, the ids that the student came with are ordinary text."""
    source = tiny.save_model(tmp_path / "source", vocab_size=260, bos_token_id=7, eos_token_id=8, pad_token_id=9)
    found = _in_both(five, exported(source, tmp_path / "hf", tokenizer := _with_end(template), end_tokens))
    assert found["config"] == found["generation"] == {"bos": BOS, "eos": stops, "pad": PAD}
    assert found["tokenizer"] == {"bos": BOS, "eos": tokenizers_eos, "pad": PAD}
    assert tokenizer.eos_token_id == EOS


def test_a_students_own_stop_tokens_stay_and_no_default_fills_a_gap(five, tmp_path):
    source = edit(tiny.save_model(tmp_path / "source", vocab_size=260), "generation_config.json", eos_token_id=[END, 8])
    (tokenizer := _with_end()).bos_token = None
    found = _in_both(five, exported(source, tmp_path / "hf", tokenizer, [EOS]))
    assert found["config"] == found["generation"] == {"bos": None, "eos": [EOS, END], "pad": PAD}


def test_generation_stops_at_the_end_token_and_never_writes_padding(five, tmp_path):
    """The likeliest tokens are the padding rows, which training left out, and then the end token."""
    model = reference.load(tiny.save_model(tmp_path / "source", vocab_size=264)).float().requires_grad_(False)
    model.model.embed_tokens.weight[:, 0], model.lm_head.weight[END:, 0] = 100, torch.tensor([10, 20, 20, 20, 20])
    model.generation_config.suppress_tokens = [50, *range(END, 264)]  # as an export with a smaller tokenizer has
    model.save_pretrained(tmp_path / "source")
    found = _in_both(five, folder := exported(tmp_path / "source", tmp_path / "hf", _with_end(), [END]))
    assert found["new"] == [END] and torch.tensor(found["logits"]).argmax(-1).min() > END
    assert json.loads((folder / "generation_config.json").read_text())["suppress_tokens"] == [50, 260, 261, 262, 263]


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ({"temperature": 0.6, "top_p": 0.9, "do_sample": True, "presence_penalty": 1.5}, None),
        ({"temperature": 0.6, "top_h": 0.4, "length_penalty": 2.0, "repetition_penalty": 1.1}, ["repetition_penalty"]),
        ({"watermarking_config": {"bias": 1.5}}, None),
        ({"early_stopping": None, "cache_implementation": "paged", "max_cache_len": 9, "pad_token_id": -1}, []),
    ],
)
def test_generation_settings_are_carried_if_both_versions_take_them(five, tmp_path, given, kept):
    folder = exported(edit(tiny.save_model(tmp_path / "source"), "generation_config.json", **given), tmp_path / "hf")
    assert questions.use(folder)["complaints"] == five.use(folder)["complaints"] == []
    written = json.loads((folder / "generation_config.json").read_text())
    assert [name for name in given if written.get(name, GONE) == given[name]] == (list(given) if kept is None else kept)


@pytest.mark.parametrize("pad_token", [None, "</s>"])
def test_a_classifier_reads_the_last_token_of_each_padded_row(five, tmp_path, pad_token):
    source, texts = tiny.save_model(tmp_path / "source", num_labels=2, pad_token_id=EOS), ["a</s>", "long text</s>"]
    (tokenizer := tiny.tokenizer()).pad_token = pad_token
    found = _in_both(five, exported(source, tmp_path / "hf", tokenizer, [EOS]), texts=texts)
    model = reference.load(source, transformers.AutoModelForSequenceClassification)
    last = [model.score(model.model(torch.tensor([ids])).last_hidden_state[0, -1]).tolist() for ids in found["tokens"]]
    assert_same_logits(found["batched"], last)
    assert found["config"] == found["tokenizer"]


def test_a_large_tokenizer_with_rules_of_its_own(five, tmp_path):
    """5 would rebuild a GPT2Tokenizer without the rule for digits, and both would suspect one that is so large."""
    words = [*tiny.tokenizer().convert_ids_to_tokens(range(tiny.VOCABULARY)), "12", *(f"w{n}" for n in range(100_000))]
    backend, splits = tiny.tokenizer().backend_tokenizer, tokenizers.pre_tokenizers
    backend.model = tokenizers.models.BPE({word: number for number, word in enumerate(words)}, [("1", "2")])
    backend.pre_tokenizer = splits.Sequence([splits.Digits(individual_digits=True), backend.pre_tokenizer])
    special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<pad>", "pad_token": "<pad>"}
    tokenizer = transformers.GPT2TokenizerFast(tokenizer_object=backend, **special)
    source = tiny.save_model(tmp_path / "source", vocab_size=len(words), hidden_size=8, tie_word_embeddings=True)
    for version in (questions, five):
        found = version.use(exported(source, tmp_path / "hf", tokenizer), texts=["a12"], with_logits=False)
        assert found["complaints"] == [] and found["tokens"] == tokenizer(["a12"]).input_ids


@pytest.mark.parametrize("umask", [0o022, 0o007])
def test_files_follow_the_umask(pair, tmp_path, umask):
    before = os.umask(umask)
    try:
        exported(pair.student, tmp_path / "hf")
        write_adapter(tmp_path, {}, read_architecture(pair.student, ""), Lora(), "org/model")
    finally:
        os.umask(before)
    assert {stat.S_IMODE(file.stat().st_mode) for file in tmp_path.rglob("*.*")} == {0o666 & ~umask}


def test_a_classifiers_head_takes_its_teachers_order(pair, tmp_path):
    names = {"teacher": ["bad", "fair", "good"], "student": ["Good", "Bad", "Fair"]}
    sections = {}
    for seed, (owner, labels) in enumerate(names.items()):
        folder = tiny.save_model(tmp_path / owner, seed=seed, num_labels=3, id2label=dict(enumerate(labels)))
        sections[owner] = {"weights": str(edit(folder, label2id=GONE) if owner == "teacher" else folder)}
    rows = str(tiny.write_rows(tmp_path / "rows.jsonl", [{"input_ids": row["input_ids"]} for row in pair.rows]))
    recipe = pair.recipe(task="single_label", optim={"lr": 0}, data={"train": rows, "validation": rows}, **sections)
    folder = Trial.of(tmp_path, recipe).run().path / "hf"
    config, ((before,), (after,)) = (
        json.loads((folder / "config.json").read_text()),
        map(questions.logits, (tmp_path / "student", folder)),
    )
    assert list(config["id2label"].values()) == names["teacher"]
    assert [after[config["label2id"][name.lower()]] for name in names["student"]] == before


@pytest.mark.parametrize(
    ("old", "new", "order"),
    [("abc", "abc", None), ("abc", "xyz", None), ("abc", "cxa", [2, 1, 0]), ("ab", "bax", None)],
)
def test_label_sets_that_differ(pair, old, new, order):
    arch = read_architecture(pair.student, "")
    before, after = (arch.changed(num_labels=len(n), hf_settings={"id2label": dict(enumerate(n))}) for n in (old, new))
    assert head_order(before, after) == order
    assert list(hf_config(after, "single_label")["label2id"]) == list(new)
