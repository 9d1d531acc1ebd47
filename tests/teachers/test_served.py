"""A served teacher, against the stand-in: what is asked, outages, refusals, and the key."""

import json
import re
import shutil
import threading

import numpy as np
import pytest
import torch

from nemo_distill.data.documents import Document
from nemo_distill.recipe.teacher import Teacher
from nemo_distill.serving.connection import Away, Connection, Refused
from nemo_distill.serving.protocols import protocol_for
from nemo_distill.verify.server import Refusal, StandIn
from tests import reference, tiny
from tests.teachers import llama_cpp
from tests.trial import Trial

KEY = "sk-tRUSTno1/+x"


def served(pair, server, folder, **sections):
    recipe = pair.recipe(**sections)
    return Trial.of(folder, recipe | {"teacher": {"url": server.url} | sections.get("teacher", {})})


def protocol(server, **keys):
    return protocol_for(Connection(Teacher(url=server.url, **keys), "teacher"))


def is_scoring(path, body):
    return "prompt_logprobs" in body or "return_logprob" in body


@pytest.mark.parametrize("api", ["vllm", "sglang"])
@pytest.mark.parametrize("seed", range(4))
def test_any_targets_of_a_document_get_their_own_top_k(server, models, api, seed):
    draw, k = np.random.default_rng(seed), (1, 5, 20, tiny.VOCABULARY)[seed]
    tokens, server.max_logprobs = draw.integers(3, tiny.VOCABULARY, 20), k
    targets = np.sort(draw.choice(20, 7, replace=False))
    labels = np.append(tokens, 9)[targets + 1]
    found = protocol(server, api=api).targets(Document(tokens, targets, labels, targets, ""), k, tiny.VOCABULARY)
    row = {"input_ids": [*tokens.tolist(), 9]}
    logs = reference.outputs(reference.load(models("llama")), row)[0].detach().log_softmax(1)[targets]
    assert found["indices"].tolist() == logs.topk(k).indices.tolist()
    wanted = reference.with_bucket(logs, logs.topk(k).indices).exp()
    assert np.exp(np.column_stack([found["logprobs"], found["rest"]])) == pytest.approx(wanted.numpy(), abs=1e-5)
    assert found["teacher_ce"] == pytest.approx(-logs.numpy()[range(7), labels], rel=1e-4)


def test_busy_replies_and_broken_connections_are_retried_and_a_refusal_is_not(server):
    faults = [Refusal(429, "slow down"), ConnectionError(), Refusal(503, "loading"), None, Refusal(400, "no"), None]

    def before(path, body):
        if fault := faults.pop(0):
            raise fault

    server.before, connection = before, protocol(server).connection
    assert connection.ask("/v1/models")["data"][0]["id"] == "teacher"
    with pytest.raises(Refused, match=r"answers /v1/models with 400 \(no\)"):
        connection.ask("/v1/models")
    assert faults == [None]


def test_a_server_that_hangs_is_given_up(server):
    server.before = lambda *_: threading.Event().wait(3)
    with pytest.raises(Away, match="ReadTimeout"):
        protocol(server, timeout=0.1).connection.ask("/v1/models")


def test_an_outage_ends_with_a_checkpoint_and_the_run_goes_on_as_if_there_was_none(
    pair, server, models, tmp_path, capsys, monkeypatch
):
    """On two tensor ranks, which ask for each row once between them. No file and no message has the key."""
    monkeypatch.setenv("TEACHER_KEY", f"{KEY}\n")
    rows = [{"input_ids": [5 + n] * 9} for n in range(8)]
    data = {"train": str(tiny.write_rows(tmp_path / "rows.jsonl", rows)), "validation": str(pair.data)}
    train = {"steps": 4, "global_batch_size": 2, "save_every": 100, "eval_every": 2}
    teacher = {"top_k": 6, "api_key_env": "TEACHER_KEY", "timeout": 1, "concurrency": 1}
    trial, server.key = served(pair, server, tmp_path, teacher=teacher, data=data, train=train), KEY

    def away_from_step_4(path, body):
        is_of_training = is_scoring(path, body) and len(set(body["prompt"])) == 1
        if (
            is_of_training
            and tuple(body["prompt"]) not in server.asked
            and sum(len(set(p)) == 1 for p in server.asked) > 5
        ):
            raise Refusal(502, f"no upstream for {KEY}")

    server.before = away_from_step_4
    assert trial.command("run", "parallel.tensor=2") == 75
    assert "gave no answer" in (said := "".join(capsys.readouterr())) and "after step 3 of 4, with a checkpoint" in said
    assert trial.folder.checkpoint_steps() == [3] and set(server.asked.values()) == {1}

    server.before, server.name = lambda *_: None, "another"
    assert trial.command("run") == 2
    assert "this run was taught by 'teacher', and the server now has 'another'" in capsys.readouterr().err
    server.name = "teacher"
    trial.run(f"teacher.url={server.url.removesuffix('v1')}", "teacher.timeout=5m")
    recipe = pair.recipe(
        teacher={"weights": str(models("llama"))}, data=data, train=train, loss={"logits": {"top_k": 6}}
    )
    local = Trial.of(tmp_path, recipe, "local").run()
    assert [row["loss"] for row in trial.rows()] == pytest.approx([row["loss"] for row in local.rows()], rel=1e-4)
    assert KEY not in said + "".join(capsys.readouterr())
    assert not [file for file in trial.path.rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()]


def without_tokenize(path, body):
    if path == "/tokenize":
        raise Refusal(404, "Not Found")


@pytest.mark.parametrize(
    ("override", "changes", "message"),
    [
        ("teacher.model=big", {}, "teacher.model: .* does not serve 'big', but 'teacher'"),
        ("teacher.top_k=21", {}, "teacher.top_k=21 is more than the server gives; .* --max-logprobs 21"),
        ("teacher.api=vllm", {"length": 33}, r"rows.jsonl:1: its 33 tokens are too many .* length of 33"),
        ("teacher.api=sglang", {"length": 39}, r"rows.jsonl:1: its 33 tokens are too many .* length of 39"),
        ("train.on_policy=1", {"length": 40}, "the student's answer may have 48 tokens, and the server .* takes 39"),
        ("teacher.api=vllm", {"key": KEY}, "401 .* teacher.api_key_env"),
        ("teacher.api_key_env=WRONG_KEY", {"key": KEY}, r"401 \(Bearer \[key\] is not"),
        ("teacher.api_key_env=NO_SUCH_VARIABLE", {}, "NO_SUCH_VARIABLE is not set"),
        ("teacher.api=vllm", {"reverse": True}, "has another tokenizer than the run's .* ends in the ids"),
        ("teacher.api=vllm", {"reverse": True, "before": without_tokenize}, "has another tokenizer .* id \\d+ is"),
        ("teacher.api=sglang", {"reverse": True, "before": without_tokenize}, "has another tokenizer .* id \\d+ is"),
        ("loss.logits.temperature=2", {}, "teacher.url gives log-probabilities at temperature 1 alone"),
        ("teacher.weights=folder", {}, "teacher.weights: does not apply to a served teacher"),
        ("teacher.cache={path: c, mode: sample}", {}, "mode sample needs the whole vocabulary"),
    ],
)
def test_what_cannot_work_is_refused_before_training(
    pair, server, tmp_path, capsys, monkeypatch, override, changes, message
):
    monkeypatch.setenv("WRONG_KEY", "not-it")
    vars(server).update(changes | ({"_tokenizer": tiny.tokenizer(reverse=True)} if "reverse" in changes else {}))
    trial = served(pair, server, tmp_path)
    assert trial.command("check", override) == 2
    assert re.search(message, " ".join(capsys.readouterr().err.split()))
    if override.startswith("teacher.model"):
        assert trial.command("run", override) == 2 and not trial.folder.is_started


@pytest.mark.parametrize("keys", [{"api_key_env": KEY}, {"url": f"http://me:{KEY.replace('/', '')}@host/v1"}])
def test_a_key_in_the_recipe_is_refused_and_not_repeated(pair, server, tmp_path, capsys, keys):
    assert served(pair, server, tmp_path, teacher=keys).command("check") == 2
    assert "api_key_env" in (said := capsys.readouterr().err) and "tRUST" not in said


def test_logits_are_not_taken_for_log_probabilities(server):
    scores, ids = server._scores, np.arange(5, 9)
    server._scores = lambda *given: [(*rest, [(n, value + 9) for n, value in top]) for *rest, top in scores(*given)]
    with pytest.raises(Refused, match="--logprobs-mode"):
        protocol(server).targets(Document(ids, np.arange(3), ids[1:], np.arange(3), ""), 5, tiny.VOCABULARY)


def test_a_server_that_is_down_fails_a_check_here_and_warns_for_a_cluster(pair, models, tmp_path, capsys):
    with (gone := StandIn(models("llama"))).serving() as gone.url:
        trial = served(pair, gone, tmp_path, teacher={"timeout": 0.1})
    assert trial.command("check") == 2 and "start the server" in capsys.readouterr().err
    assert trial.command("check", "slurm.partition=gpu") == 0
    assert "It is checked again when the job starts" in " ".join("".join(capsys.readouterr()).split())
    assert trial.command("run") == 75


def test_a_filled_cache_needs_its_server_no_more(pair, server, tmp_path, capsys):
    trial = served(pair, server, tmp_path, teacher={"cache": {"path": str(tmp_path / "cache")}}, parallel={"tensor": 2})
    assert trial.command("cache") == 0 and "Starting 1 CPU rank" in capsys.readouterr().out
    assert json.loads((tmp_path / "cache" / "cache.json").read_text())["settings"]["k"] == 20
    server.before = lambda *_: pytest.fail("the server was asked")
    assert trial.command("check") == trial.command("check", "teacher.url=null") == 0
    assert trial.command("check", "teacher.model=another") == 2
    assert "teacher, served -> another, served" in capsys.readouterr().err


@pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp's llama-server")
def test_generate_against_llama_cpp(pair, models, tmp_path, capsys):
    rows = [{"input_ids": ids, "labels": [-100] * len(ids)} for ids in ([200, 7, 31], [50] * 9, [99, 4, 180, 66])]
    data, sampling = (
        {"train": str(tiny.write_rows(tmp_path / "rows.jsonl", rows))},
        {"temperature": 0, "max_new_tokens": 6},
    )
    teacher, folder = reference.load(models("llama")), shutil.copytree(models("llama"), tmp_path / "letters")
    is_letter = [tiny.tokenizer().decode([number]).encode().isalpha() for number in range(tiny.VOCABULARY)]
    teacher.lm_head.weight.data *= torch.tensor(is_letter)[:, None]  # It fails a request whose answer is not UTF-8.
    teacher.save_pretrained(folder)
    with llama_cpp.serving(folder, tmp_path) as url:
        trial = Trial.of(tmp_path, pair.recipe(sampling=sampling) | {"teacher": {"url": url, "timeout": 30}})
        assert trial.command("generate", f"data.train={data['train']}", "--to", tmp_path / "answers.jsonl") == 0
        assert trial.command("check") == 2
    assert "such as llama.cpp's, can only `generate`" in capsys.readouterr().err
    lines = (tmp_path / "answers.jsonl").read_text().splitlines()
    wanted = [row["input_ids"] + reference.greedy(teacher, row["input_ids"], 6) for row in rows]
    assert [json.loads(line)["input_ids"] for line in lines] == wanted
