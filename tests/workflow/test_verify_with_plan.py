"""`verify` takes its checks from the plan that is beside the candidate."""

import pytest

import precfix
from precfix.output.report.summary import check_summary
from tests import zoo
from tests.samples.test_streams import METER, STATE, stream
from tests.storage.test_plan_options import COARSE
from tests.workflow.test_int8 import RESIDUAL


@pytest.fixture
def verify(tmp_path):
    def call(example, inputs=None, **options):
        given = example.model(), tmp_path / "out/model.onnx", inputs or example.samples()
        return precfix.verify(*given, backend="emulator", **options)

    return call


@pytest.mark.parametrize(
    ("chosen", "flags"),
    [
        ({"tolerance": 0.2}, "--tolerance 0.2"),
        ({"check": "y=abs:0.5"}, "--tolerance 0.01 --check y=abs:0.5"),
    ],
)
def test_the_plan_gives_what_no_flag_or_config_does(chosen, flags, repair, verify, tmp_path):
    repair(COARSE, **chosen)
    check = verify(COARSE)
    assert check.passed
    assert dict(check_summary(check))["Plan"] == f"took {flags} from {tmp_path}/out/plan.yaml"
    (config := tmp_path / "strict.yaml").write_text("check: l2")
    strict = verify(COARSE, tolerance=0.01, config=config)
    assert not strict.passed and "Plan" not in dict(check_summary(strict))


def test_an_int8_plan_needs_neither_its_weights_nor_its_options(repair, verify, tmp_path):
    repair(RESIDUAL, target="int8")
    (tmp_path / "out/plan.weights.npz").unlink()
    plan = tmp_path / "out/plan.yaml"
    plan.write_text(plan.read_text().replace("options: {tolerance: 0.05}", "options: {}"))
    check = verify(RESIDUAL)
    assert check.passed and check.verification.tolerance == 0.05 and not check.warnings


def test_the_state_is_fed_back_as_it_was_for_the_plan(repair, verify):
    repair(METER, inputs=stream(4), **STATE)
    assert verify(METER, stream(20)).verification.longest_sequence == 20


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [("sha256: ", "sha256: a", "another model"), ("target:", "tagret:", "no key 'tagret'")],
)
def test_a_plan_that_does_not_fit_loosens_nothing(old, new, reason, repair, verify, tmp_path):
    repair(COARSE, tolerance=0.2)
    plan = tmp_path / "out/plan.yaml"
    plan.write_text(plan.read_text().replace(old, new))
    check = verify(COARSE)
    assert not check.passed and reason in check.warnings[0]


def test_a_function_that_only_the_plan_names_is_not_run(repair, verify, tmp_path):
    script, trace = tmp_path / "mine.py", tmp_path / "ran"
    script.write_text(f"open({str(trace)!r}, 'w').close()\ncheck = lambda a, b: 1e-3\n")
    repair(zoo.HEALTHY, check=str(script))
    trace.unlink()
    assert "give --check again" in verify(zoo.HEALTHY).warnings[0] and not trace.exists()
