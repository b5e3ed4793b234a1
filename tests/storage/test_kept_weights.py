"""A plan or a model that the user edited keeps its weights when a later run replaces the result."""

import shutil

import onnx
import pytest

import precfix
from precfix.storage.output_folder import replacing
from tests import zoo
from tests.workflow.test_int8 import RESIDUAL


@pytest.fixture
def out(repair, tmp_path):
    assert repair(RESIDUAL, target="int8").plan.weights_in_use
    return tmp_path / "out"


def applied(plan, output):
    result = precfix.apply(
        RESIDUAL.model(), plan, output=output, backend="emulator", no_engine=True
    )
    return result.plan.rounded_weights


@pytest.mark.parametrize(
    ("source", "edited", "found"),
    [
        ("plan.yaml", "plan.yaml", "kept-1/plan.yaml"),
        ("rung-1.yaml", "rung-1.yaml", "kept-1/rung-1.yaml"),
        ("rung-1.yaml", "plan.yaml", "kept-1/plan.yaml"),
        ("plan.yaml", "mine.yaml", "mine.yaml"),
    ],
)
def test_an_edited_plan_still_applies_after_later_runs(source, edited, found, out, repair):
    (out / edited).write_text((out / source).read_text() + "# mine\n")
    before = applied(out / edited, out.parent / "before")
    repair(zoo.HEALTHY)
    assert not repair(zoo.HEALTHY).warnings
    assert before and applied(out / found, out.parent / "after") == before


def test_a_kept_plan_that_was_put_back_is_kept_with_its_weights_again(out, repair):
    (out / "plan.yaml").write_text((out / "plan.yaml").read_text() + "# mine\n")
    repair(zoo.HEALTHY)
    shutil.copy(out / "kept-1/plan.yaml", out)
    repair(zoo.HEALTHY)
    assert applied(out / "kept-2/plan.yaml", out.parent / "after")


def test_weights_that_a_kept_plan_shares_with_the_rungs_serve_both(out):
    (out / "plan.yaml").write_text((out / "rung-1.yaml").read_text())
    before = applied(out / "rung-1.yaml", out)
    for plan in ("kept-1/plan.yaml", "rung-1.yaml"):
        assert applied(out / plan, out.parent / "after") == before


def test_an_edited_model_keeps_its_external_data(repair, tmp_path):
    outside = {"save_as_external_data": True, "location": "model.onnx.data", "size_threshold": 0}
    with replacing(out := tmp_path / "out") as stage:
        onnx.save(zoo.HEALTHY.model(), stage / "model.onnx", **outside)
    edited = onnx.load(out / "model.onnx", load_external_data=False)
    edited.doc_string = "mine"
    onnx.save(edited, out / "model.onnx")
    repair(zoo.HEALTHY)
    assert onnx.load(out / "kept-1/model.onnx").graph.initializer[0].raw_data


def test_a_result_that_serves_as_the_reference_is_not_replaced(repair, tmp_path):
    repair(zoo.HEALTHY)
    with pytest.raises(precfix.InputError, match="would overwrite the input"):
        repair(zoo.HEALTHY, reference=tmp_path / "out/model.onnx")
