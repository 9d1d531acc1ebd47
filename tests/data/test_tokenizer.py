"""Tokenizers in the layout that `transformers` 5 saves, and in that of SentencePiece."""

import json

import pytest
import sentencepiece

from nemo_distill.data.tokenizer import Tokenizer
from tests.data.samples import BOS, byte_tokenizer


@pytest.mark.parametrize("adds_bos", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {"tokenizer_class": "TokenizersBackend"},
        {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": None, "is_local": True},
        {"tokenizer_class": "PreTrainedTokenizerFast", "extra_special_tokens": ["<turn>"], "image_token": "<return>"},
    ],
)
def test_it_is_read_as_its_file_says_and_saved_for_both_versions(tmp_path, settings, adds_bos):
    byte_tokenizer(folder := tmp_path / "new", adds_bos=adds_bos)
    common = {"backend": "tokenizers", "bos_token": "<s>", "eos_token": "<end>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(common | settings))
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    Tokenizer(folder).pretrained.save_pretrained(tmp_path / "again")
    for pretrained in (Tokenizer(folder).pretrained, Tokenizer(tmp_path / "again").pretrained):
        assert pretrained("a<turn>").input_ids == [BOS] * adds_bos + [64, 258]
        assert (pretrained.eos_token_id, pretrained.chat_template) == (259, "{{ messages[0].content }}")
        assert pretrained.additional_special_tokens == settings.get("extra_special_tokens", [])
        assert pretrained.special_tokens_map.get("image_token") == settings.get("image_token")
    saved = json.loads((tmp_path / "again" / "tokenizer_config.json").read_text())
    assert saved["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert isinstance(saved["extra_special_tokens"], dict) and "backend" not in saved


def test_a_sentencepiece_model_alone_is_enough(tmp_path):
    lines = ["the tide turns at noon", "a heron stands in the shallows", "the ferry waits for the tide"]
    with (tmp_path / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines), model_writer=file, model_type="bpe", vocab_size=40, minloglevel=2
        )
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"}))
    right = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model")).encode("the heron waits")
    assert Tokenizer(tmp_path).backend.encode("the heron waits", add_special_tokens=False).ids == right
