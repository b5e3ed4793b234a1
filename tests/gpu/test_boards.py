"""What a board's owner relies on, as far as a real GPU can show it."""

import shutil

import numpy as np
import pytest

from precfix.options import Options
from precfix.workflow.doctor import examine
from tests import zoo
from tests.backends.test_typing import SHAPE_INPUT, is_right
from tests.fake_tensorrt import Rig
from tests.oracle import run
from tests.output.deployment.test_files import script, write_files

pytestmark = pytest.mark.gpu


def test_the_scripts_engine_is_adopted_and_run(tmp_path):
    rig, out = Rig(tmp_path, zoo.HEALTHY), tmp_path / "out"
    write_files(rig, out, built=False)
    assert script(out).returncode == 0
    before, engine = set(out.iterdir()), rig.backend.adopt(out / "model.engine")
    assert rig.backend.bindings(engine) == [
        {"name": "x", "is_input": True, "type": "float32", "shape": [-1, 24]},
        {"name": "y", "is_input": False, "type": "float32", "shape": [-1, 10]},
    ]
    (found,) = rig.backend.run(engine, rig.samples, [0])
    np.testing.assert_allclose(
        found["y"], run(zoo.HEALTHY.model(), rig.samples.get(0))[0], atol=5e-3
    )
    assert set(out.iterdir()) == before
    assert rig.environment.clocks or not shutil.which("nvidia-smi")


def test_an_input_can_set_a_shape(tmp_path):
    rig = Rig(tmp_path, SHAPE_INPUT)
    assert is_right(rig, rig.candidate())


def test_the_gpu_behaves_as_precfix_assumes():
    checkup = examine(Options())
    print(checkup.environment, *checkup.findings, sep="\n")
    assert checkup.passed and len(checkup.findings) >= 10
