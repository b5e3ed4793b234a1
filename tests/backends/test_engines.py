"""Real engines, built with TensorRT-RTX, which needs no GPU for that."""

import pytest

import precfix
from tests import zoo
from tests.conftest import this_machine

pytestmark = pytest.mark.builds


@pytest.mark.parametrize("name", ["CONV_SILU", "TWO_MASKS", "ANGLES", "BRANCH", "HEALTHY"])
def test_an_emulated_repair_builds_an_engine_and_says_that_it_was_not_run(name, repair, tmp_path):
    result = repair(getattr(zoo, name), no_engine=False)
    assert (result.verification.engine, result.builds) == ("built, not run", 1)
    assert (tmp_path / "out/model.engine").stat().st_size > 10_000
    assert "engine: built, not run" in (tmp_path / "out/plan.yaml").read_text()


def test_apply_builds_from_the_plan_and_reuses_the_cache(repair, tmp_path):
    repair(zoo.HEALTHY)
    builds = [
        precfix.apply(
            zoo.HEALTHY.model(), tmp_path / "out/plan.yaml", output=tmp_path / name
        ).builds
        for name in "ab"
    ]
    assert builds == [1, 0]
    assert (tmp_path / "a/model.engine").read_bytes() == (tmp_path / "b/model.engine").read_bytes()


def test_an_engine_of_an_earlier_plan_is_not_left_beside_a_new_one(repair, tmp_path):
    repair(zoo.CONV_OVERFLOW, no_engine=False)
    repair(zoo.CONV_OVERFLOW, strategies="pin")
    assert not (tmp_path / "out/model.engine").exists()


def test_asking_for_tensorrt_without_a_gpu_is_exit_3(cli, tmp_path):
    if this_machine().runs:
        pytest.skip("this machine runs engines")
    zoo.HEALTHY.save(tmp_path)
    done = cli("repair", "model.onnx", "--backend", "tensorrt", "--quiet")
    assert done.returncode == 3
    assert this_machine().obstacle in done.stderr
