"""The files for building and deploying without precfix."""

import configparser
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest

from precfix.backends.worker.trt import WorkerError
from precfix.backends.worker.trtexec import trtexec_command
from precfix.model.onnx_io.export import save
from precfix.output.deployment.files import write_deployment_files
from precfix.results import Result, Verification
from precfix.storage.output_folder import NAMES
from tests import zoo
from tests.backends.test_typing import CNN, HOT, HOT_BIAS
from tests.fake_tensorrt import FakeTensorRT, Rig
from tests.fake_tensorrt.sshd import write_script
from tests.models import Example
from tests.oracle import run


def write_files(rig, folder, built=True, **plan):
    candidate = rig.candidate(**plan)
    if built:
        rig.backend.build(candidate)
    dynamic = {name: b.shapes[0] for name, b in rig.profile.items() if b.shapes[0] != b.shapes[2]}
    checked = Verification("unchecked")
    result = Result("m", "", candidate.plan, checked, rig.environment, (), (), {"min": dynamic}, {})
    result = replace(result, platform=rig.environment.platform)
    folder.mkdir()
    save(candidate.model, folder / "model.onnx")
    written = write_deployment_files(folder, candidate, result, rig.profile, rig.options)
    assert {path.name for path in written} <= set(NAMES)
    return {path.name for path in written}


def script(folder, *arguments, python=sys.executable):
    command = [python, str(folder / "build_engine.py"), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, cwd="/")
    assert "Traceback" not in done.stderr, done.stderr
    return done


def trtexec(folder, release=100300):
    """Run trtexec.sh with a fake trtexec that prints its arguments."""
    greeting = f"&&&& RUNNING TensorRT.trtexec [TensorRT v{release}] # trtexec"
    body = f'[ "$1" = --help ] && echo "{greeting}"\nprintf "%s\\n" "$@"'
    write_script(folder / "bin/trtexec", body)
    places = (folder / "bin", os.path.dirname(sys.executable), os.environ["PATH"])
    path = os.environ | {"PATH": os.pathsep.join(map(str, places))}
    return subprocess.run(["sh", folder / "trtexec.sh"], capture_output=True, text=True, env=path)


@pytest.mark.parametrize("version", ["8.2.1.9", "10.3.0"])
def test_the_script_builds_as_precfix_does(version, tmp_path, monkeypatch):
    machine, out = FakeTensorRT(tmp_path, version).install(monkeypatch), tmp_path / "out"
    rig = Rig(tmp_path, HOT_BIAS)
    names = write_files(rig, out, fp32=HOT)
    assert ("model.fp32.onnx" in names) == (version == "8.2.1.9")
    assert "import precfix" not in (out / "build_engine.py").read_text()
    assert script(out).returncode == 0
    ours, theirs = machine.events("build")[-2:]
    assert ours["flags"] == theirs["flags"] and ours["strong"] == theirs["strong"]
    assert [name.partition("<#")[0] for name in ours["precisions"]] == list(theirs["precisions"])
    (found,) = rig.backend.run(rig.backend.adopt(out / "model.engine"), rig.samples, [0])
    np.testing.assert_array_equal(found["y"], rig.outputs(rig.candidate(fp32=HOT))[0])
    again = script(out)
    assert again.returncode == 1 and "model.engine exists" in again.stderr
    FakeTensorRT(tmp_path, "11.4.1" if version == "8.2.1.9" else "8.6.2").install(monkeypatch)
    other = script(out, str(out / "other.engine"))
    assert other.returncode == 0 if version == "8.2.1.9" else "--jetpack" in other.stderr


@pytest.mark.builds
def test_the_script_builds_a_real_engine(tmp_path):
    write_files(Rig(tmp_path, zoo.HEALTHY), tmp_path / "out", built=False)
    assert script(tmp_path / "out").returncode == 0
    assert (tmp_path / "out/model.engine").stat().st_size > 1000
    flags = trtexec(tmp_path / "out")
    assert flags.returncode == 1 and "Move it away" in flags.stderr


def test_the_scaled_graph_is_the_model_in_fp32(repair, tmp_path):
    example = zoo.CONV_OVERFLOW
    assert repair(example, typing="weak").plan.scales
    scaled, sample = onnx.load(tmp_path / "out/model.fp32.onnx"), example.samples()[0]
    assert {weight.data_type for weight in scaled.graph.initializer} == {onnx.TensorProto.FLOAT}
    np.testing.assert_allclose(run(scaled, sample)[0], run(example.model(), sample)[0], rtol=1e-5)
    assert "--fp16" in trtexec(tmp_path / "out").stdout


def test_trtexec_gets_the_parsers_own_layer_names(tmp_path, monkeypatch):
    FakeTensorRT(tmp_path, "8.5.2.2").install(monkeypatch)
    rig = Rig(tmp_path, HOT_BIAS, workspace=64, shapes={"x": (2, 8)}, max_shapes={"x": (4, 8)})
    write_files(rig, tmp_path / "early", built=False, fp32=["gemm"])
    write_files(rig, tmp_path / "out", fp32=["gemm"])
    layers = "w:fp32,b:fp32,gemm:fp32,(Unnamed Layer* 3) [Shuffle]:fp32,"
    layers += "(Unnamed Layer* 4) [ElementWise]:fp32"
    least = rig.profile["x"].shapes[0][0]
    assert trtexec(tmp_path / "out").stdout.splitlines() == [
        "--onnx=model.fp32.onnx",
        "--saveEngine=model.engine",
        "--noTF32",
        "--fp16",
        "--precisionConstraints=obey",
        f"--layerPrecisions={layers}",
        f"--layerOutputTypes={layers}",
        f"--minShapes=x:{least}x8",
        "--optShapes=x:2x8",
        "--maxShapes=x:4x8",
        "--memPoolSize=workspace:64",
    ]
    assert trtexec(tmp_path / "early").stdout == trtexec(tmp_path / "out").stdout


def test_dla_reaches_trtexec_and_deepstream(tmp_path, monkeypatch):
    FakeTensorRT(tmp_path, "8.6.2", dla_cores=2).install(monkeypatch)
    write_files(Rig(tmp_path, CNN, dla_core=1), tmp_path / "out", target="dla", gpu=["conv3"])
    flags = set(trtexec(tmp_path / "out").stdout.splitlines())
    assert {"--useDLACore=1", "--allowGPUFallback", "--layerDeviceTypes=conv3:GPU"} <= flags
    config = configparser.ConfigParser()
    config.read(tmp_path / "out/deepstream.txt")
    assert dict(config["property"]) == {
        "gie-unique-id": "1",
        "network-type": "100",
        "output-tensor-meta": "1",
        "model-engine-file": "model.engine",
        "network-mode": "2",
        "batch-size": "1",
        "infer-dims": "3;8;8",
        "network-input-order": "0",
        "output-blob-names": "y",
        "enable-dla": "1",
        "use-dla-core": "1",
    }


def test_names_stay_text_in_every_file(tmp_path, monkeypatch):
    name = '$(touch hit)`touch hit`\n"""; touch hit #'

    class Odd(Example):
        def model(self):
            model = super().model()
            model.graph.node[0].name = model.graph.node[-1].output[0] = name
            model.graph.node[0].name += "!"
            model.graph.output[0].name = name
            return model

    FakeTensorRT(tmp_path, "8.6.2").install(monkeypatch)
    out = tmp_path / "out"
    write_files(Rig(tmp_path, Odd(CNN.text, CNN.draw, CNN.weights)), out, fp32=[f"{name}!"])
    assert f"{name}!:fp32" in trtexec(out).stdout
    assert script(out).returncode == 0 and not (out / "hit").exists()
    lines = (out / "deepstream.txt").read_text().splitlines()
    assert all(line[0] in "#[" or "=" in line for line in lines)


SETTINGS = {
    "model": "m.onnx",
    "engine": "m.engine",
    "typing": "weak",
    "flags": ["FP16"],
    "bindings": {"input": ["HALF", "INT64"], "output": ["FLOAT"]},
    "profile": {"to": {"values": [[2, 2], [2, 6], [6, 6]]}},
    "dynamic": [],
    "workspace": 1 << 30,
    "plugins": ["libmine.so"],
    "listing_plugins": [],
}
CHOICES = {"shape_inputs": ["to"], "precisions": [], "output_types": [], "on_gpu": []}


@pytest.mark.parametrize(
    ("version", "changes", "present", "absent"),
    [
        ((8, 2), {}, "--workspace=1024 --plugins=./libmine.so --optShapes=to:2x6", "--memPoolSize"),
        (
            (8, 6),
            {},
            "--staticPlugins=./libmine.so --inputIOFormats=fp16:chw,int32:chw",
            "--outputIO",
        ),
        ((8, 2), {"workspace": None}, "--workspace=1024", "--memPoolSize"),
        ((10, 3), {"listing_plugins": ["libmine.so"]}, "--dynamicPlugins=./libmine.so", "--static"),
        ((10, 3), {"typing": "strong"}, "--stronglyTyped", "--fp16"),
        ((11, 4), {"typing": "strong", "dla_core": 0}, "--useDLACore=0", "--stronglyTyped"),
    ],
)
def test_each_version_gets_its_own_flags(version, changes, present, absent):
    command = trtexec_command(SETTINGS | changes, version, CHOICES)
    assert set(present.split()) <= set(command.split()) and absent not in command


@pytest.mark.parametrize(
    ("version", "changes", "layers", "reason"),
    [
        ((8, 2), {}, ["a"], "--layerPrecisions needs TensorRT 8.4"),
        ((8, 5), {"gpu_nodes": ["a"]}, ["a"], "--layerDeviceTypes needs TensorRT 8.6"),
        ((8, 6), {}, ["a,b"], "cannot take a comma"),
        ((8, 5), {"bindings": {"input": ["HALF", "BOOL"]}}, ["a"], "FP16 and boolean"),
        ((10, 3), {}, ["a*"], "a star"),
        ((10, 3), {}, ["layer" * 20] * 2000, "more layers than fit"),
    ],
    ids=["pins", "devices", "comma", "bool", "star", "length"],
)
def test_a_plan_that_trtexec_cannot_express_says_why(version, changes, layers, reason):
    settings = SETTINGS | changes | {"precisions": {"float32": ["a"]}}
    typed = [f"{layer}:FLOAT" for layer in layers]
    with pytest.raises(WorkerError, match=reason):
        trtexec_command(settings, version, CHOICES | {"precisions": typed})


def deepstream(folder):
    config = configparser.ConfigParser()
    config.read(folder / "deepstream.txt")
    return config["property"]


def picture_model(*shape):
    text = f"(float{list(shape)} x) => (float{list(shape)} y) {{ y = Relu(x) }}"
    return Example(text, zoo.normal(*shape))


@pytest.mark.parametrize(("shape", "order"), [((1, 3, 8, 6), "0"), ((1, 8, 6, 3), "1")])
def test_deepstream_gets_the_sizes_and_the_preprocessing(shape, order, repair, tmp_path):
    pictures = {"image_mean": (0.5, 0.4, 0.2), "image_std": 0.25, "image_order": "bgr"}
    repair(picture_model(*shape), image_fit="letterbox", **pictures)
    found = deepstream(tmp_path / "out")
    assert (found["infer-dims"], found["network-input-order"]) == ("3;8;6", order)
    offsets = np.array(found["offsets"].split(";"), float)
    white = found.getfloat("net-scale-factor") * (255 - offsets)
    np.testing.assert_allclose(white, (1 - np.array(pictures["image_mean"])) / 0.25, rtol=1e-6)
    assert (found["model-color-format"], found["maintain-aspect-ratio"]) == ("1", "1")


@pytest.mark.parametrize(
    ("given", "lines", "remarks"),
    [
        ({"image_fit": "letterbox"}, ("1", "1", "1"), ["--image-resize bilinear", "--image-pad 0"]),
        ({"image_resize": "bilinear"}, ("1", "0", None), []),
        (
            {"image_fit": "letterbox-top-left", "image_resize": "nearest", "image_pad": 0},
            ("0", "1", "0"),
            [],
        ),
    ],
)
def test_deepstream_resizes_as_the_samples_were(given, lines, remarks, repair, tmp_path):
    repair(picture_model(1, 3, 8, 8), image_std=1, **given)
    found = deepstream(tmp_path / "out")
    keys = ("scaling-filter", "maintain-aspect-ratio", "symmetric-padding")
    assert tuple(map(found.get, keys)) == lines
    text = " ".join((tmp_path / "out/deepstream.txt").read_text().replace("#", "").split())
    assert [rest.split(".")[0] for rest in text.split("repair with ")[1:]] == remarks


def test_deepstream_limitations_are_reported(repair, tmp_path):
    result = repair(picture_model(1, 3, 8, 8), io_dtype="fp16", image_std=(0.2, 0.25, 0.3))
    text = " ".join((tmp_path / "out/deepstream.txt").read_text().replace("#", "").split())
    assert "keep FP32 bindings" in text and "up to 20.0% off" in text
    assert any("DeepStream" in warning for warning in result.warnings)


def test_invalid_preprocessing_that_no_sample_needed_does_not_fail_the_repair(repair, tmp_path):
    assert repair(picture_model(1, 3, 8, 8), image_std=(0.2, 0.3)).passed
    text = (tmp_path / "out/deepstream.txt").read_text()
    assert "The preprocessing is left out" in text and "net-scale-factor=" not in text


@pytest.mark.builds
def test_polygraphy_builds_the_same_network(tmp_path):
    rig, out = Rig(tmp_path, zoo.HEALTHY), tmp_path / "out"
    write_files(rig, out, built=False)
    shown = (out / "polygraphy_build.py").read_text().split('"""')[1].partition("polygraphy ")[2]
    is_rtx = str(int(rig.environment.module == "tensorrt_rtx"))
    command = [sys.executable, "-c", "from polygraphy.tools import main; exit(main())"]
    command += shown.replace("\\", "").split()
    subprocess.run(
        command, cwd=out, check=True, env=os.environ | {"POLYGRAPHY_USE_TENSORRT_RTX": is_rtx}
    )
    assert (out / "polygraphy.engine").stat().st_size > 1000


def test_the_script_writes_no_engine_with_too_many_segments(tmp_path, monkeypatch):
    FakeTensorRT(tmp_path, "8.6.2", dla_cores=2).install(monkeypatch)
    write_files(Rig(tmp_path, CNN), out := tmp_path / "out", target="dla", max_dla_segments=2)
    assert script(out, str(tmp_path / "whole.engine")).returncode == 0
    FakeTensorRT(tmp_path, "8.6.2", dla_cores=2, falls_back=["relu1"]).install(monkeypatch)
    done = script(out)
    assert done.returncode == 1 and "3 segments on DLA, and the plan allows 2" in done.stderr
    assert not (out / "model.engine").exists()


def test_the_script_does_not_write_the_engine_over_a_model(repair, tmp_path, monkeypatch):
    repair(zoo.HEALTHY)
    FakeTensorRT(tmp_path).install(monkeypatch)
    before = (model := tmp_path / "out/model.onnx").read_bytes()
    assert script(model.parent, str(model)).returncode == 1 and model.read_bytes() == before
