"""A damaged cache, on this machine or on a board, never causes a wrong verdict."""

import sys

import pytest

import precfix
from precfix.errors import KilledError
from precfix.storage.cache import Cache
from tests import zoo
from tests.backends.test_remote import LARGE
from tests.backends.test_typing import is_right
from tests.doubles import FakeEngines
from tests.fake_tensorrt import FakeTensorRT, Rig

DAMAGES = {
    "emptied": lambda content: b"",
    "zeroed": lambda content: bytes(len(content)),
    "one bit": lambda content: content[:-1] + bytes([content[-1] ^ 1]),
}


def spoil(paths, damage):
    paths = list(paths)
    assert paths
    for path in paths:
        path.write_bytes(DAMAGES[damage](path.read_bytes()))


def test_a_record_that_was_changed_is_ignored(tmp_path):
    cache = Cache(tmp_path)
    cache.put("verdict", {"error": 0.9})
    (record,) = tmp_path.rglob("verdict")
    record.write_text(record.read_text().replace("0.9", "0.0"))
    assert cache.get("verdict") is None


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_engine_is_built_again(damage, tmp_path, monkeypatch):
    FakeTensorRT(tmp_path).install(monkeypatch)
    first = Rig(tmp_path, LARGE)
    whole = first.backend.engine_file(first.candidate()).read_bytes()
    spoil(first.cache.engines.iterdir(), damage)
    second = Rig(tmp_path, LARGE)
    assert len(second.backend.engine_file(second.candidate()).read_bytes()) == len(whole)
    assert is_right(second, second.candidate())


def test_a_rebuilt_engine_does_not_inherit_the_old_verdict(repair, tmp_path, monkeypatch):
    given = {"backend": "tensorrt", "no_engine": False, "target": "dla", "strategies": "scale"}
    given["inputs"] = zoo.CONV_SILU.samples(2)
    FakeTensorRT(tmp_path, dla_cores=2).install(monkeypatch)
    assert repair(zoo.CONV_SILU, **given).passed
    for engine in (tmp_path / "cache").rglob("*.engine"):
        engine.unlink()
    FakeTensorRT(tmp_path, dla_cores=2, wrong_on_dla=["conv1"]).install(monkeypatch)
    assert not repair(zoo.CONV_SILU, **given).passed


@pytest.mark.parametrize("damage", ["zeroed", "one bit"])
def test_damaged_files_on_the_board_are_sent_again(damage, board, tmp_path):
    first = Rig(tmp_path / "one", LARGE, **board)
    assert is_right(first, first.candidate())
    first.host.close()
    spoil((tmp_path / "board").glob("*/*/inputs/*"), damage)
    second = Rig(tmp_path / "two", LARGE, **board)
    assert is_right(second, second.candidate(fp32=["first"]))
    second.host.close()


def test_a_build_that_is_always_killed_never_causes_an_fp32_fallback(repair, tmp_path, monkeypatch):
    def short_of_memory(plan):
        if not plan.fp32_nodes:
            raise KilledError("the worker ended with SIGKILL")

    FakeEngines(tmp_path, unbuildable=short_of_memory).install(monkeypatch)
    with pytest.raises(precfix.BackendError, match=r"SIGKILL\. Give it more memory"):
        repair(zoo.CONV_OVERFLOW, backend="tensorrt", no_engine=False)
    FakeEngines(tmp_path).install(monkeypatch)
    result = repair(zoo.CONV_OVERFLOW, backend="tensorrt", no_engine=False)
    assert result.verification.proven and not result.plan.fp32_nodes


@pytest.mark.parametrize("variables", [{"PRECFIX_TENSORRT": "tensorrt"}, None])
def test_an_unusable_board_is_an_error_and_changes_nothing(variables, server, repair, tmp_path):
    repair(zoo.HEALTHY)
    before = {path: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    python = sys.executable if variables else tmp_path / "absent"
    there = server.options(tmp_path, python, variables or {})
    with pytest.raises(precfix.BackendError, match="board"):
        repair(zoo.CONV_OVERFLOW, backend="auto", no_engine=False, **there)
    assert {path: path.read_bytes() for path in (tmp_path / "out").iterdir()} == before
