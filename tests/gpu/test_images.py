"""A detector, from its export and a folder of images to a real engine and the report."""

import pytest

import precfix
from tests.exports import export, write_pictures
from tests.gpu.conftest import PYTHON

pytestmark = pytest.mark.skipif(not PYTHON, reason="PRECFIX_TEST_CLASSIC_PYTHON is not set")


@pytest.mark.parametrize("target", ["fp16", "int8"])
def test_the_engine_is_scored_on_labels_and_its_boxes_are_drawn(target, host, tmp_path):
    write_pictures(tmp_path)
    given = {"labels": tmp_path / "labels", "output": tmp_path / "out", "target": target}
    result = precfix.repair(export(), tmp_path / "images", **given, **host)
    checked = result.verification
    assert (checked.verdict, checked.backend, checked.engine) == ("passed", "tensorrt", "measured")
    assert checked.accuracy.score.drop <= 1
    assert (tmp_path / "out/report.html").read_text().count("5 detections") >= 2
