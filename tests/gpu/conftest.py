"""A classic TensorRT on this machine, in the Python that PRECFIX_TEST_CLASSIC_PYTHON names."""

import os

import pytest

import precfix
from precfix.output.report.summary import summary
from tests.fake_tensorrt.sshd import write_script

PYTHON = os.environ.get("PRECFIX_TEST_CLASSIC_PYTHON")


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Options for `--host`, with an ssh that stays on this machine."""
    write_script(tmp_path / "bin/ssh", 'for last; do :; done\nexec sh -c "$last"')
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    return {"host": "here", "host_python": PYTHON, "host_cache": str(tmp_path / "board")}


@pytest.fixture
def on_host(host, tmp_path):
    def call(example, **options):
        given = example.model(), example.samples()
        result = precfix.repair(*given, output=tmp_path / "out", **host, **options)
        print(*summary(result), *result.warnings, sep="\n")
        return result

    return call
