"""A user's own plugin, whose FP16 path is wrong, on real engines of TensorRT 8.

PRECFIX_TEST_NVCC_FLAGS says where TensorRT's headers and library are. On a Jetson, give -lnvinfer.
"""

import os
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest

import precfix
from tests import zoo
from tests.gpu.conftest import PYTHON
from tests.models import Example, matrix
from tests.output.deployment.test_files import script

FLAGS = os.environ.get("PRECFIX_TEST_NVCC_FLAGS")
pytestmark = pytest.mark.skipif(
    not (PYTHON and FLAGS), reason="PRECFIX_TEST_CLASSIC_PYTHON or PRECFIX_TEST_NVCC_FLAGS is unset"
)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("plugin") / "libsquash.so"
    source = Path(__file__).with_name("squash_plugin.cu")
    shared = ["-arch=native", "-shared", "-Xcompiler", "-fPIC", "-w", "-o", path]
    subprocess.run(["nvcc", *shared, source, *shlex.split(FLAGS)], check=True)
    return str(path)


def with_squash(gain, slow_bits):
    text = f"""(float[1,32,16,16] x) => (float[1,32,16,16] y) {{
    [before] h = Conv(x, u)  [custom] p = Squash<slow_bits={slow_bits}>(h)
    [after] y = Conv(p, v) }}"""
    weights = {"u": matrix(32, 32, 1, 1, gain=gain), "v": matrix(32, 32, 1, 1, seed=1)}
    return Example(text, zoo.normal(1, 32, 16, 16), weights)


def right_outputs(example, samples, folder):
    """Save reference outputs from NumPy, so the test does not rely on the plugin's FP32 path."""
    folder.mkdir()
    u, v = (example.weights[name][:, :, 0, 0] for name in "uv")
    for index, sample in enumerate(samples):
        h = np.einsum("oi,nihw->nohw", u, sample["x"])
        y = np.einsum("oi,nihw->nohw", v, h / np.sqrt(h * h + 1000))
        np.savez(folder / f"{index}.npz", y=y.astype(np.float32))
    return folder


@pytest.mark.parametrize("slow_bits", [32, 16], ids=["FP16 is faster", "FP32 is faster"])
def test_a_plugin_with_a_wrong_fp16_path_stays_in_fp32(slow_bits, library, on_host, host, tmp_path):
    example, out = with_squash(400, slow_bits), tmp_path / "out"
    result = on_host(example, plugin=library)
    assert result.verification.proven
    assert [(pin.name, pin.reason) for pin in result.plan.fp32_nodes] == [("custom", "plugin")]
    # Where FP32 is faster, the builder never shows the fault.
    named = [fault.node for fault in result.diagnosis.faults if fault.cause == "plugin"]
    assert named == ["custom"] * (slow_bits == 32)
    rebuilt = tmp_path / "rebuilt.engine"
    done = script(out, str(rebuilt), "--plugin", library, python=PYTHON)
    assert done.returncode == 0, done.stderr
    new = example.samples(seed=2)
    given = {"reference": right_outputs(example, new, tmp_path / "right"), "plugin": library}
    assert precfix.verify(example.model(), rebuilt, new, **given, **host).verification.proven


def test_a_plugin_that_is_right_in_fp16_is_not_pinned(library, on_host):
    result = on_host(with_squash(10, 32), plugin=library)
    assert result.verification.proven and not result.plan.pinned


def test_a_missing_library_is_named_as_the_cause(on_host):
    with pytest.raises(precfix.BackendError, match="--plugin"):
        on_host(with_squash(10, 32))
