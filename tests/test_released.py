"""The commands and stored files of earlier releases still work. Those releases wrote the data."""

import hashlib
import json
import shutil
from dataclasses import fields

import onnx
import pytest
import typer.main
import yaml

import precfix
import precfix.results
from precfix.batch.job_file import read_jobs
from precfix.cli.commands import app
from precfix.options.config import read_config
from precfix.repairs.rewrites import REWRITES
from tests.test_docs import BLOCK, ROOT, run_line

OLD = ROOT / "tests/data/release-0.1.0"
STORED = ROOT / "tests/data/release-0.2.0"
PAGES = {
    f"{release.name}/{name}": text
    for release in (OLD, STORED)
    for part in (release / "examples.md").read_text().split("\n## ")[1:]
    for name, text in [part.split("\n", 1)]
}
each_release = pytest.mark.parametrize("release", [OLD, STORED], ids=lambda path: path.name)
MODEL, INPUTS = "examples/overflow/model.onnx", "examples/overflow/inputs"
EMULATED = {"backend": "emulator", "no_engine": True}


@pytest.fixture
def configs(checkout):
    for name in ("jobs.yaml", "boards.yaml", "repair.yaml"):
        shutil.copy(OLD / name, checkout / "configs")
    return checkout / "configs"


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_in_its_docs_run(page, configs):
    for kind, body, _ in BLOCK.findall(PAGES[page]):
        if kind == "python":
            exec(compile(body, page, "exec"), {})
        for line in body.splitlines() if kind == "sh" else ():
            run_line(line)  # which asserts the exit status


@each_release
def test_every_flag_remains(release):
    commands = typer.main.get_command(app).commands
    for name, flags in json.loads((release / "flags.json").read_text()).items():
        assert set(flags.split()) <= {flag for each in commands[name].params for flag in each.opts}


@pytest.mark.parametrize("name", ["fp16", "bf16", "dla", "pins"])
def test_its_plans_apply_and_pass(name, checkout):
    path = OLD / f"plan-{name}.yaml"
    old, result = yaml.safe_load(path.read_text()), precfix.apply(MODEL, path, INPUTS, **EMULATED)
    # That release gave a pass with no margin for new inputs, which its BF16 plan lacks.
    assert result.passed and result.verification.verdict == (
        "unproven" if name == "bf16" else "passed"
    )
    assert result.plan.pinned == {node["name"] for node in old["fp32_nodes"]}
    assert result.plan.exponents == {t: s["exponent"] for s in old["scales"] for t in s["tensors"]}
    assert result.verification.accuracy.error == pytest.approx(old["verified"]["error"], rel=0.2)
    onnx.checker.check_model(result.files[0], full_check=True)


def test_its_job_and_config_files_open_whole(configs):
    jobs = {job.name: job.options for job in read_jobs(configs / "jobs.yaml").jobs}
    assert list(jobs) == ["overflow-fp16", "overflow-dla", "roomy", "pins-only"]
    boards = [job.options for job in read_jobs(configs / "boards.yaml").jobs]
    assert len({(each["target"], each["host"]) for each in boards if each["strict"]}) == 4
    inputs = configs / ".." / INPUTS
    expected = {"inputs": inputs, "tolerance": 0.01, "headroom": 8, "time_budget": 600}
    assert read_config(configs / "repair.yaml") == expected


def keys_of(value, path=""):
    if isinstance(value, list):
        return {key for item in value for key in keys_of(item, path)}
    entries = value.items() if isinstance(value, dict) else ()
    return {path}.union(*(keys_of(item, f"{path}.{key}") for key, item in entries))


@each_release
def test_a_report_keeps_its_keys_except_those_in_the_changelog(release, checkout):
    precfix.repair(MODEL, INPUTS, **EMULATED)
    reports = release / "report.json", checkout / "precfix-out/report.json"
    old, new = (keys_of(json.loads(path.read_text())) for path in reports)
    of_accuracies = (".spread", ".row_bound", ".row_level")
    assert {key for key in old - new if not key.endswith(of_accuracies)} <= {
        ".environment.operators",
        ".plan.narrow_products",
        ".verification.minimal_on",
    }


def test_results_keep_their_attributes_except_those_in_the_changelog():
    gone = set()
    for name, attributes in json.loads((STORED / "results.json").read_text()).items():
        kind = getattr(precfix.results, name)
        gone |= set(attributes.split()) - {*dir(kind), *(each.name for each in fields(kind))}
    assert gone == {"minimal_on", "spread", "row_bound", "row_level"}


# Hashes of the graphs and the calibration cache that 0.2.0 wrote from each plan, and its flags.
WRITTEN = json.loads((STORED / "written.json").read_text())
FLAGS = {"--noTF32", "--fp16", "--int8", "--stronglyTyped", "--allowGPUFallback"}


def remove_guard(graph):
    """Remove the three nodes that multiply the result of one Cast by 1."""
    (index,) = (i for i, node in enumerate(graph.node) if node.output[0].endswith("/unguarded"))
    graph.node[index].output[0] = graph.node[index + 3].output[0]
    del graph.node[index + 1 : index + 4]


@pytest.mark.parametrize("name", WRITTEN)
def test_a_plan_of_format_2_gives_the_files_that_it_gave_then(name, tmp_path):
    out = tmp_path / "out"
    precfix.apply(STORED / name / "model.onnx", STORED / name / "plan.yaml", output=out, **EMULATED)
    graphs = {path.name: onnx.load(path).graph for path in out.glob("*.onnx")}
    if name == "multiply-patches":  # TensorRT-RTX 1.4 cannot load its FP32 MatMul without a guard
        remove_guard(graphs["model.onnx"])
    files = {name: graph.SerializeToString() for name, graph in graphs.items()}
    files |= {path.name: path.read_bytes() for path in out.glob("calibration.cache")}
    found = {name: hashlib.sha256(content).hexdigest()[:16] for name, content in files.items()}
    flags = sorted(FLAGS.intersection((out / "trtexec.sh").read_text().split()))
    assert found | {"flags": flags} == WRITTEN[name]


def test_every_rewrite_has_a_stored_plan():
    plans = (yaml.safe_load(path.read_text()) for path in STORED.glob("*/plan.yaml"))
    stored = {name for plan in plans for name in plan.get("rewrites", ())}
    since = {"fold-even-affine"}
    assert stored == {*REWRITES, "legalize-for-dla", "equalize-channels"} - since
