"""External data, the model's hash, damaged files, and the size limits for models."""

import os
import random
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import precfix
from precfix.model.normalize.load import normalized, read_model
from precfix.model.onnx_io import export
from tests import zoo
from tests.graphs import structure_of, written
from tests.models import emulated_error, matrix, parse

VALUES = np.arange(1, 5, dtype=np.float32)
PLACES = ["initializer", "constant", "sparse", "sparse constant", "attribute", "branch", "function"]


def pointing_to(location, place):
    """A model that adds VALUES, or the first of them, to its input, and keeps them in a file."""
    count = 1 if place == "attribute" else 4
    tensor = TensorProto(name="c", data_type=TensorProto.FLOAT, dims=[count])
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=str(location))
    sparse = helper.make_sparse_tensor(tensor, numpy_helper.from_array(np.arange(4)), [4])
    constant = helper.make_node("Constant", [], ["c"], value=tensor)
    proto = parse(
        "(float[4] x) => (float[4] y) { y = Add(x, c) }", four=np.array([4]), yes=np.True_
    )
    graph = proto.graph
    if place == "initializer":
        graph.initializer.append(tensor)
    elif place == "sparse":
        graph.sparse_initializer.append(sparse)
    elif place == "constant":
        graph.node.append(constant)
    elif place == "sparse constant":
        graph.node.append(helper.make_node("Constant", [], ["c"], sparse_value=sparse))
    elif place == "attribute":
        graph.node.append(helper.make_node("ConstantOfShape", ["four"], ["c"], value=tensor))
    elif place == "branch":
        body = helper.make_graph(
            [], "b", [], [helper.make_tensor_value_info("c", 1, [4])], [tensor]
        )
        graph.node.append(
            helper.make_node("If", ["yes"], ["c"], then_branch=body, else_branch=body)
        )
    else:
        imports = list(proto.opset_import)
        proto.functions.append(helper.make_function("local", "F", [], ["c"], [constant], imports))
        proto.opset_import.add(domain="local", version=1)
        graph.node.append(helper.make_node("F", [], ["c"], domain="local"))
    return proto


def saved(proto, folder):
    folder.mkdir(exist_ok=True)
    (folder / "model.onnx").write_bytes(proto.SerializeToString())
    return folder / "model.onnx"


@pytest.mark.parametrize("place", PLACES)
def test_external_data_is_read_and_hashed_wherever_it_appears(place, tmp_path):
    path = saved(pointing_to("data.bin", place), tmp_path)
    VALUES.tofile(tmp_path / "data.bin")
    first = read_model(path)
    model = normalized(first.model)
    held = model.weights[model.graph.nodes[-1].inputs[1]].array()
    assert held.tolist() == ([1] * 4 if place == "attribute" else VALUES.tolist())
    assert first.files == (path, (tmp_path / "data.bin").resolve())
    (VALUES + 1).tofile(tmp_path / "data.bin")
    assert read_model(path).sha256 != first.sha256


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("route", ["parent", "absolute", "link", "linked folder"])
def test_external_data_cannot_leave_the_folder(place, route, tmp_path):
    outside, folder = tmp_path / "outside.bin", tmp_path / "model"
    VALUES.tofile(outside)
    locations = {"parent": "../outside.bin", "absolute": outside, "linked folder": "up/outside.bin"}
    path = saved(pointing_to(locations.get(route, "link.bin"), place), folder)
    (folder / "link.bin").symlink_to(outside)
    (folder / "up").symlink_to(tmp_path)
    with pytest.raises(precfix.InputError, match="outside the model's folder"):
        read_model(path)


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("gone.bin", "missing"),
        ("short.bin", "ends before"),
        ("", "missing"),
        ("a\0b", "not a usable"),
    ],
)
def test_unusable_external_data_is_named(location, message, tmp_path):
    VALUES[:3].tofile(tmp_path / "short.bin")
    with pytest.raises(precfix.InputError, match=message):
        read_model(saved(pointing_to(location, "initializer"), tmp_path))


def test_a_proto_cannot_locate_external_data():
    with pytest.raises(precfix.InputError, match="Pass the model's path"):
        read_model(pointing_to("data.bin", "constant"))


def test_a_file_for_each_of_many_weights_uses_few_descriptors(tmp_path):
    weights = {f"w{i}": np.full(4, i, np.float32) for i in range(300)}
    proto = parse(f"(float[4] x) => (float[4] y) {{ y = Sum(x, {', '.join(weights)}) }}", **weights)
    options = {"all_tensors_to_one_file": False, "size_threshold": 0}
    onnx.save(proto, tmp_path / "model.onnx", save_as_external_data=True, **options)
    before = len(os.listdir("/dev/fd"))
    stored = read_model(tmp_path / "model.onnx")
    assert len(os.listdir("/dev/fd")) <= before
    assert (len(stored.files), stored.model.weights["w299"].array()[0]) == (301, 299)


def test_a_model_too_large_for_one_file_is_written_with_its_data(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "SINGLE_FILE_BYTES", 0)
    example, source = zoo.HEALTHY, tmp_path / "model.onnx"
    onnx.save(example.model(), source, save_as_external_data=True, size_threshold=0, location="w")
    options = {"backend": "emulator", "no_engine": True, "output": tmp_path / "out"}
    result = precfix.repair(source, example.samples(), **options)
    assert (tmp_path / "out/model.onnx.data").stat().st_size == 24 * 48 * 2
    assert emulated_error(example.model(), written(result), example.samples(2)) < 1e-2


def test_packed_weights_survive_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "SINGLE_FILE_BYTES", 0)
    values = (np.arange(2049) % 15 - 7).astype(ml_dtypes.int4)
    proto = parse("(float s) => (float[2049] y) { y = DequantizeLinear(q, s) }", 21, q=values)
    export.save(read_model(proto).model, tmp_path / "model.onnx")
    assert (tmp_path / "model.onnx.data").stat().st_size == 1025
    assert np.array_equal(read_model(tmp_path / "model.onnx").model.weights["q"].array(), values)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Relu(z)", "needs the tensor 'z'"),
        ("a = Add(x, y)  y = Relu(a)", "its own output"),
        ("y = Relu(x)  y = Neg(x)", "defines the tensor 'y' 2 times"),
        ("[lone] y = Add(x)", "node 'lone' fails"),
        ("y = other.Relu(x)", "imports no opset"),
        ("y = Constant()", "needs one value"),
        ("y = Scan(x) <body = b (float a) => (float a) { }>", "num_scan_inputs"),
        ("y = Loop(, , x) <body = b (int64 i) => (int64 i) { }>", "inputs and outputs"),
    ],
)
def test_a_damaged_graph_is_refused_with_its_cause(nodes, message):
    with pytest.raises(precfix.InputError, match=message):
        read_model(parse(f"(float[4] x) => (float[4] y) {{ {nodes} }}"))


def test_damaged_bytes_give_a_model_or_an_input_error(tmp_path):
    rng, refused = random.Random(0), 0
    for example in (zoo.BRANCH, zoo.LAYER_NORM):
        proto = example.model()
        for weight in proto.graph.initializer:  # so that the damage lands in the structure
            small = numpy_helper.to_array(weight).reshape(-1)[:1]
            weight.CopyFrom(numpy_helper.from_array(small, weight.name))
        for _ in range(300):
            data = bytearray(proto.SerializeToString())
            data[rng.randrange(len(data))] = rng.randrange(256)
            (tmp_path / "model.onnx").write_bytes(data)
            try:
                normalized(read_model(tmp_path / "model.onnx").model)
            except precfix.InputError:
                refused += 1
    assert 300 < refused < 600


def nested(depth):
    proto = parse("(bool c, float[4] x) => (float[4] y) { }")
    graph = proto.graph
    for level in range(depth):
        node = graph.node.add(op_type="If", input=["c"], output=[graph.output[0].name])
        for name in ("else_branch", "then_branch"):
            graph = node.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g
            graph.name = name
            graph.output.append(helper.make_tensor_value_info(f"{name}{level}", 1, [4]))
            if name == "else_branch" or level == depth - 1:
                graph.node.add(op_type="Neg", input=["x"], output=[graph.output[0].name])
    return proto


def calling(count, body):
    """A chain of functions. `body` calls the next one as NEXT."""
    header = '<domain: "l", opset_import: ["": 17, "l": 1]>'
    texts = [f"F{i} (a) => (b) {{ {body.replace('NEXT', f'l.F{i + 1}')} }}" for i in range(count)]
    texts.append(f"F{count} (a) => (b) {{ b = Neg(a) }}")
    proto = parse(f" {header} ".join(["(float[4] x) => (float[4] y) { y = l.F0(x) }", *texts]))
    proto.opset_import.add(domain="l", version=1)
    return proto


def sparse_weights(count, size):
    names = [f"s{index}" for index in range(count)]
    proto = parse(f"(float[1] x) => (float[N] y) {{ y = Sum(x, {', '.join(names)}) }}")
    for name in names:
        parts = numpy_helper.from_array(VALUES, name), numpy_helper.from_array(np.arange(4))
        proto.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [size]))
    return proto


def growing(nodes, **weights):
    return parse(f"(float[1] x) => (float[N] y) {{ {nodes}  y = Add(x, c) }}", **weights)


PAST_LIMITS = {
    "more than 16 deep": [nested(17), nested(60)],
    "is recursive": [calling(1, "b = l.F0(a)"), calling(70, "b = NEXT(a)")],
    "the limit is 500,000": [calling(40, "h = NEXT(a)  b = NEXT(h)")],
    "sparse weights expand": [sparse_weights(40, 2**27)],
    "the limit is 4,294,967,296": [
        sparse_weights(1, 2**40),
        parse("(float[1000000,1000000] x) => (float[N,M] y) { y = Relu(x) }"),
        growing("c = ConstantOfShape(n)", n=np.array([2**40])),
        growing("m = Mul(n, n)  c = Range(zero, m, one)", n=1e6, zero=0.0, one=1.0),
    ],
    "the limit is 32": [parse(f"(float{[1] * 70} x) => (float{[1] * 70} y) {{ y = Relu(x) }}")],
}
LOADER = """
import resource, sys
from pathlib import Path
from precfix.errors import InputError
from precfix.model.normalize.load import normalized, read_model
pages = int(Path("/proc/self/statm").read_text().split()[0])
resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + 3 * 2**29,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
for path in sys.argv[1:]:
    try:
        print(sum(w.nbytes for w in normalized(read_model(Path(path)).model).weights.values()))
    except InputError as error:
        print(error)
"""


def loaded_under_a_cap(paths):
    if sys.platform != "linux":
        pytest.skip("the cap on memory needs Linux")
    command = [sys.executable, "-c", LOADER, *map(str, paths)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()


def test_models_past_the_limits_are_refused_under_a_cap_on_time_and_memory(tmp_path):
    cases = [(text, proto) for text, protos in PAST_LIMITS.items() for proto in protos]
    paths = [saved(proto, tmp_path / str(index)) for index, (_, proto) in enumerate(cases)]
    with (tmp_path / "huge.onnx").open("wb") as stream:
        stream.truncate(2**32)
    os.mkfifo(tmp_path / "pipe.onnx")
    lines = loaded_under_a_cap([*paths, tmp_path / "huge.onnx", tmp_path / "pipe.onnx"])
    expected = [*(text for text, _ in cases), "limited to 2 GiB", "not a regular file"]
    for text, line in zip(expected, lines, strict=True):
        assert text in line


def test_folding_many_constants_takes_bounded_memory(tmp_path):
    steps = "  ".join(f"c{index + 1} = Neg(c{index})" for index in range(400))
    proto = growing(f"c0 = ConstantOfShape(n)  {steps}  c = Neg(c400)", n=np.array([2**21]))
    assert loaded_under_a_cap([saved(proto, tmp_path)]) == [str(4 * 2**21)]


def test_the_deepest_nesting_allowed_is_repaired(tmp_path):
    samples = [{"c": np.array(True), "x": VALUES}]
    options = {"backend": "emulator", "no_engine": True, "output": tmp_path}
    assert (
        emulated_error(nested(16), written(precfix.repair(nested(16), samples, **options)), samples)
        == 0
    )


@pytest.mark.parametrize("width", [2, 9, 70, 800])  # lengths of one to four bytes
def test_a_saved_model_reads_back_as_the_same_proto(width, tmp_path):
    text = f"(float[1,{width}] x) => (float[1,{width}] y) {{ h = MatMul(x, w)  y = Add(h, b) }}"
    model = structure_of(parse(text, w=matrix(width, width), b=np.ones(width))).model
    assert export.save(model, tmp_path / "saved.onnx") == list(tmp_path.glob("*.onnx"))
    assert onnx.load(tmp_path / "saved.onnx") == export.to_proto(model)
