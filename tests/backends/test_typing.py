"""The real worker on each version of the fake TensorRT: typing, DLA, bindings and plugins."""

import numpy as np
import pytest
import yaml

import precfix
from precfix.backends.base import Candidate, FixedModel
from precfix.errors import BackendError, CandidateError, InputError
from tests import zoo
from tests.fake_tensorrt import VERSIONS, FakeTensorRT, Rig, twice_plugin
from tests.models import Example, matrix
from tests.oracle import run

# Only the sum with the bias leaves the range, and before TensorRT 10 that layer has no name.
HOT_BIAS = Example(
    """(float[N,8] x) => (float[N,8] y) {
    [gemm] h = Gemm(x, w, b)  [size] s = Shape(h)  [view] v = Reshape(h, s)
    [shrink] q = Sqrt(v)  [relu] y = Relu(q) }""",
    lambda rng: {"x": rng.normal(size=(rng.integers(1, 5), 8))},
    {"w": matrix(8, 8, gain=1e3), "b": np.full(8, 1e5)},
)
HOT = ("gemm", "view", "shrink")
SHAPE_INPUT = Example(
    "(float[12] x, int64[2] to) => (float[A,B] y) { r = Relu(x)  y = Reshape(r, to) }",
    lambda rng: {"x": rng.integers(-9, 9, 12) * 1.0, "to": [rng.choice([2, 3, 4, 6]), -1]},
)
NON_ZERO = Example(
    "(float[40] x) => (int64[1,N] y) { [test] big = Greater(x, half)  y = NonZero(big) }",
    lambda rng: {"x": (rng.random(40) < rng.choice([0, 0.3, 0.9])) * 1.0},
    {"half": 0.5},
)
CNN = Example(
    """(float[1,3,8,8] x) => (float[1,4,2,2] y) {
    [conv1] a = Conv(x, w)  [relu1] b = Relu(a)  [conv2] c = Conv(b, v)  [sin] d = Sin(c)
    [conv3] e = Conv(d, v)  [relu3] y = Relu(e) }""",
    zoo.normal(1, 3, 8, 8),
    {"w": matrix(4, 3, 3, 3), "v": matrix(4, 4, 3, 3)},
)
CUSTOM = Example(
    "(float[4] x) => (float[4] y) { r = Relu(x)  [custom] y = Twice(r) }", zoo.normal(4)
)


@pytest.fixture
def rig(tmp_path, monkeypatch):
    def make(example, version="10.3.0", options=None, **settings):
        machine = FakeTensorRT(tmp_path, version, **settings).install(monkeypatch)
        return Rig(tmp_path, example, **options or {}), machine

    return make


def is_right(rig, subject):
    wanted = [run(rig.example.model(), rig.samples.get(index))[0] for index in range(3)]
    return all(
        want.shape == got.shape and np.allclose(got, want, rtol=1e-2, atol=1e-2)
        for want, got in zip(wanted, rig.outputs(subject), strict=True)
    )


def untagged(names):
    return [name.partition("<#")[0] for name in names]


@pytest.mark.parametrize("version", VERSIONS)
def test_precision_constraints_work_and_engines_are_timed_on_each_version(rig, version):
    made, machine = rig(HOT_BIAS, version, {"workspace": 64})
    plain, pinned = made.candidate(), made.candidate(fp32=HOT)
    assert not is_right(made, plain)
    assert is_right(made, pinned)
    fast, slow = made.backend.time([plain, pinned], made.samples, 0)
    assert 0 < fast.median_ms < slow.median_ms and fast.cuda_graph
    build = machine.events("build")[-1]
    assert build["strong"] == (not version.startswith("8"))
    assert build["flags"] == ([] if build["strong"] else ["FP16", "OBEY_PRECISION_CONSTRAINTS"])
    assert build["workspace"] == 64 << 20
    assert made.backend.built(pinned).warnings == ()


def test_weak_typing_can_be_chosen_and_reaches_unnamed_layers(rig):
    made, machine = rig(HOT_BIAS, options={"typing": "weak"})
    candidate = made.candidate(fp32=HOT)
    assert is_right(made, candidate)
    build = machine.events("build")[-1]
    unnamed = ["(Unnamed Layer* 3) [Shuffle]", "(Unnamed Layer* 4) [ElementWise]"]
    assert untagged(build["precisions"]) == ["w", "b", "gemm", *unnamed, "view", "shrink"]
    assert build["output_types"] == list(build["precisions"])
    types = {row["name"]: row["types"] for row in made.backend.layers(candidate)}
    assert types["gemm"] == ["fp32"] and types["relu"] == ["fp16"]


def test_the_fp32_baseline_sets_no_flag(rig):
    made, machine = rig(HOT_BIAS, "8.2.1.9")
    assert is_right(made, made.candidate(fp32=(*HOT, "relu")))
    assert machine.events("build")[-1]["flags"] == []


@pytest.mark.parametrize("version", ["8.5.2.2", "10.3.0"])
def test_a_precision_constraint_that_the_builder_ignores_is_reported(rig, version):
    made, _ = rig(HOT_BIAS, version, {"typing": "weak"}, disobeys=True)
    (warning,) = made.backend.build(made.candidate(fp32=["shrink", "view"])).warnings
    assert "does not keep" in warning and "'view'" in warning


def test_scaling_at_inputs_and_outputs_stays_in_fp32_under_weak_typing(rig):
    made, _ = rig(zoo.LARGE_INPUT_AND_OUTPUT, "8.6.2")
    solved = precfix.repair(
        zoo.LARGE_INPUT_AND_OUTPUT.model(),
        zoo.LARGE_INPUT_AND_OUTPUT.samples(),
        backend="emulator",
        no_engine=True,
        strategies="scale",
        output=made.cache.folder / "out",
    ).plan
    scaled = Candidate(made.candidate().structure, solved)
    assert not solved.fp32_nodes
    assert [row["types"] for row in made.backend.layers(scaled)] == [["fp32"], ["fp16"], ["fp32"]]
    want = run(made.example.model(), made.samples.get(0))[0]
    assert np.linalg.norm(made.outputs(scaled)[0] - want) < 2e-3 * np.linalg.norm(want)


@pytest.mark.parametrize("version", ["8.5.2.2", "10.3.0"])
def test_a_given_model_keeps_its_own_types(rig, version):
    made, _ = rig(HOT_BIAS, version)
    assert is_right(made, FixedModel(made.candidate(fp32=HOT).model))
    assert not is_right(made, FixedModel(made.candidate().model))


@pytest.mark.parametrize("version", ["8.2.1.9", "8.6.2", "11.4.1"])
def test_an_input_can_set_a_shape(rig, version):
    made, _ = rig(SHAPE_INPUT, version)
    assert is_right(made, made.candidate())
    assert len({found.shape for found in made.outputs(made.candidate())}) > 1
    narrowed = any(
        "'to' is INT32" in text for text in made.backend.built(made.candidate()).warnings
    )
    assert narrowed == version.startswith("8")


@pytest.mark.parametrize("version", ["8.5.2.2", "10.3.0"])
def test_an_output_can_depend_on_the_data_in_shape(rig, version):
    made, _ = rig(NON_ZERO, version)
    candidate = made.candidate()
    assert is_right(made, candidate)
    assert len({found.shape for found in made.outputs(candidate)}) > 1
    assert not made.backend.time([candidate], made.samples, 0)[0].cuda_graph


def test_an_operator_that_a_version_lacks_fails_the_candidate(rig):
    made, _ = rig(NON_ZERO, "8.2.1.9")
    with pytest.raises(CandidateError, match=r"NonZero.*lacks the operator"):
        made.backend.build(made.candidate())


@pytest.mark.parametrize("library", ["pycuda", "cuda-bindings"])
def test_the_rtx_runtime_works_with_either_cuda_library(rig, library, monkeypatch):
    monkeypatch.setenv("PRECFIX_CUDA", library)
    made, machine = rig(HOT_BIAS, "11.4.1", module="tensorrt_rtx")
    candidate = made.candidate(fp32=HOT)
    assert is_right(made, candidate)
    assert made.backend.time([candidate], made.samples, 0)[0].cuda_graph
    assert {event["library"] for event in machine.events("cuda")} == {library}


@pytest.mark.parametrize(
    ("version", "options", "message"),
    [
        ("8.6.2", {"typing": "strong"}, "8.6.2 does not support strong typing"),
        ("11.4.1", {"typing": "weak"}, "11.4.1 does not support weak typing"),
        ("8.5.2.2", {"target": "bf16"}, "does not support BF16"),
        ("10.3.0", {"dla_core": 2}, "Give --dla-core 0 or 1"),
        ("10.3.0", {"target": "dla", "typing": "strong"}, "not support strong typing on DLA"),
    ],
)
def test_what_a_version_cannot_do_is_refused_at_once(rig, version, options, message):
    with pytest.raises(InputError, match=message):
        rig(CNN, version, options, dla_cores=2)


def test_a_release_before_8_2_is_named_as_the_obstacle(rig):
    found = rig(CNN, "8.0.1.6")[0].environment
    assert not found.builds and "too old" in found.obstacle


@pytest.mark.parametrize("version", ["8.2.1.9", "8.6.2", "10.3.0", "11.4.1"])
def test_dla_engines_report_where_each_node_runs(rig, version):
    made, machine = rig(CNN, version, {"dla_core": 1}, dla_cores=2, falls_back=["relu3"])
    assert made.environment.dla_cores == 2
    free = made.backend.build(made.candidate(target="dla"))
    assert (free.on_gpu, free.loadables) == (("sin", "relu3"), 2)
    moved = made.candidate(target="dla", gpu=["relu1"], fp32=["conv3"])
    assert is_right(made, moved)
    build = made.backend.built(moved)
    assert (build.on_gpu, build.loadables) == (("relu1", "sin", "conv3", "relu3"), 2)
    assert machine.events("build")[-1]["dla_core"] == machine.events("load")[-1]["dla_core"] == 1
    assert not made.backend.time([moved], made.samples, 0)[0].cuda_graph


def test_moving_a_node_off_dla_makes_another_engine(rig):
    made, _ = rig(CNN, dla_cores=1, wrong_on_dla=["conv2"])
    assert not is_right(made, made.candidate(target="dla"))
    assert is_right(made, made.candidate(target="dla", gpu=["conv2"]))


def test_an_engine_that_leaves_dla_idle_says_so(rig):
    made, _ = rig(HOT_BIAS, dla_cores=1)  # DLA takes no dynamic shape
    build = made.backend.build(made.candidate(target="dla"))
    assert build.loadables == 0 and build.on_gpu == ("gemm", "view", "shrink", "relu")
    assert "every layer on the GPU" in build.warnings[0]


def test_an_unreadable_inspector_gives_a_warning_and_keeps_the_engine(rig):
    made, _ = rig(CNN, dla_cores=1, garbles=True)
    build = made.backend.build(made.candidate(target="dla", gpu=["conv1"]))
    assert (build.on_gpu, build.loadables) == (("conv1", "sin"), None)
    assert len(build.warnings) == 1 and "unconfirmed" in build.warnings[0]


def test_without_dla_only_that_candidate_fails(rig):
    made, _ = rig(CNN)
    with pytest.raises(CandidateError, match="finds no DLA"):
        made.backend.build(made.candidate(target="dla"))


def test_a_users_engine_is_run_with_nothing_left_beside_it(rig, tmp_path):
    made, _ = rig(SHAPE_INPUT, "11.4.1", module="tensorrt_rtx")
    made.backend.build(made.candidate())
    (folder := tmp_path / "user").mkdir()
    (folder / "a.engine").write_bytes(made.backend.engine_file(made.candidate()).read_bytes())
    engine = made.backend.adopt(folder / "a.engine")
    assert made.backend.bindings(engine) == [
        {"name": "x", "is_input": True, "type": "float32", "shape": [12]},
        {"name": "to", "is_input": True, "type": "int64", "shape": [2]},
        {"name": "y", "is_input": False, "type": "float32", "shape": [-1, -1]},
    ]
    assert next(made.backend.run(engine, made.samples, [0]))["y"].size == 12
    assert [path.name for path in folder.iterdir()] == ["a.engine"]
    (folder / "a.engine").write_bytes(b"from another version")
    with pytest.raises(CandidateError, match="cannot load the engine"):
        made.backend.bindings(made.backend.adopt(folder / "a.engine"))


@pytest.mark.parametrize("version", ["8.2.1.9", "10.3.0"])
def test_a_plugin_is_loaded_to_build_and_to_run_and_stays_in_fp32(rig, version, tmp_path):
    library = twice_plugin(tmp_path, "void getCreators(void) {}")
    made, machine = rig(CUSTOM, version, {"plugin": (library,)})
    wanted = 2 * np.maximum(made.samples.get(0)["x"], 0)
    np.testing.assert_allclose(made.outputs(made.candidate(fp32=["custom"]))[0], wanted, rtol=1e-3)
    assert bool(machine.events("load_library")) == (version == "10.3.0")
    key = made.backend.key(made.candidate())
    twice_plugin(tmp_path, "int another_release;")
    assert rig(CUSTOM, version, {"plugin": (library,)})[0].backend.key(made.candidate()) != key


def test_plugin_mistakes_name_their_remedy(rig, tmp_path):
    made, _ = rig(CUSTOM)
    with pytest.raises(CandidateError, match="give its library with --plugin"):
        made.backend.build(made.candidate())
    with pytest.raises(InputError, match="Cannot read the plugin library"):
        rig(CUSTOM, options={"plugin": (tmp_path / "lib.so",)})
    (tmp_path / "lib.so").write_text("no library")
    made, _ = rig(CUSTOM, options={"plugin": (tmp_path / "lib.so",)})
    with pytest.raises(BackendError, match="does not load") as caught:
        made.backend.build(made.candidate())
    assert not isinstance(caught.value, CandidateError)  # so the search ends at once


def test_a_whole_repair_runs_on_the_oldest_version(tmp_path, monkeypatch):
    FakeTensorRT(tmp_path, "8.2.1.9").install(monkeypatch)
    example = zoo.CONV_OVERFLOW
    result = precfix.repair(example.model(), example.samples(), output=tmp_path / "out")
    assert result.verification.proven and result.verification.engine == "measured"
    assert result.plan.scales and not result.plan.fp32_nodes
    assert (
        yaml.safe_load((tmp_path / "out/plan.yaml").read_text())["environment"]["gpu"] == "Stand-in"
    )


def test_a_whole_repair_keeps_a_plugin_that_mishandles_fp16_in_fp32(tmp_path, monkeypatch):
    FakeTensorRT(tmp_path).install(monkeypatch)
    options = {"plugin": twice_plugin(tmp_path), "output": tmp_path / "out"}
    result = precfix.repair(CUSTOM.model(), CUSTOM.samples(), **options)
    assert result.verification.proven and "custom" in result.plan.pinned
    plain = next(t for t in result.candidates if t.label == "plain FP16" and t.latency)
    assert plain.accuracy.error == 1


def test_a_whole_repair_moves_the_layer_that_is_wrong_on_dla_to_the_gpu(tmp_path, monkeypatch):
    FakeTensorRT(tmp_path, dla_cores=1, wrong_on_dla=["conv2"]).install(monkeypatch)
    result = precfix.repair(CNN.model(), CNN.samples(), target="dla", output=tmp_path / "out")
    assert result.verification.proven and result.dla.confirmed
    assert [(p.name, p.reason) for p in result.plan.gpu_nodes] == [("conv2", "wrong on DLA")]


def test_dla_engines_are_timed_in_groups_that_fit_on_a_core(rig):
    made, machine = rig(CNN, dla_cores=1)
    candidates = [made.candidate(target="dla", gpu=moved) for moved in ([], ["conv1"], ["relu3"])]
    assert [made.backend.build(candidate).loadables for candidate in candidates] == [2, 2, 2]
    assert len(made.backend.time(candidates, made.samples, 0)) == 3
    first, second, third = (event["pid"] for event in machine.events("load")[-3:])
    assert first == second != third


def test_bf16_under_weak_typing_sets_its_own_flag(rig):
    made, machine = rig(CNN, options={"typing": "weak"})
    made.backend.build(made.candidate(target="bf16", fp32=["sin"]))
    assert machine.events("build")[-1]["flags"] == ["BF16", "OBEY_PRECISION_CONSTRAINTS", "TF32"]
