"""Job files: what they mean, and how their mistakes are reported."""

import json
import shutil
from itertools import permutations
from pathlib import Path

import jsonschema
import pytest
import yaml

from precfix import InputError
from precfix.batch.job_file import read_jobs
from precfix.batch.job_schema import OPTIONS, JobFileError, schema_text
from precfix.batch.run import select
from precfix.options import Options
from precfix.options.config import read_config
from tests import zoo

CONFIGS = Path(__file__).parents[2] / "configs"


@pytest.fixture
def read(tmp_path):
    """Read a job file that is next to a.onnx, b.onnx, net/model.onnx and inputs/."""
    for name in ("a.onnx", "b.onnx", "net/model.onnx", "inputs/0.npz"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()

    def call(text, **keywords):
        (tmp_path / "jobs.yaml").write_text(text)
        return read_jobs(tmp_path / "jobs.yaml", **keywords)

    return call


def names(file):
    return [job.name for job in file.jobs]


def schema_errors(text):
    validator = jsonschema.Draft7Validator(json.loads(schema_text()))
    return list(validator.iter_errors(yaml.safe_load(text)))


def test_the_matrix_multiplies_every_job(read):
    file = read("matrix: {target: [fp16, bf16]}\njobs: [{model: a.onnx}, {model: net/model.onnx}]")
    assert names(file) == ["a-fp16", "a-bf16", "net-fp16", "net-bf16"]
    assert [job.target for job in file.jobs] == ["fp16", "bf16"] * 2


def test_boards_and_targets_are_axes(read):
    file = read("""
        defaults: {model: a.onnx}
        matrix: {target: [fp16, dla], host: [null, me@orin], exclude: [{target: dla, host: null}]}
    """)
    assert names(file) == ["a-fp16-local", "a-fp16-me@orin", "a-dla-me@orin"]
    assert [job.options.get("host") for job in file.jobs] == [None, "me@orin", "me@orin"]


def test_models_can_be_an_axis(read):
    file = read("matrix: {headroom: [2, 8], model: [a.onnx, b.onnx]}")
    assert sorted(names(file)) == ["a-headroom_2", "a-headroom_8", "b-headroom_2", "b-headroom_8"]


def test_models_of_one_name_keep_their_jobs_names_in_any_order(read, tmp_path):
    (tmp_path / "net/a.onnx").touch()
    first = read("matrix: {model: [a.onnx, net/a.onnx]}")
    second = read("matrix: {model: [net/a.onnx, a.onnx]}")
    assert len(set(names(first))) == 2
    assert first.jobs == second.jobs[::-1]


def test_a_job_overrides_the_matrix_and_the_matrix_overrides_defaults(read):
    file = read("""
        defaults: {tolerance: 1e-3, headroom: 2, seed: 5}
        matrix: {headroom: [8, 16]}
        jobs:
          - {model: a.onnx}
          - {model: b.onnx, headroom: 32, seed: null}
          - {model: b.onnx, name: c, headroom: 3, matrix: {headroom: [64]}}
    """)
    assert {job.name: job.options for job in file.jobs} == {
        "a-headroom_8": {"tolerance": 1e-3, "headroom": 8, "seed": 5},
        "a-headroom_16": {"tolerance": 1e-3, "headroom": 16, "seed": 5},
        "b": {"tolerance": 1e-3, "headroom": 32},
        "c-headroom_64": {"tolerance": 1e-3, "headroom": 64, "seed": 5},
    }


def test_exclude_matches_parsed_values_and_defaults(read):
    file = read("""
        matrix:
          target: [fp16, bf16]
          seed: [null, 1]
          exclude: [{target: BF16, seed: 0}, {model: b.onnx, target: fp16}]
        jobs: [{model: a.onnx}, {model: b.onnx}]
    """)
    assert names(file) == ["a-fp16-seed_default", "a-fp16-seed_1", "a-bf16-seed_1", "b-bf16-seed_1"]


def test_exclude_matches_the_default_tolerance_of_each_target(read):
    file = read("matrix: {model: [a.onnx], target: [null, bf16, int8], exclude: [tolerance: 0.01]}")
    assert names(file) == ["a-int8"]


def test_paths_are_relative_to_the_file_that_contains_them(read, tmp_path, monkeypatch):
    (tmp_path / "net/options.yaml").write_text("inputs: ../inputs\nseed: 3\nheadroom: 2")
    read("output: out\njobs: [{model: a.onnx, config: net/options.yaml, seed: 4, cache: c}]")
    monkeypatch.chdir(tmp_path / "inputs")
    (job,) = read_jobs(Path("../jobs.yaml")).jobs
    paths = job.model, job.folder, job.options["inputs"], job.options["cache"]
    assert all(path.is_absolute() for path in paths)
    assert [p.resolve() for p in paths] == [
        tmp_path / n for n in ("a.onnx", "out/a", "inputs", "c")
    ]
    assert (job.options["seed"], job.options["headroom"]) == (4, 2)


def test_an_option_means_what_it_means_in_a_config_file(read, tmp_path):
    text = "{time-budget: 5m, workspace: 2G, shapes: 'x:1x3', strategies: [pin], inputs: inp*}"
    (tmp_path / "config.yaml").write_text(text)
    (job,) = read(f"defaults: {text}\njobs: [model: a.onnx]").jobs
    assert job.options == read_config(tmp_path / "config.yaml")
    assert not schema_errors(f"defaults: {text}")


@pytest.mark.parametrize("empty", ["keep-fp32: [null]", "keep-fp32:\n    -", "keep-fp32:"])
def test_an_option_with_only_empty_entries_restores_the_default(read, empty):
    (job,) = read(f"defaults: {{keep-fp32: head}}\njobs:\n  - model: a.onnx\n    {empty}").jobs
    assert job.options == {}


def test_hyphens_and_underscores_are_alike(read):
    for key in ("max_dla_segments", "max-dla-segments", "max-dla_segments"):
        assert read(f"jobs: [{{model: a.onnx, {key}: 3}}]").jobs[0].options == {
            "max_dla_segments": 3
        }
    assert not schema_errors("matrix: {max-builds: [1], max_samples: [2]}")
    for first, second in permutations(("max-builds", "max_builds")):
        with pytest.raises(JobFileError, match="line 3: 'max_builds' is given twice"):
            read(f"defaults:\n  {first}: 1\n  {second}: 2")


def test_a_mistake_in_a_config_file_is_reported_with_the_lines_of_both_files(read, tmp_path):
    (tmp_path / "options.yaml").write_text("seed: 1\n\nheadroom: lots")
    with pytest.raises(
        JobFileError, match=r"jobs.yaml, line 2: .*options.yaml, line 3: --headroom"
    ):
        read("jobs:\n  - {model: a.onnx, config: options.yaml}")


def test_every_mistake_is_reported_with_its_line(read):
    text = """defaults:
      tolerence: 1e-3
      headroom: lots
    \rmatrix:
      target: [fp16, fp8]
      seed: 4
    \rjobs:
      - modle: a.onnx
      - model: gone.onnx
        inputs: nowhere
        name: ../up
        timeout: soon
    \rjob: []""".replace("    \r", "")
    with pytest.raises(JobFileError) as caught:
        read(text)
    expected = {
        2: "Did you mean 'tolerance'?",
        3: "--headroom cannot be 'lots'",
        5: "--target cannot be 'fp8'",
        6: "takes a list",
        8: "Did you mean 'model'?",
        9: "gone.onnx: No such file",
        10: "nowhere: No such file",
        11: "cannot name a folder",
        12: "give a time",
        13: "Did you mean 'jobs'?",
    }
    for mistake, (line, words) in zip(caught.value.mistakes, expected.items(), strict=True):
        assert f"jobs.yaml, line {line}: " in mistake
        assert words in mistake


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "needs a model"),
        ("jobs: [a.onnx]", "list of entries"),
        ("jobs: {model: a.onnx}", "list of entries"),
        ("defaults: [1]", "key: value"),
        ("tolerance: 1", "under `defaults`"),
        ("output: [a]", "give a path"),
        ("jobs: [{model: a.onnx, inputs: [inputs, 'inputs/*.npy']}]", "*.npy: No such file"),
        ("jobs: [{model: a.onnx, check: 'y=mine.py'}]", "mine.py: No such file"),
        ("jobs: [model: [a.onnx]]", "give a path"),
        ("jobs: [{model: a.onnx, name: [x]}]", "cannot name a folder"),
        ("jobs: [{model: a.onnx, name: größe}]", "only ASCII letters"),
        ("jobs: [{model: a.onnx, observed: inputs}]", "--observed does not apply"),
        ("jobs: [{model: a.onnx, matrix: [seed]}]", "key: value"),
        ("matrix: {model: [a.onnx], seed: null}", "takes a list"),
        ("matrix: {model: [a.onnx], exclude: [fp16]}", "list of entries"),
        ("jobs: [{model: a.onnx}, {model: b.onnx, name: A}]", "is called 'A' too"),
        ("jobs: [{model: a.onnx, name: junit.xml}]", "Choose another `name`"),
        ("jobs: [{model: a.onnx, max-builds: 1, max_builds: 2}]", "given twice"),
        ("jobs: [{model: a.onnx, config: jobs.yaml}]", "no option 'jobs'"),
        ("defaults: {output: x}\nmatrix: {model: [a.onnx, b.onnx]}", "only at the top"),
        ("matrix: {model: [a.onnx, a.onnx]}", "repeat no value"),
        ("matrix: {model: []}", "takes a list"),
        ("matrix: {model: [a.onnx], exclude: [{taget: bf16}]}", "Did you mean 'target'?"),
        ("matrix: {model: [a.onnx], exclude: [{target: fp16}]}", "leaves no job"),
        (f"matrix: {{seed: &n {list(range(1, 200))}, headroom: *n}}", "over 10,000 jobs"),
    ],
)
def test_a_bad_file_is_refused(read, text, words):
    with pytest.raises(InputError, match=r"line \d+") as caught:
        read(text)
    assert words in str(caught.value)


def test_only_selects_by_glob(read):
    file = read("matrix: {model: [a.onnx, b.onnx], target: [fp16, bf16]}")
    assert names(select(file, ["b-*", "a-fp16"])) == ["a-fp16", "b-fp16", "b-bf16"]
    with pytest.raises(InputError, match="Did you mean 'a-bf16'"):
        select(file, ["a-bf61"])


@pytest.mark.parametrize(("name", "count"), [("jobs.yaml", 4), ("boards.yaml", 4)])
def test_the_examples_are_valid(name, count, tmp_path):
    configs = shutil.copytree(CONFIGS, tmp_path / "configs")
    zoo.CONV_OVERFLOW.save(tmp_path / "examples/overflow")
    assert len(read_jobs(configs / name).jobs) == count
    assert not schema_errors((configs / name).read_text())


def test_the_published_schema_is_current():
    published = (CONFIGS / "jobs.schema.json").read_text()
    assert published == schema_text(), "run `precfix batch --schema > configs/jobs.schema.json`"
    jsonschema.Draft7Validator.check_schema(json.loads(published))


def test_the_schema_takes_the_default_of_every_option():
    defaults = {name: getattr(Options(), name) for name in OPTIONS}
    assert not schema_errors(json.dumps({"defaults": defaults}, default=str))


@pytest.mark.parametrize(
    "text",
    [
        "job: []",
        "defaults: {tolerence: 1}",
        "defaults: {strict: 3}",
        "jobs: [{target: fp8}]",
        "jobs: [{name: a/b}]",
        "matrix: {target: fp16}",
        "matrix: {exclude: [{taget: fp16}]}",
    ],
)
def test_the_schema_finds_mistakes(text):
    assert schema_errors(text)
