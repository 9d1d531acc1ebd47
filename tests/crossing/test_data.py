"""Bytes, pairs and the teacher's share of each sequence; what `data` and `check` show, and what they refuse."""

import functools
import itertools
import json
import random
import re

import numpy as np
import pytest
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from nemo_distill.data.corpus import prepare_corpus
from nemo_distill.data.crossing.buckets import Buckets
from nemo_distill.data.crossing.pairs import Crossing, Flag
from nemo_distill.data.crossing.rows import PairedMaker
from nemo_distill.data.forms import RowMaker
from nemo_distill.data.prompts import PromptMaker
from nemo_distill.data.records import named
from nemo_distill.data.sequences import Answered
from nemo_distill.data.survey import Survey, survey_of
from nemo_distill.plan.crossing import OtherTokenizer, on_policy_warnings
from nemo_distill.recipe import Recipe
from nemo_distill.recipe.data import Data
from nemo_distill.recipe.schema import Train
from tests import tiny
from tests.crossing import tokenizers
from tests.crossing.definition import Definition, chat_side, text_side
from tests.crossing.test_training import ROWS, messages_of, setting
from tests.data.test_indexed import write_pair

KINDS = ("bytes", "other_bytes", "pieces", "other_pieces")
_WORDS = [
    "The",
    "wren",
    "sings",
    "50",
    "5",
    "0",
    "près",
    "château",
    "東京",
    "☂",
    "🦉",
    "é",
    ",",
    "\n",
    " ",
    "  ",
    "nightingale",
]


def maker_of(student, teacher, window=1000, kind=RowMaker, data=None):
    data, sides = data or Data(train="rows"), [tokenizers.vocabulary(one) for one in (student, teacher)]
    crossing = Crossing(*sides, Buckets.of(*sides), window, data.isolate_documents)
    return PairedMaker(*(kind(_loaded(one), data=data) for one in (student, teacher)), crossing)


_loaded = functools.cache(tokenizers.loaded)


def columns_of(maker, record):
    ((_, row),) = maker.rows(named([(1, record)], "rows", {}), "rows")
    return row.columns


def pairs_of(columns):
    return [(n, columns["anchors"][n]) for n in np.flatnonzero(columns["pair_flags"] & Flag.PAIRED) if n]


def paired_text(maker, record):
    columns = columns_of(maker, record)
    return b"".join(maker.crossing.student.spelt(columns["tokens"][[n for n, _ in pairs_of(columns)]])).decode()


def some_text(draw, words=12):
    return "A" + "".join(draw.choice(("", " ")) + draw.choice(_WORDS) for _ in range(draw.randrange(words))) + "."


@pytest.mark.parametrize("kinds", list(itertools.product(KINDS, KINDS)), ids="-".join)
def test_random_texts_and_conversations_pair_as_defined(kinds):
    maker, draw, words = maker_of(*kinds), random.Random(0), [tokenizers.tokenizer(kind) for kind in kinds]
    definition = Definition(*words)
    for _ in range(15):
        talk = [some_text(draw) for _ in range(4)]
        for record, texts, (ours, theirs) in (
            ({"text": talk[0]}, talk[:1], [text_side(one, talk[0]) for one in words]),
            ({"messages": messages_of(talk)}, talk[1::2], [chat_side(one, messages_of(talk)) for one in words]),
        ):
            columns, wanted = columns_of(maker, record), []
            assert (columns["tokens"].tolist(), columns["cross_tokens"].tolist()) == (ours.ids, theirs.ids)
            for own, other, text in zip(ours.answers, theirs.answers, texts, strict=True):
                found = definition.pairs([ours.ids[n] for n in own], [theirs.ids[n] for n in other], text.encode())
                wanted += [(n, other[j]) for n, j in zip(own, found, strict=True) if n and j is not None and other[j]]
            assert pairs_of(columns) == wanted


def test_tool_calls_pair_though_the_templates_wrap_them_differently():
    call = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    asked = [
        {"role": "user", "content": "?"},
        {"role": "assistant", "content": "One moment.", "tool_calls": [call] * 2},
    ]
    record = {"messages": [*asked, {"role": "tool", "content": "rain"}, {"role": "assistant", "content": "Rain."}]}
    maker = maker_of("other_bytes", "pieces")
    text = paired_text(maker, record)
    assert text.count('"city": "Oslo"}}') == 2
    assert "call" not in text
    assert text.endswith("Rain.<|stop|>")


def test_a_line_that_one_tokenizer_normalises_costs_that_line_alone(tmp_path):
    composing = transformers.AutoTokenizer.from_pretrained(tiny.save_model(tmp_path))
    composing.backend_tokenizer.normalizer = normalizers.NFC()
    composing.save_pretrained(tmp_path)
    maker = maker_of("letters", "letters")
    maker.teacher = RowMaker(tokenizers.Loaded(tmp_path))
    assert re.fullmatch(
        "(?s)irst line.*last line</s>", paired_text(maker, {"text": "first line\ncafe\u0301 au\nlast line"})
    )


def corpus_of(folder, rows, kinds, window=1000, kind=RowMaker, **settings):
    path = str(tiny.write_rows(folder / "rows.jsonl", rows))
    data = Data(train=path, validation=path, **settings)
    return prepare_corpus(data, maker_of(*kinds, window, kind, data), lambda *_: None)


@pytest.mark.parametrize("seed", range(8))
def test_the_pieces_of_flowing_texts_share_out_the_teachers_targets_and_the_pairs(tmp_path, seed):
    draw = random.Random(seed)
    kinds, rows = draw.choices(KINDS, k=2), [{"text": some_text(draw, 30)} for _ in range(6)]
    corpus = corpus_of(tmp_path, rows, kinds, seq_length=draw.randrange(2, 20), mask_eod=True)
    store, predicted, pairs = corpus.train.sources[0].rows, {}, {}
    for segment in (one for sequence in corpus.train.between(0, len(corpus.train)) for one in sequence.segments):
        view, (hosted, pair) = segment.crossed, (segment.crossed.per_target[name] for name in ("hosts", "pair"))
        theirs, places = view.per_teacher_target["labels"], np.flatnonzero(view.labels[:-1] >= 0)
        assert view.labels[places].tolist() == view.tokens[places + 1].tolist()
        predicted.setdefault(segment.row[1], []).extend(theirs)
        found = zip(
            segment.labels[segment.labels >= 0][pair >= 0],
            theirs[(hosted.cumsum() - hosted + pair)[pair >= 0]],
            strict=True,
        )
        pairs.setdefault(segment.row[1], []).extend(found)
    for row in range(len(rows)):
        columns = {name: store.column(name, row) for name in ("tokens", "cross_tokens", "anchors", "pair_flags")}
        assert predicted[row] == columns["cross_tokens"][1:].tolist()
        assert pairs[row] == [(columns["tokens"][n], columns["cross_tokens"][j]) for n, j in pairs_of(columns)]


@pytest.mark.parametrize("isolate", [True, False])
def test_the_rows_that_are_counted_are_those_that_the_window_cuts(tmp_path, isolate):
    draw = random.Random(1)
    rows = [{"text": some_text(draw, 30)} for _ in range(20)]
    cut, whole = (
        corpus_of(tmp_path, rows, ("bytes", "letters"), window, seq_length=24, isolate_documents=isolate).train
        for window in (36, 1000)
    )
    both = ([one for sequence in split.between(0, len(split)) for one in sequence.segments] for split in (cut, whole))
    shortened = {
        one.row[1] for one, other in zip(*both, strict=True) if len(one.crossed.tokens) < len(other.crossed.tokens)
    }
    assert 0 < len(shortened) == cut.statistics["rows_beyond_teacher_window"] < len(rows)
    assert cut.sources[0].beyond_window.tolist() == sorted(shortened)


@pytest.mark.parametrize("kinds", [("bytes", "pieces"), ("pieces", "bytes"), ("other_pieces", "pieces")], ids="-".join)
def test_an_answer_that_the_student_writes_is_read_as_it_would_be_in_the_data(tmp_path, kinds):
    rows = [{"messages": messages_of(["Name a bird", text])} for text in ("The wren, à 東京", "The nightingale sings")]
    for row in (split := corpus_of(tmp_path, rows, kinds, kind=PromptMaker).train).between(0, len(split)):
        given = row.segments[0]
        written = Answered(row, given.labels[given.labels >= 0].tolist(), 0).segments[0].crossed
        assert written.tokens.tolist() == given.crossed.tokens[: len(written.tokens)].tolist()
        assert {n: v.tolist() for n, v in written.per_target.items()} == {
            n: v.tolist() for n, v in given.crossed.per_target.items()
        }


@pytest.mark.parametrize("seed", range(4))
def test_whatever_the_student_writes_the_teachers_targets_are_shared_out_among_its_own(tmp_path, seed):
    draw = random.Random(seed)
    kinds, window = draw.sample(KINDS, 2), draw.choice((40, 1000))
    rows = [{"messages": messages_of(["Name a bird", "The wren"])}]
    (row,) = corpus_of(tmp_path, rows, kinds, window, kind=PromptMaker).train.between(0, 1)
    student = row.source.crossing.student
    inner = [token for token in range(len(student)) if token not in student.ends]
    for _ in range(50):
        answer = draw.choices(inner, k=draw.randrange(12))
        answer += [min(student.ends)] * (not answer or draw.random() < 0.5)
        view = Answered(row, answer, 0).segments[0].crossed
        hosted, pair = view.per_target["hosts"], view.per_target["pair"]
        assert len(view.tokens) == len(view.labels) <= window
        assert view.labels[view.labels >= 0].tolist() == view.per_teacher_target["labels"].tolist()
        assert len(hosted) == len(answer)
        assert hosted.sum() == len(view.hosts) == (view.labels >= 0).sum()
        assert (pair < hosted).all()


def test_data_marks_the_pairs_and_check_gives_their_share(tmp_path, capsys):
    case = setting(tmp_path, "letters", "bytes", [{"messages": messages_of(["Où?", "the nightingale ☂"])}])
    assert case.trial.command("data") == 0
    shown = capsys.readouterr().out
    assert r"[[t|h|{e}| |{n}|{i}|{g}|{h}|{t}|i|{n}|{g}|a|{l}|e| |\xe2|\x98|\x82|</s>]]" in shown
    assert r"[[t|he| night|ing|al|e| |\xe2|\x98|\x82|<|stop|>]]" in shown
    assert re.search(r"As the teacher reads it.*\n<\|start\|>user\nOù\?<\|stop\|>\n", shown)
    targets, paired = map(int, re.search(r"(\d+) targets, (\d+) paired", shown).groups())
    assert case.trial.command("check") == 0
    said = capsys.readouterr().out
    assert re.search(rf"Paired +{paired / targets:.1%} of the targets", said)
    assert "pair with the teacher's" not in said
    tiny.write_rows(tmp_path / "rows.jsonl", [{"text": "The nightingale sings"}])
    assert case.trial.command("check") == 0
    assert re.search(r"only [1-4]\d.\d% of the targets in 1 rows pair with the teacher's", capsys.readouterr().out)
    assert case.trial.command("check", f"teacher.weights={tmp_path / 'student'}") == 0
    assert re.search("Paired +100.0%", capsys.readouterr().out)


@pytest.mark.parametrize("small_bytes", [0, 10**6])
def test_check_warns_when_the_student_would_read_only_its_own_answers(tmp_path, capsys, monkeypatch, small_bytes):
    monkeypatch.setattr("nemo_distill.data.survey.SMALL_BYTES", small_bytes)
    asked, answered = ({"messages": messages_of(talk)} for talk in (["Name a bird"], ["Name one", "The wren"]))
    case = setting(tmp_path, "bytes", "letters", [answered])

    def warns(rows, share, *overrides):
        tiny.write_rows(tmp_path / "rows.jsonl", rows)
        assert case.trial.command("check", f"train.on_policy={share}", "sampling.max_new_tokens=9", *overrides) == 0
        return "may collapse" in capsys.readouterr().out

    assert warns([answered], 1)
    assert warns([asked], 0.5)
    assert not warns([asked, answered], 0.5)
    assert not warns([answered, {"text": "The nightingale sings"}], 1)
    assert not warns([answered], 1, f"teacher.weights={tmp_path / 'student'}")


def test_data_that_was_not_sampled_gives_no_warning_of_collapse(tmp_path):
    recipe = Recipe.model_construct(train=Train(steps=1, on_policy=0.5))
    rows = [{"messages": messages_of(["Name a bird"])}]
    corpus = corpus_of(tmp_path, rows, ("bytes", "letters"), kind=PromptMaker)
    (row,) = corpus.train.between(0, 1)
    other = OtherTokenizer(None, "teacher", False, row.source.crossing)
    assert list(on_policy_warnings(recipe, other, survey_of(corpus)))
    assert not list(on_policy_warnings(recipe, other, Survey.unknown()))


def test_check_tells_of_the_window_from_a_sample_too(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("nemo_distill.data.survey.SMALL_BYTES", 0)
    case = setting(tmp_path, "bytes", "letters", ROWS[:3], {"max_position_embeddings": 24})
    assert case.trial.command("check") == 0
    said = capsys.readouterr().out
    assert "2 of 3 sampled rows are longer for the teacher than its window of 24 tokens" in said
    assert re.search("Paired +about", said)


def test_what_the_teachers_template_drops_is_counted_and_one_that_it_lacks_is_the_runs(tmp_path, capsys):
    rows = [{"messages": [{"role": "system", "content": "Be brief today"}, *messages_of(["Hi <s>", "Hello"])]}]
    case = setting(tmp_path, "bytes", "letters", rows)
    (file := tmp_path / "own.jinja").write_text(
        tokenizers.CHATML.replace("in messages", "in messages if m.role != 'system'")
    )
    assert case.trial.command("check", f"teacher.chat_template={file}") == 0
    said = capsys.readouterr().out
    assert "1 of 1 rows has parts that the teacher does not get to read: the system text" in said
    assert "1 of 1 rows has text that is read as special tokens: `<s>`" in said
    (tmp_path / "teacher" / "chat_template.jinja").unlink()
    assert case.trial.command("check") == 0
    assert "under the run's chat template" in capsys.readouterr().out


@pytest.fixture(scope="module")
def refusing(tmp_path_factory):
    case = setting(folder := tmp_path_factory.mktemp("refusing"), "bytes", "pieces", ROWS)
    tiny.write_rows(folder / "ids.jsonl", [{"text": "a"}, {"input_ids": [5, 6]}])
    write_pair(folder / "indexed", [[[5, 6, 7]]])
    names = {"[UNK]": 0, "a": 1, "##a": 2}
    lowering, spaceless = Tokenizer(models.BPE(names, [])), Tokenizer(models.BPE(names, []))
    lowering.normalizer, spaceless.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    for name, backend in {
        "words": Tokenizer(models.WordPiece(names)),
        "lower": lowering,
        "spaceless": spaceless,
    }.items():
        transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="[UNK]").save_pretrained(folder / name)
    return case.trial


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("loss.logits.cross_tokenizer=false", "disagree: .* set loss.logits.cross_tokenizer: true"),
        ("data.train=ids.jsonl", "ids.jsonl:2: this row has input_ids, and loss.logits.cross_tokenizer needs text"),
        ("data.train=indexed", "Megatron files hold ids, and loss.logits.cross_tokenizer needs text"),
        ("teacher.tokenizer=words", r"the teacher's tokenizer \(.*words\) is a WordPiece tokenizer"),
        ("teacher.tokenizer=lower", r"the teacher's tokenizer \(.*lower\) changes the case"),
        ("teacher.tokenizer=spaceless", r"the teacher's tokenizer \(.*spaceless\) drops the spaces"),
        (
            "teacher.chat_template=none",
            "rows.jsonl:4: a conversation needs a chat template.* set teacher.chat_template",
        ),
        ("tokenizer=teacher", "`tokenizer` must be the student's"),
        ("teacher=null", "loss.logits.cross_tokenizer needs a teacher"),
        ("task=single_label", "task single_label does not work with loss.logits.cross_tokenizer"),
        ("loss.logits.top_k=5", "loss.logits.top_k does not work with"),
        ("loss.logits.divergence=jsd", "loss.logits.divergence=jsd does not work with"),
        (
            f"loss.hidden={json.dumps([dict.fromkeys(('student', 'teacher'), 'embedding')])}",
            "loss.hidden does not work",
        ),
    ],
)
def test_what_cannot_work_is_refused_by_name(refusing, monkeypatch, capsys, override, words):
    monkeypatch.chdir(refusing.file.parent)
    assert refusing.command("check", override) == 2
    assert re.search(words, capsys.readouterr().err)


def test_the_teachers_own_tokenizer_needs_the_key(refusing, capsys):
    assert refusing.command("check", "loss.logits.cross_tokenizer=false", "teacher.chat_template=none") == 2
    assert "teacher.chat_template needs loss.logits.cross_tokenizer: true" in capsys.readouterr().err
