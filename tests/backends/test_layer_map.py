"""The map from nodes to layers, on networks from TensorRT-RTX's real parser."""

import re

import numpy as np
import onnx
import pytest

from precfix.backends.worker.layers import LayerMap, nodes_in
from precfix.backends.worker.network import Setup
from precfix.backends.worker.trt import TensorRT, WorkerError
from precfix.errors import CandidateError
from tests import zoo
from tests.backends.test_typing import CUSTOM
from tests.fake_tensorrt import Rig, twice_plugin
from tests.models import Example, matrix, parse

trt = pytest.importorskip("tensorrt_rtx")

# The second node has the name that the parser gives to one of the first one's layers.
GEMMS = Example(
    """(float[N,8] x) => (float[N,8] y) {
    [gemm] h = Gemm<alpha=2.0, beta=3.0>(x, w, b)  [gemm_0] r = Relu(h)
    [again] z = MatMul(r, w)  [halves] p, q = Split<axis=1>(z)  [join] e = Concat<axis=1>(q, p)
    [softmax] y = Softmax(e) }""",
    zoo.normal(2, 8),
    {"w": matrix(8, 8), "b": np.ones(8)},
)
LSTM = Example(
    """(float[5,1,4] x) => (float[5,1,1,3] y) {
    [before] t = Tanh(x)  [lstm] h = LSTM<hidden_size=3>(t, w, r)  [after] y = Relu(h) }""",
    zoo.normal(5, 1, 4),
    {"w": matrix(1, 12, 4), "r": matrix(1, 12, 3)},
)
_OWNERS = []  # a network lives only as long as its builder and its parser


def named(graph):
    """Name every node, and return each node's output tensors."""
    nodes = {}
    for node in graph.node:
        node.name = node.name or f"makes {node.output[0]}"
        nodes[node.name] = list(node.output)
        for attribute in node.attribute:
            nodes |= named(attribute.g)
    return nodes


def parsed(example):
    model, logger = example.model(), trt.Logger(trt.Logger.ERROR)
    nodes, builder = named(model.graph), trt.Builder(logger)
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, logger)
    assert parser.parse(model.SerializeToString())
    _OWNERS.append((logger, builder, parser))
    return network, nodes


def forget_names(network):
    for index in range(network.num_layers):
        layer = network.get_layer(index)
        layer.name, layer.metadata = f"(Unnamed Layer* {index})", ""


def kinds(layers, indices):
    return sorted(layers.layers[index].type.name for index in indices)


@pytest.mark.parametrize(
    "example",
    [GEMMS, LSTM, zoo.CONV_OVERFLOW, zoo.LAYER_NORM, zoo.TWO_MASKS, zoo.BATCH_NORM, zoo.BRANCH],
    ids=lambda example: example.text.split("=")[2].split("(")[0].strip(),
)
def test_the_map_agrees_with_the_parsers_own_record_and_needs_no_names(example):
    network, nodes = parsed(example)
    said = [nodes_in(network.get_layer(i).metadata) for i in range(network.num_layers)]
    forget_names(network)
    layers = LayerMap(network, nodes)
    layers.require(nodes)
    for index, layer in enumerate(layers.layers):
        computes = any(layer.get_output(i).dtype == trt.float32 for i in range(layer.num_outputs))
        if computes and index in layers.varying and layer.type.name != "CONDITIONAL_INPUT":
            assert len(layers.owners[index]) == 1, layer.type
            assert said[index] in ([], layers.owners[index])


def test_a_gemm_has_its_scaling_and_bias_layers_and_only_its_own_constants():
    layers = LayerMap(*parsed(GEMMS))
    expected = ["CONSTANT"] * 3 + ["ELEMENTWISE"] * 3 + ["MATRIX_MULTIPLY", "SHUFFLE"]
    assert kinds(layers, layers.select(["gemm"])) == expected
    assert kinds(layers, layers.select(["gemm_0"])) == ["ACTIVATION"]
    assert "w" not in [layers.names[index] for index in layers.select(["gemm"])]
    assert "w" in [layers.names[index] for index in layers.select(["gemm", "again"])]


def test_a_node_whose_result_was_renamed_is_found_by_its_layer():
    network, nodes = parsed(GEMMS)
    layers = LayerMap(network, nodes | {"again": ["gone"], "passes it on": ["z"]})
    assert kinds(layers, layers.of_node["again"]) == ["CONSTANT", "MATRIX_MULTIPLY"]
    assert layers.of_node["passes it on"] == []


def test_a_precision_constraint_that_matches_no_layer_fails():
    network, nodes = parsed(GEMMS)
    with pytest.raises(WorkerError, match=r"'ghost'.*made no layer"):
        LayerMap(network, nodes | {"ghost": ["nothing"]}).require(["gemm", "ghost"])


def test_metadata_gives_names_with_brackets_and_from_branches():
    metadata = "[ONNX Layer: a[0]]\x1e[ONNX Layer: inner | first (then_branch) | y (If)]"
    assert nodes_in(metadata) == ["a[0]", "inner"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_precision_constraints_leave_shapes_integers_and_booleans_alone(tmp_path, monkeypatch):
    """TensorRT-RTX rejects or lacks the calls, but its network shows to which layers they go."""
    for owner, name, stub in (
        (trt.ILayer, "precision", property(fset=lambda *_: None)),
        (trt.ILayer, "set_output_type", lambda *_: None),
        (trt.BuilderFlag, "OBEY_PRECISION_CONSTRAINTS", trt.BuilderFlag.DEBUG),
    ):
        if not hasattr(owner, name):
            monkeypatch.setattr(owner, name, stub, raising=False)
    model = parse(
        """(float[N,8] x, int64[2] at) => (float[N,2] y, int64[N,2] rank) {
        [size] s = Shape(x)  [view] v = Reshape(x, s)  [next] i = Add(at, one)
        [pick] g = Gather<axis=1>(v, i)  [top] t, rank = TopK(v, k)  [test] m = Greater(g, t)
        [flip] n = Not(m)  [choose] y = Where(n, g, t) }""",
        one=[1],
        k=[2],
    )
    onnx.save(model, tmp_path / "model.onnx")
    nodes, library = named(model.graph), TensorRT("tensorrt_rtx")
    library.typings = ("weak",)
    settings = {
        "typing": "weak",
        "flags": [],
        "profile": {"x": {"shapes": [[1, 8]] * 3}},
        "nodes": nodes,
        "precisions": {"float32": list(nodes)},
        "required": list(nodes),
        "obey": True,
    }
    choices = Setup(library, str(tmp_path / "model.onnx"), settings).choices
    precisions, types = (
        [re.sub(r"_\d+", "", entry) for entry in choices[key]]
        for key in ("precisions", "output_types")
    )
    assert precisions == [f"{name}:FLOAT" for name in ("view", "pick", "top", "test", "choose")]
    ranks = types[2].partition("+")[2]
    assert ranks in ("INT32", "INT64")  # it depends on the release
    assert types == ["view:FLOAT", "pick:FLOAT", f"top:FLOAT+{ranks}", "choose:FLOAT"]


@pytest.mark.builds
def test_tensorrt_rtx_says_why_it_refuses_a_custom_operator(tmp_path, monkeypatch):
    """Release 1.4 supports no plugins. Later ones do, but cannot find the fake's plugin."""
    monkeypatch.setenv("PRECFIX_TENSORRT", "tensorrt_rtx")
    rig = Rig(tmp_path, CUSTOM, plugin=(twice_plugin(tmp_path),))
    old = trt.__version__.startswith("1.4.")
    message = "plugins need classic TensorRT" if old else "No library given with --plugin"
    with pytest.raises(CandidateError, match=message):
        rig.backend.build(rig.candidate())
