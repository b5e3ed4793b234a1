"""Any plan survives writing and reading, whatever its names look like to YAML."""

from hypothesis import given
from hypothesis import strategies as st

from precfix.options import Options
from precfix.plan import ConstantEdit, Layer, Plan, Rescale, Scale, grouped
from precfix.results import Environment, Result, Verification
from precfix.storage.plan_file import dump_plan, read_plan
from precfix.targets.platforms import Platform
from precfix.targets.precision import Precision
from tests.properties.test_readers import quick

TRICKY = ["null", "~", "1e3", "007", "no", "<<", "a: b", "- c", "*d", "#e", " f", "g\nh", "größe"]
names = st.sampled_from(TRICKY) | st.text(st.characters(codec="utf-8"), min_size=1, max_size=6)
exponents, inputs = st.integers(-126, 126), st.integers(0, 4)
magnitudes = st.floats(1e-30, 1e30)
BOARDS = [Platform(), Platform("rtx"), Platform("10.10"), Platform("8.5", "5.1", "orin")]


def some(items, **limits):
    return st.lists(items, max_size=3, **limits).map(tuple)


@st.composite
def plans(draw):
    target = draw(st.sampled_from(["fp16", "bf16", "int8", "dla", "dla-int8"]))
    default = Plan(target)
    kinds = [(Precision.FP32, "gpu"), (Precision.TF32, "gpu"), (default.default, "gpu")]
    kinds += [(Precision.FP16_FP32_SUM, "gpu")] * (target != "bf16")
    kinds += [(Precision.INT8, default.device)] * ("int8" in target)
    nodes, tensors = draw(some(names, unique=True)), draw(some(names, unique=True))
    layers = [Layer(name, draw(names), *draw(st.sampled_from(kinds))) for name in nodes]
    edits = st.sampled_from(["mask", "bound", "epsilon"])
    return Plan(
        target,
        rewrites=draw(some(names)),
        layers=tuple(layer for group in grouped(layers).values() for layer in group),
        scales=tuple(Scale(draw(exponents), draw(names), (name,)) for name in tensors),
        rescales=draw(some(st.builds(Rescale, names, inputs, exponents))),
        constants=draw(some(st.builds(ConstantEdit, names, inputs, edits, magnitudes))),
        io_dtype=draw(st.sampled_from([None, "fp16"])),
        split_products=draw(some(names)),
        platform=draw(st.sampled_from(BOARDS)),
        max_dla_segments=draw(st.none() | st.integers(1, 16)),
        int8_ranges=draw(st.dictionaries(names, magnitudes, max_size=3)),
        fitted_to=draw(some(st.text("0123456789abcdef", min_size=12, max_size=12))),
        int8_outputs=draw(st.booleans()),
        channel_exponents=draw(st.dictionaries(names, some(exponents), max_size=2)),
    )


@quick
@given(plan=plans(), name=names)
def test_a_plan_survives_writing_and_reading(tmp_path, plan, name):
    shapes = {"max": {name: (4, 8)}}
    result = Result(name, "1e5", plan, Verification("unchecked"), Environment(), (), (), shapes, {})
    (path := tmp_path / "plan.yaml").write_text(dump_plan(result, Options()), encoding="utf-8")
    stored = read_plan(path)
    assert (stored.plan, stored.shapes, stored.model_sha256) == (plan, shapes, "1e5")
