"""From an Ultralytics export to DeepStream's configuration and the report's images."""

import configparser
import re

import numpy as np
import onnx
import pytest
import yaml
from onnx import helper

import precfix
from precfix.output.report.summary import summary
from tests import zoo
from tests.exports import EMULATED, export, write_pictures
from tests.models import Example, matrix, parse


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    write_pictures(folder := tmp_path_factory.mktemp("squares"), 8)
    return folder / "images"


@pytest.fixture
def run(pictures, tmp_path):
    def call(model, **options):
        return precfix.repair(model, **{"inputs": pictures} | EMULATED | options, output=tmp_path)

    return call


def remembered(folder):
    options = yaml.safe_load((folder / "plan.yaml").read_text())["options"]
    return {name: value for name, value in options.items() if name.startswith("image")}


def nvinfer(folder):
    config = configparser.ConfigParser()
    config.read(folder / "deepstream.txt")
    return config


def open_sizes(model):
    for dimension in model.graph.input[0].type.tensor_type.shape.dim[2:]:
        dimension.dim_param = "side"
    return model


LETTERBOX = {"image_std": [255], "image_fit": "letterbox", "image_resize": "bilinear"}


@pytest.mark.parametrize(
    ("model", "flags", "expected"),
    [
        (export(), {}, LETTERBOX),
        (open_sizes(export()), {}, LETTERBOX | {"image_size": [64, 64]}),
        (export(), {"image_std": 1}, LETTERBOX | {"image_std": [1]}),
        (export(), {"image_fit": "stretch", "image_resize": "smooth"}, {"image_std": [255]}),
        (export(task="classify"), {}, {"image_std": [255], "image_fit": "crop"}),
        (export(head="RTDETRDecoder"), {}, {"image_std": [255], "image_resize": "bilinear"}),
    ],
)
def test_the_preprocessing_comes_from_the_metadata_unless_flags_give_it(
    model, flags, expected, run, tmp_path
):
    result = run(model, **flags)
    assert result.passed and remembered(tmp_path) == expected
    assert ("--image-std 255" in dict(summary(result))["Assumed"]) == ("image_std" not in flags)


def test_a_plan_that_stretched_its_images_keeps_stretching_them(run, pictures, tmp_path):
    first = run(export(), image_fit="stretch", image_resize="smooth")
    again = tmp_path / "again"
    applied = precfix.apply(export(), tmp_path / "plan.yaml", pictures, output=again, **EMULATED)
    checked = precfix.verify(export(), tmp_path / "model.onnx", pictures, backend="emulator")
    assert remembered(again) == remembered(tmp_path) and not applied.assumed
    assert checked.passed and not checked.assumed
    assert applied.verification.accuracy.error == first.verification.accuracy.error


def test_metadata_is_never_run(run, tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    assert run(export(imgsz=code, kpt_shape=code)).passed
    with pytest.raises(precfix.InputError, match="--image-std"):
        run(export(names=code))
    assert not (tmp_path / "ran").exists()


def test_arrays_are_still_read_where_previews_lie_beside_them(run, tmp_path_factory):
    write_pictures(folder := tmp_path_factory.mktemp("mixed"), 1)
    for index in range(3):
        np.save(folder / f"images/{index}.npy", np.random.default_rng(index).random((1, 3, 64, 64)))
    assert run(export(), inputs=folder / "images").verification.accuracy.samples == 3


@pytest.mark.parametrize(("io_dtype", "bound"), [(None, "float16"), ("fp32", "float32")])
def test_an_fp16_export_keeps_its_bindings_or_gets_fp32_ones(io_dtype, bound, run, tmp_path):
    model = export()
    for weight in (w for w in model.graph.initializer if w.data_type == onnx.TensorProto.FLOAT):
        values = onnx.numpy_helper.to_array(weight).astype(np.float16)
        weight.CopyFrom(onnx.numpy_helper.from_array(values, weight.name))
    for end in (*model.graph.input, *model.graph.output):
        end.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    result = run(model, io_dtype=io_dtype)
    again = precfix.apply(model, tmp_path / "plan.yaml", output=tmp_path / "again", **EMULATED)
    graph = onnx.load(tmp_path / "model.onnx").graph
    written = {end.type.tensor_type.elem_type for end in (*graph.input, *graph.output)}
    assert result.verification.verdict == "passed"
    assert {each.type for each in (*result.inputs, *result.outputs, *again.inputs)} == {bound}
    assert [helper.tensor_dtype_to_np_dtype(each) for each in written] == [bound]
    assert any("--io-dtype fp32" in text for text in result.warnings) == (not io_dtype)


def test_deepstream_gets_a_whole_detector_and_names_stay_on_their_lines(run, tmp_path):
    model = export(names={0: "a;b", 1: "two\nlines", 2: ""})
    run(model)
    config = nvinfer(tmp_path)
    keys = "network-type", "num-detected-classes", "cluster-mode", "parse-bbox-func-name"
    assert [config["property"][key] for key in keys] == ["0", "3", "2", "NvDsInferParseYoloV11"]
    assert config["class-attrs-all"].getfloat("pre-cluster-threshold") == 0.25
    labels = (tmp_path / config["property"]["labelfile-path"]).read_text()
    assert labels.splitlines() == ["a,b", "two?lines", "2"]
    precfix.apply(model, tmp_path / "plan.yaml", output=tmp_path / "again", **EMULATED)
    assert nvinfer(tmp_path / "again") == config


def ending_with(text, shape, metadata=None, **weights):
    """The export, with further nodes after its output."""
    tail = parse(f"(float[1,7,64] output0) => (float{shape} y) {{ {text} }}", **weights).graph
    (model := export(**metadata or {})).graph.node.extend(tail.node)
    model.graph.initializer.extend(tail.initializer)
    model.graph.output[0].CopyFrom(tail.output[0])
    return model


@pytest.mark.parametrize(
    ("model", "parser"),
    [
        (ending_with("y = Transpose<perm=[0,2,1]>(output0)", [1, 64, 7]), "CustomYoloV8"),
        (ending_with("y = Div(output0, s)", [1, 7, 64], s=np.c_[[64.0] * 4 + [1] * 3]), None),
    ],
)
def test_a_parser_is_named_only_for_the_layout_and_units_that_it_reads(
    model, parser, run, tmp_path
):
    run(model)
    found = nvinfer(tmp_path)["property"].get("parse-bbox-func-name")
    assert found == (parser and f"NvDsInferParse{parser}")
    text = " ".join((tmp_path / "deepstream.txt").read_text().replace("#", "").split())
    assert ("ships no parser" in text) == (parser is None)


@pytest.mark.parametrize(
    ("body", "shape", "check", "kind", "labels"),
    [
        ("m = ReduceMean<axes=[2,3], keepdims=0>(c)  y = Softmax(m)", [1, 3], None, "1", "0;1;2\n"),
        ("y = Softmax<axis=1>(c)", [1, 3, 16, 16], "iou", "2", "0\n1\n2\n"),
        ("y = Relu(c)", [1, 3, 16, 16], None, "100", None),
    ],
)
def test_other_tasks_get_their_network_type(body, shape, check, kind, labels, run, tmp_path):
    text = f"(float[1,3,16,16] x) => (float{shape} y) {{ c = Conv(x, w)  {body} }}"
    run(parse(text, w=4 * matrix(3, 3, 1, 1)), image_std=255, check=check)
    assert nvinfer(tmp_path)["property"]["network-type"] == kind
    path = tmp_path / "deepstream-labels.txt"
    assert (path.read_text() if path.exists() else None) == labels
    assert ('id="pictures"' in (tmp_path / "report.html").read_text()) == bool(labels)


@pytest.mark.parametrize(("check", "area"), [("iou", "50.0%"), ("iou@70", "25.0%")])
def test_a_mask_is_drawn_at_the_threshold_of_its_check(check, area, repair, tmp_path):
    # The four quarters are near 10, 30, 60 and 90, so the inferred threshold is near 50.
    text = "(float[1,1,8,8] x) => (float[1,1,8,8] y) { y = Add(x, levels) }"
    levels = np.repeat([10.0, 30, 60, 90], 16).reshape(8, 8)
    repair(Example(text, zoo.normal(1, 1, 8, 8), {"levels": levels}), check=check)
    captions = re.findall(r"</b>: (.*)</figcaption>", (tmp_path / "out/report.html").read_text())
    assert captions == [f"class 0 {area}"] * 8


def test_normalized_boxes_are_drawn_in_pixels_despite_a_large_one_with_no_score(run, tmp_path):
    def drawn(scale):
        scale = np.tile(np.c_[[scale] * 4 + [1.0] * 3], 64)
        scale[:4, 0], scale[4:, 0] = 0.25, 0  # the first box is then several times the image's size
        run(ending_with("y = Mul(output0, s)", [1, 7, 64], s=scale))
        page = (tmp_path / "report.html").read_text()
        return [
            float(width) for width in re.findall(r'<rect x=\S+ y=\S+ width="(\S+)".*rotate', page)
        ]

    in_pixels = drawn(1.0)
    assert in_pixels and np.median(drawn(1 / 64)) == pytest.approx(np.median(in_pixels), rel=0.1)


def with_columns(task, values, **metadata):
    """The export, with the same further columns for every box."""
    more = np.tile(np.array(values, float)[:, None], (1, 1, 64))
    shape, given = [1, 7 + len(values), 64], {"task": task, **metadata}
    return ending_with("y = Concat<axis=1>(output0, more)", shape, given, more=more)


def with_prototypes(model):
    pool = {"kernel_shape": [4, 4], "strides": [4, 4]}
    model.graph.node.append(helper.make_node("AveragePool", ["images"], ["planes"], **pool))
    model.graph.output.append(helper.make_tensor_value_info("planes", 1, [1, 3, 16, 16]))
    return model


@pytest.mark.parametrize(
    ("model", "drawn", "lines"),
    [
        (with_prototypes(with_columns("segment", [2, 1, 3])), "data:image/png", ("3", "4")),
        (with_columns("pose", [20, 30, 0.9], kpt_shape=[1, 3]), 'cx="20.0" cy="30.0"', ("0", "2")),
        (with_columns("obb", [np.pi / 6]), "rotate(30.0 ", ("0", "4")),
    ],
)
def test_masks_points_and_angles_reach_the_report_and_deepstream(
    model, drawn, lines, run, tmp_path
):
    run(model)
    found = nvinfer(tmp_path)["property"]
    assert (found["network-type"], found["cluster-mode"]) == lines
    assert (tmp_path / "report.html").read_text().count(drawn) == 4 * 2 * 5  # pairs, sides, boxes


def test_a_uint8_input_gets_no_configuration(repair, tmp_path):
    text = "(uint8[1,3,8,8] x) => (float[1,3,8,8] y) { c = Cast<to=1>(x)  y = Relu(c) }"
    repair(Example(text, lambda rng: {"x": rng.integers(0, 256, (1, 3, 8, 8), np.uint8)}))
    lines = (tmp_path / "out/deepstream.txt").read_text().splitlines()
    assert all(line.startswith("#") for line in lines) and "uint8" in " ".join(lines)


def test_the_report_has_no_images_for_a_model_that_takes_none(repair, tmp_path):
    repair(zoo.HEALTHY)
    assert not re.search("data:image", (tmp_path / "out/report.html").read_text())
