"""A plan is made for the board's TensorRT, and passes whichever precisions its builder picks."""

import re

import onnx
import pytest
import yaml

import precfix
from precfix.errors import InputError
from precfix.output.report.summary import summary
from precfix.targets.platforms import named_platform, parse_jetpack
from tests import zoo
from tests.backends.test_typing import HOT_BIAS
from tests.fake_tensorrt import FakeTensorRT
from tests.graphs import operators
from tests.models import Example, emulated_error, matrix
from tests.output.deployment.test_files import script, trtexec

# As PyTorch exports it today. Its squares overflow, and a parser before 10 misreads its mean.
MODERN = Example(
    """(float[4,32] x) => (float[4,32] y) {
    [project] h = MatMul(x, w)  [norm] n = LayerNormalization(h, gain)  [gelu] g = Gelu(n)
    [mean] m = ReduceMean(g, axes)  [centre] c = Sub(g, m)  [mish] y = Mish(c) }""",
    zoo.normal(4, 32),
    {"w": matrix(32, 32, gain=500), "gain": matrix(32, 1)[:, 0] + 2, "axes": [1]},
    opset=20,
)
SAMPLER = Example(
    "(float[1,2,4,4] x) => (float[1,2,3,3] y) { [warp] y = GridSample(x, grid) }",
    zoo.normal(1, 2, 4, 4),
    {"grid": matrix(1, 3, 3, 2).clip(-1, 1)},
)


@pytest.fixture
def on_board(tmp_path, monkeypatch):
    def call(example, version="8.5.2.2", board=None, **options):
        FakeTensorRT(tmp_path, version, **board or {}).install(monkeypatch)
        return precfix.repair(
            example.model(), example.samples(), output=tmp_path / "out", **options
        )

    return call


def built_by_script(example, folder, version, monkeypatch):
    FakeTensorRT(folder, version).install(monkeypatch)
    done = script(folder / "out", engine := str(folder / f"{version}.engine"))
    assert done.returncode == 0, done.stderr
    return precfix.verify(example.model(), engine, example.samples(seed=2))


def test_a_named_jetpack_gets_files_for_its_parser_and_no_engine(on_board, tmp_path, monkeypatch):
    result = on_board(MODERN, "10.3.0", jetpack="5.1.2")  # the workstation has another release
    out, lines = tmp_path / "out", dict(summary(result))
    assert result.passed and result.verification.backend == "emulator" and not result.plan.layers
    assert result.builds == 0 and not (out / "model.engine").exists()
    assert lines["For"].startswith("JetPack 5.1.2 (TensorRT 8.5); rewrote 1 LayerNormalization")
    plan = yaml.safe_load((out / "plan.yaml").read_text())
    assert plan["platform"] == {"tensorrt": "8.5", "jetpack": "5.1.2"}
    assert emulated_error(MODERN.model(), onnx.load(out / "model.onnx"), MODERN.samples()) < 1e-2
    assert "--onnx=model.fp32.onnx" in trtexec(out).stdout
    again = precfix.apply(MODERN.model(), out / "plan.yaml", output=tmp_path / "again")
    assert again.verification.engine == "absent"
    for name in ("model.onnx", "model.fp32.onnx"):
        assert (tmp_path / "again" / name).read_bytes() == (out / name).read_bytes()
    assert built_by_script(MODERN, tmp_path, "8.5.2.2", monkeypatch).verification.proven
    FakeTensorRT(tmp_path, "8.2.1.9").install(monkeypatch)
    assert "older than the plan's release, JetPack 5.1.2" in script(out).stderr


def test_with_no_board_named_the_files_suit_each_release(repair, tmp_path, monkeypatch):
    repair(MODERN)
    assert {"LayerNormalization", "Gelu"} < set(operators(onnx.load(tmp_path / "out/model.onnx")))
    assert built_by_script(MODERN, tmp_path, "8.2.1.9", monkeypatch).verification.proven
    assert "--stronglyTyped" in trtexec(tmp_path / "out", 100300).stdout
    assert "needs TensorRT 8.4" in trtexec(tmp_path / "out", 8201).stderr
    FakeTensorRT(tmp_path, "8.5.2.2").install(monkeypatch)
    assert "norm/Pow:fp32" in trtexec(tmp_path / "out", 8502).stdout


def test_a_release_that_cannot_build_the_files_is_told_why(repair, tmp_path, monkeypatch):
    repair(SAMPLER)
    FakeTensorRT(tmp_path, "8.2.1.9").install(monkeypatch)
    for done in (script(tmp_path / "out"), trtexec(tmp_path / "out", 8201)):
        assert done.returncode == 1 and "'warp' (GridSample)" in done.stderr
    with pytest.raises(InputError, match=r"JetPack 4.6 .* 'warp' .* or use TensorRT 8.5"):
        repair(SAMPLER, jetpack=4.6)


def test_a_board_is_found_and_takes_three_builds(on_board, tmp_path, monkeypatch):
    result = on_board(MODERN)
    assert result.verification.proven and result.builds <= 3 and not result.plan.layers
    assert result.plan.platform.tensorrt == "8.5"
    machine = FakeTensorRT(tmp_path, "8.5.2.2").install(monkeypatch)
    assert script(tmp_path / "out", str(tmp_path / "rebuilt.engine")).returncode == 0
    assert machine.events("timings")[-1]["stored"] == (tmp_path / "out/timing.cache").read_text()
    with pytest.raises(InputError, match=r"As the candidate is written.*'(norm|gelu|mish)'"):
        precfix.verify(MODERN.model(), MODERN.model(), MODERN.samples())


def test_a_rebuild_says_when_the_timing_cache_is_refused(on_board, tmp_path, monkeypatch):
    on_board(MODERN)
    FakeTensorRT(tmp_path, "8.5.2.2").install(monkeypatch)
    assert not script(tmp_path / "out", str(tmp_path / "same.engine")).stderr
    (tmp_path / "out/timing.cache").write_text("of another GPU")
    done = script(tmp_path / "out", str(tmp_path / "other.engine"))
    assert done.returncode == 0 and "timing.cache is from another GPU" in done.stderr


def test_a_reduction_that_is_only_respelled_is_counted(repair):
    body = "(float[4,8] x) => (float[4,1] y) { y = ReduceMean(x, axes) }"
    result = repair(Example(body, zoo.normal(4, 8), {"axes": [1]}, opset=18), jetpack="5.1")
    assert result.legalized == {"ReduceMean": 1}


def test_a_plan_for_a_newer_release_is_applied_on_an_older_one(repair, tmp_path, monkeypatch):
    repair(MODERN, jetpack="6.2")
    FakeTensorRT(tmp_path, "8.5.2.2").install(monkeypatch)
    given = MODERN.model(), tmp_path / "out/plan.yaml", MODERN.samples()
    result = precfix.apply(*given, tensorrt="8.5", output=tmp_path / "again")
    assert result.verification.proven
    assert any("was made for JetPack 6.2" in warning for warning in result.warnings)


def test_a_builder_that_picks_fp32_proves_no_plan(on_board, tmp_path):
    result = on_board(zoo.CONV_OVERFLOW, board={"lucky": True}, explore=True)
    lines = dict(summary(result))
    assert result.verification.proven and result.plan.scales
    assert "by chance" in lines["Cause"] and "7 by the builder's own choice" in lines["Ran"]
    plan = yaml.safe_load((tmp_path / "out/plan.yaml").read_text())
    (tmp_path / "bare.yaml").write_text(yaml.safe_dump(plan | {"scales": [], "rescales": []}))
    given = zoo.CONV_OVERFLOW.model(), tmp_path / "bare.yaml", zoo.CONV_OVERFLOW.samples()
    bare = precfix.apply(*given, output=tmp_path / "bare")
    assert not bare.passed and "chose FP32" in bare.verification.accuracy.failure


def test_constraints_that_the_inspector_cannot_see_are_not_called_confirmed(on_board):
    result = on_board(HOT_BIAS, keep_fp32="gemm", max_builds=1)
    assert "cannot be confirmed" in dict(summary(result))["Ran"]


def test_engines_that_do_not_fit_together_are_timed_alone(on_board):
    result = on_board(zoo.CONV_OVERFLOW, board={"most_engines": 1})
    assert result.verification.proven and "x FP32" in dict(summary(result))["Cost"]


def test_a_node_that_strong_typing_gets_wrong_is_built_weakly(repair, tmp_path):
    text = "(float[4] x) => (float[4] y) { r = Relu(x)  y = Mean(x, r) }"
    repair(Example(text, zoo.normal(4)), jetpack="6.1")
    assert "--fp16" in trtexec(tmp_path / "out").stdout


@pytest.mark.builds
def test_the_workstations_engine_is_not_where_a_board_looks(repair, tmp_path):
    result = repair(zoo.HEALTHY, no_engine=False)
    if result.environment.module == "tensorrt_rtx":
        assert "model-engine-file=board.engine" in (tmp_path / "out/deepstream.txt").read_text()
        assert "--saveEngine=board.engine" in trtexec(tmp_path / "out").stdout
    assert (tmp_path / "out/model.engine").exists()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"jetpack": "4.4"}, "give one of 4.6, 5.0"),
        ({"jetpack": "8.0"}, "name its TensorRT with --tensorrt"),
        ({"tensorrt": "7.1"}, "a release from 8.2 on"),
        ({"jetpack": "5.1", "target": "bf16"}, "does not support BF16"),
        ({"jetpack": "7", "target": "dla"}, "cannot use DLA"),
        ({"tensorrt": 11, "typing": "weak"}, "does not support weak typing"),
    ],
)
def test_what_a_named_board_cannot_do_is_refused(options, words, repair):
    with pytest.raises(InputError, match=words):
        repair(zoo.CONV_OVERFLOW, **options)


@pytest.mark.parametrize(
    ("jetpack", "release"),
    {"5.1.4": "8.5", "7.1": "10.13", "7.2.1": "10.16", "7.2.3": "11.4", "7.10": "11.4"}.items(),
)
def test_a_later_jetpack_never_gets_an_older_tensorrt(jetpack, release):
    assert named_platform(parse_jetpack(jetpack), None).tensorrt == release


def test_the_jetpacks_that_are_advised_for_dla_serve_it(repair):
    with pytest.raises(InputError, match="cannot use DLA") as refusal:
        repair(zoo.CONV_OVERFLOW, jetpack="7", target="dla")
    advised = re.findall(r"\d[.\d]*\b", str(refusal.value).rpartition("JetPack")[2])
    assert advised and all(named_platform(parse_jetpack(each), None).dla_chips for each in advised)


@pytest.mark.parametrize(("jetpack", "warns"), [("7", True), ("6.2", False)])
def test_an_emulated_verdict_names_the_faults_reported_of_its_release(
    jetpack, warns, repair, tmp_path
):
    model, samples, out = zoo.HEALTHY.model(), zoo.HEALTHY.samples(), tmp_path / "out"
    given = {"backend": "emulator", "no_engine": True, "output": tmp_path / "again"}
    for result in (
        repair(zoo.HEALTHY, jetpack=jetpack),
        precfix.apply(model, out / "plan.yaml", samples, **given),
        precfix.verify(model, out / "model.onnx", samples, jetpack=jetpack, backend="emulator"),
    ):
        assert any("reported wrong results" in text for text in result.warnings) == warns


def test_a_host_with_another_release_than_the_named_one_is_an_error(board):
    with pytest.raises(InputError, match=r"JetPack 5.1 .* board has TensorRT 8.6.2"):
        precfix.repair(MODERN.model(), MODERN.samples(), jetpack="5.1", **board)
