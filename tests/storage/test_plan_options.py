"""The options that a plan stores, and that a plan alone never makes precfix run code."""

import numpy as np
import pytest
import yaml
from PIL import Image

import precfix
from tests import zoo
from tests.checks.test_default_check import headed

COARSE = headed(4, 16, "up = Add(h, big)  y = Sub(up, big)", big=100.0)


@pytest.fixture
def apply(tmp_path):
    def call(example, *inputs, **options):
        given = {"backend": "emulator", "no_engine": True, "output": tmp_path / "again"}
        return precfix.apply(
            example.model(), tmp_path / "out/plan.yaml", *inputs, **given | options
        )

    return call


@pytest.mark.parametrize("chosen", [{"tolerance": 0.2}, {"check": "y=abs:0.5,y=cosine:0.9"}])
def test_apply_checks_as_repair_did_unless_told_otherwise(chosen, repair, apply):
    first = repair(COARSE, **chosen).verification
    again = apply(COARSE, COARSE.samples()).verification
    assert (again.verdict, again.tolerance, again.checks) == (
        "passed",
        first.tolerance,
        first.checks,
    )
    assert not apply(COARSE, COARSE.samples(), tolerance=0.01, check="l2").passed


def test_apply_reads_images_as_repair_did(repair, apply, tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (4, 20, 30, 3))):
        Image.fromarray(np.uint8(pixels)).save(folder / f"{index}.png")
    how = {"image_mean": "10,20,30", "image_std": 2, "image_order": "bgr", "image_fit": "crop"}
    first = repair(zoo.CONV_OVERFLOW, inputs=folder, **how).verification.accuracy
    assert apply(zoo.CONV_OVERFLOW, folder).verification.accuracy.error == first.error


@pytest.mark.parametrize("option", ["check", "metric"])
@pytest.mark.parametrize("marked", [True, False])
def test_code_that_only_a_plan_names_is_never_run(option, marked, repair, apply, tmp_path):
    script, trace = tmp_path / "mine.py", tmp_path / "ran"
    script.write_text(f"open({str(trace)!r}, 'w').close()\ncheck = metric = lambda a, b: 1e-3\n")
    repair(zoo.HEALTHY, **{option: str(script)})
    trace.unlink()
    if not marked:
        plan = yaml.safe_load((path := tmp_path / "out/plan.yaml").read_text())
        plan["options"][option] = str(script)
        path.write_text(yaml.safe_dump(plan))
    with pytest.raises(precfix.InputError, match=f"Give --{option} again"):
        apply(zoo.HEALTHY, zoo.HEALTHY.samples())
    assert apply(zoo.HEALTHY).verification.verdict == "unchecked"
    assert not trace.exists()
    assert apply(zoo.HEALTHY, zoo.HEALTHY.samples(), **{option: str(script)}).passed


def test_a_plan_that_failed_is_not_applied_as_if_it_had_passed(repair, apply):
    assert not repair(COARSE, strategies="scale").passed
    with pytest.raises(precfix.InputError, match="records a failure: output 'y'"):
        apply(COARSE)
    again = apply(COARSE, COARSE.samples(), tolerance=0.2)
    assert again.passed and any("records a failure" in warning for warning in again.warnings)
