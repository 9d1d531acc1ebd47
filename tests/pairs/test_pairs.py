"""Any two features work together and equal float64, or `check` refuses the pair by name.

The second step is compared, from the export of the first, so that a resume and an export lie on the way. The
samples of the last validation hold the decoder against `transformers`.
"""

import contextlib
import re

import pytest

from tests import marks, reference
from tests.pairs import expected, features
from tests.pairs.inputs import Inputs, layout_of

CASES = features.covering_cases()
USUAL = 56  # The later cases add few pairs each.


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    with contextlib.ExitStack() as servers:
        yield Inputs(tmp_path_factory.mktemp("pairs"), servers)


def test_the_cases_hold_every_pair_that_is_not_refused():
    usual, held = (set().union(*(features.pairs_in(vars(one).values()) for one in CASES[:n])) for n in (USUAL, None))
    assert len(usual) > 0.9 * len(held)
    assert features.ALL_PAIRS - held == features.REFUSED.keys() | features.UNSAYABLE


@pytest.mark.parametrize("pair", features.REFUSED, ids=lambda pair: "+".join(sorted(pair)))
def test_a_refused_pair_is_named(inputs, tmp_path, capsys, pair):
    assert inputs.trial(features.case_of(*pair), tmp_path).command("check") == 2
    assert re.search(features.REFUSED[pair], capsys.readouterr().err)


def run(trial, case):
    if case.teacher in features.CACHES:
        assert trial.command("cache") == 0
    if case.resume != "no_stop":
        other = [f"parallel={layout_of(case, 'tp2-sp' if case.layout == 'one' else 'one')}"]
        assert trial.command("run", "train.time_limit=0.001s", *other * (case.resume == "other_layout")) == 75
    assert trial.run().command("export", "--step", 1, "--to", trial.path / "first") == 0


@pytest.mark.parametrize(
    "case", [*CASES[:USUAL], *map(marks.slow, CASES[USUAL:])], ids=lambda case: "+".join(vars(case).values())
)
def test_loss_and_gradients_equal_float64(inputs, tmp_path, accelerator, case):
    run(trial := inputs.trial(case, tmp_path, accelerator), case)
    student = expected.load(case, trial.path / "first" / "hf")
    stored = trial.stored(step=1).items()
    projections = {key: weight.double().requires_grad_() for key, weight in stored if key.startswith("projections.")}
    losses = expected.token_losses(case, inputs, student, projections)
    wanted = reference.gradients(losses.mean(), dict(student.named_parameters()) | projections)
    if case.student == "lora":
        wanted = expected.for_adapters(trial, wanted) | {name: wanted[name] for name in projections}
    if case.student == "frozen":
        wanted = {name: wanted[name] for name in wanted if re.search(r"\.(layers|h)\.[01]\.|^projections", name)}
        start = expected.load(case, inputs.model("student", case)).state_dict()
        last = expected.load(case, trial.path / "hf").state_dict()
        assert all(last[name].equal(start[name]) for name in start.keys() - wanted.keys())
    found = expected.second_gradients(trial, wanted if case.student == "lora" else None)

    found = {name: found[name] for name in wanted} if case.student == "frozen" else found
    row = trial.rows()[1]
    assert row["target_tokens"] in (len(losses), 2 * len(losses))
    assert row["loss"] == pytest.approx(losses.mean().item(), rel=1e-4)
    reference.assert_gradients_equal(row, found, wanted)
    if case.student != "classifier":
        last = [row for row in trial.folder.samples.rows() if row["step"] == 2]
        written = [{owner: row[owner] for owner in ("student", "teacher") if owner in row} for row in last]
        assert written == expected.samples(case, inputs, expected.load(case, trial.path / "hf"))
