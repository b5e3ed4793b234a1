"""No file is lost: precfix replaces only what it wrote, and only if that is unchanged."""

from dataclasses import replace

import onnx
import pytest

import precfix
from precfix.batch.job_file import read_jobs
from precfix.batch.run import run_batch
from precfix.storage.output_folder import NAMES
from tests import zoo
from tests.doubles import FakeEngines

HOT = zoo.CONV_OVERFLOW


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


@pytest.mark.parametrize("name", NAMES)
def test_a_folder_with_the_users_own_file_is_refused_before_the_search(name, out, repair):
    (out / name).write_text("mine")
    steps = []
    with pytest.raises(precfix.InputError, match=f"contains {name}, which precfix did not write"):
        repair(HOT, progress=steps.append)
    assert contents(out) == {name: b"mine"} and steps == ["Reading the model"]


def test_unchanged_files_are_replaced_and_others_stay(out, repair):
    (out / "notes.txt").write_text("mine")
    repair(zoo.HEALTHY)
    assert not repair(HOT).warnings
    assert (out / "notes.txt").read_text() == "mine" and not list(out.glob("kept*"))


def test_each_edit_by_hand_is_kept(out, repair):
    repair(HOT)
    for turn in (1, 2):
        (out / "plan.yaml").write_text(f"# edit {turn}")
        assert any(f"kept-{turn}" in warning for warning in repair(HOT).warnings)
    assert [contents(out / f"kept-{n}") for n in (1, 2)] == [
        {"plan.yaml": b"# edit 1"},
        {"plan.yaml": b"# edit 2"},
    ]


def test_a_result_with_no_record_of_its_files_is_backed_up_completely(out, repair):
    repair(zoo.HEALTHY)
    (out / ".precfix.json").unlink()
    before = contents(out)
    repair(HOT)
    assert contents(out / "kept-1") == before


def test_a_failure_leaves_a_passed_result_and_its_engine_in_place(out, repair, monkeypatch):
    FakeEngines(out.parent).install(monkeypatch)
    on_engines = {"backend": "tensorrt", "no_engine": False}
    assert repair(HOT, **on_engines).passed
    before = contents(out)
    failed = repair(HOT, strategies="constants", **on_engines)
    assert not failed.passed and failed.files[0] == out / "failed/model.onnx"
    retrained = replace(HOT, weights={k: v * 30 for k, v in HOT.weights.items()})
    given = {"output": out, "new_weights": True}
    assert not precfix.apply(retrained.model(), out / "plan.yaml", HOT.samples(), **given).passed
    assert contents(out) == before and "model.engine" in before
    assert repair(HOT, **on_engines).passed and not (out / "failed").exists()


def test_no_stale_engine_stays_beside_a_new_model(out, repair, monkeypatch):
    FakeEngines(out.parent).install(monkeypatch)
    repair(HOT, no_engine=False)
    assert (out / "model.engine").exists()
    repair(zoo.HEALTHY)
    assert not list(out.rglob("*.engine"))


@pytest.mark.parametrize("place", ["file/out", "x" * 300])
def test_an_unwritable_folder_is_found_before_the_search(place, repair, tmp_path):
    (tmp_path / "file").touch()
    steps = []
    with pytest.raises(precfix.InputError, match="cannot be written"):
        repair(HOT, output=tmp_path / place, progress=steps.append)
    assert steps == ["Reading the model"]


@pytest.fixture
def batch(tmp_path):
    HOT.save(tmp_path / "net")
    onnx.save(HOT.model(), tmp_path / "net.onnx")

    def call(jobs="[{model: net.onnx}]", output="out"):
        defaults = "{inputs: net/inputs, backend: emulator, no_engine: true}"
        (tmp_path / "jobs.yaml").write_text(f"output: {output}\ndefaults: {defaults}\njobs: {jobs}")
        return run_batch(read_jobs(tmp_path / "jobs.yaml"))

    return call


def test_one_job_does_not_replace_anothers_model(batch, tmp_path):
    before = contents(tmp_path / "net")
    with pytest.raises(precfix.InputError, match="model"):
        batch("[{model: net.onnx}, {model: net/model.onnx, name: old}]", output=".")
    assert contents(tmp_path / "net") == before


def test_a_batch_replaces_only_its_own_pages_and_logs(batch, out):
    (out / "index.html").write_text("my site")
    with pytest.raises(precfix.InputError, match=r"contains index\.html"):
        batch()
    (out / "net").mkdir()
    (out / "index.html").rename(out / "net/job.log")
    assert batch().exit_status == 2 and contents(out / "net") == {"job.log": b"my site"}
    (out / "net/job.log").unlink()
    (out / "junit.xml").write_text("edited")
    assert batch().exit_status == 0 and contents(out / "kept-1") == {"junit.xml": b"edited"}
