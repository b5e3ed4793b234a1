"""A GPU that stops working is named as the cause, and no plan is blamed for it."""

import pytest

import precfix
from tests import zoo
from tests.fake_tensorrt import FakeTensorRT
from tests.output.deployment.test_files import script

REMEDY = "Check that the GPU and its driver work"


@pytest.mark.parametrize("builds", [1, 2, 4])
def test_a_search_stops_and_can_be_run_again(builds, repair, tmp_path, monkeypatch):
    FakeTensorRT(tmp_path, lost_after=builds).install(monkeypatch)
    with pytest.raises(precfix.BackendError, match=REMEDY):
        repair(zoo.CONV_OVERFLOW, backend="tensorrt", no_engine=False)
    assert not (tmp_path / "out").exists()
    FakeTensorRT(tmp_path).install(monkeypatch)
    result = repair(zoo.CONV_OVERFLOW, backend="tensorrt", no_engine=False)
    assert result.verification.proven and not result.plan.fp32_nodes


def test_a_faulty_driver_is_not_taken_for_a_missing_gpu(repair, tmp_path, monkeypatch):
    FakeTensorRT(tmp_path, lost_after=0).install(monkeypatch)
    warning, *_ = repair(zoo.CONV_OVERFLOW, backend="auto").warnings
    assert "a GPU is present" in warning and "CUDA_ERROR_UNKNOWN" in warning and REMEDY in warning
    done = script(tmp_path / "out")
    assert done.returncode == 1 and REMEDY in done.stderr
