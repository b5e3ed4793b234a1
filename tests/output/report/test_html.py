"""report.html, as text and in headless Chromium."""

import io
import math
import os
import re
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass, replace

import numpy as np
import onnx
import pytest
from PIL import Image, ImageColor

import precfix
from precfix.output.report.html import figure, render
from precfix.plan import ConstantEdit, Layer, Plan, Rescale, Scale
from precfix.results import (
    Accuracy,
    Binding,
    Diagnosis,
    DlaUse,
    Environment,
    Fault,
    Latency,
    Result,
    Segment,
    TensorProfile,
    Trial,
    Verification,
)
from precfix.targets.precision import Precision
from tests import zoo
from tests.exports import EMULATED, export, write_pictures

GOOD, BROKEN = Accuracy(2e-3, 4e-3, 8, None, {"y": 2e-3}), Accuracy(math.inf, math.inf, 1, "NaN")
MARKUP = """</td></script><script>document.title='run'</script><img src=x>&amp;"'{{ 1 }}$\\frac$"""
QUIET = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update"


def synthetic_result(size=40, name="hot"):
    """Return a full result as from a board. The node `name`, two thirds in, overflows."""
    hot, peaks = 2 * size // 3, 10 ** np.random.default_rng(0).uniform(0, 3, size)
    tensors = [
        TensorProfile(f"t{i}", f"/net/n{i}", "Conv", peak, peak / 300, 0, "fp16", 1e-3, 1e-3)
        for i, peak in enumerate(peaks.tolist())
    ]
    tensors[hot] = replace(tensors[hot], node=name, name=name, peak=3e5, exponent=6)
    tensors[hot:] = [replace(tensor, error_before=1.0) for tensor in tensors[hot:]]
    nodes, latency = tuple(tensor.node for tensor in tensors), Latency(1.25, 0.04)
    return Result(
        model_name=name,
        model_sha256="ab" * 32,
        plan=Plan(
            rewrites=("gelu",),
            layers=(Layer(name, "rounding"), Layer(name, "wrong on DLA", Precision.FP16)),
            scales=(Scale(6, f"overflow: {name}", nodes),),
            rescales=(Rescale(name, 1, 3),),
            constants=(ConstantEdit(name, 1, "epsilon", 6e-8),),
        ),
        verification=Verification(
            "passed", "tensorrt", GOOD, 1e-2, 4.0, latency=latency, engine="measured"
        ),
        environment=Environment(machine="aarch64", module="tensorrt", version="10.3", gpu="Orin"),
        inputs=(Binding(name, "float32", (name, 3), 96),),
        outputs=(Binding("y", "float32", (name, 5), None),),
        shapes={"min": {name: (1, 3)}, "opt": {name: (4, 3)}, "max": {name: (8, 3)}},
        fixed_nodes={name: "shape arithmetic"},
        diagnosis=Diagnosis(
            "fp16", (Fault(name, name, "overflow", 3e5, 0.02, name),), (), (name,), BROKEN, False
        ),
        candidates=(
            Trial("scales", "emulator", GOOD, 1, 0, 1.04),
            Trial(name, "emulator", replace(BROKEN, failure=name), 0, 0, 1.0),
            Trial("plain FP16", "tensorrt", BROKEN, 0, 0, 1.0, Latency(1.2, 0.03), 31.0, 2**24),
            Trial("FP32", "tensorrt", Accuracy(0, 0, 8), size, 0, 3.0, Latency(3.1, 0.1)),
            Trial("scales", "tensorrt", GOOD, 1, 0, 1.04, latency, 40.0, 2**24, chosen=True),
        ),
        tensors=tuple(tensors),
        dla=DlaUse(
            0.8,
            (Segment("dla", nodes[:hot], 0.8), Segment("gpu", nodes[hot:], 0.2)),
            False,
            reasons={name: "DLA has no FP32"},
        ),
        warnings=(name,),
    )


def sections(text):
    return re.findall(r'<section id="(\w+)"', text)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("no chromium on PATH")
    api = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET.split())


@pytest.fixture
def show(browser, tmp_path):
    """Open a result's page offline. It may load nothing else, and may log no error."""
    contexts, problems, path = [], [], tmp_path / "page.html"

    def call(result, width=1100, **options):
        path.write_text(result if isinstance(result, str) else render(result), encoding="utf-8")
        viewport = {"width": width, "height": 800}
        contexts.append(browser.new_context(offline=True, viewport=viewport, **options))
        page = contexts[-1].new_page()
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda sent: sent.url == path.as_uri() or problems.append(sent.url))
        page.goto(path.as_uri())
        return page

    yield call
    for context in contexts:
        context.close()
    assert problems == []


def test_a_real_repair_shows_the_verdict_first_and_marks_it_as_emulated(repair, show):
    result = repair(zoo.CONV_OVERFLOW)
    page = show(result, java_script_enabled=False)
    assert page.inner_text("h1").startswith("PASSED (emulated)")
    assert page.locator("h1").bounding_box()["y"] < 100
    assert "first exceeds the tolerance at hot (Conv)" in page.inner_text("#errors")
    assert re.search(r"[1-9] of \d before the repair, 0 after", page.inner_text("#ranges"))
    assert all(scale.reason in page.inner_text("#changes") for scale in result.plan.scales)
    assert "estimated cost" in page.text_content("#candidates svg")
    assert "latency" not in page.text_content("#candidates svg") + page.inner_text("header")
    assert not re.search(r"\d ms|measured", page.inner_text("main"))


def test_an_applied_plan_has_only_the_sections_that_it_has_data_for(repair, tmp_path):
    repair(zoo.CONV_OVERFLOW)
    options = {"backend": "emulator", "no_engine": True, "output": tmp_path / "again"}
    text = render(precfix.apply(zoo.CONV_OVERFLOW.model(), tmp_path / "out/plan.yaml", **options))
    assert "<h1>NOT CHECKED" in text
    assert sections(text) == ["changes", "bindings", "environment"]


def test_a_result_from_a_board_shows_latencies_segments_and_the_winner(show):
    page = show(synthetic_result())
    assert sections(page.content()) == [
        *("devices", "ranges", "errors", "causes", "candidates"),
        *("changes", "bindings", "environment"),
    ]
    assert re.search(r"5\s+scales\s+engine.*\s1\.250\s", page.inner_text("tr.chosen"), re.S)
    assert page.locator("#candidates-chosen").count() == 1
    assert re.search(r"latency.*5: chosen.*estimated", page.text_content("#candidates svg"), re.S)
    assert "predicted" in page.inner_text("#devices")
    assert "DLA has no FP32" in page.inner_text("#segment-table")
    dla, gpu = (part.bounding_box()["width"] for part in page.locator(".segments i").all())
    assert dla / gpu == pytest.approx(4, rel=0.05)
    assert "[8, 3]" in page.inner_text("#binding-table")


def test_names_stay_text_and_fit_a_phone(show):
    name = MARKUP + "\x00\u202e\ud800" + "x" * 300
    shown = MARKUP + r"\x00\u202e\ud800" + "x" * 300
    page = show(synthetic_result(name=name), width=400)
    assert page.title().startswith(shown)
    assert (page.locator("script").count(), page.locator("img").count()) == (1, 0)
    for part in ("ranges", "errors", "causes", "candidates", "changes", "devices", "bindings"):
        assert shown in page.text_content(f"#{part}")
    assert page.evaluate("document.documentElement.scrollWidth") == 400


def test_one_overflow_among_5000_tensors_can_be_seen_pointed_at_and_found(show):
    page = show(synthetic_result(5000))
    chart = page.locator("#ranges .chart")
    pixels = np.asarray(Image.open(io.BytesIO(chart.screenshot())).convert("RGB"))
    plotted = pixels[:, : int(pixels.shape[1] * (1 - figure.RIGHT / figure.WIDTH))]
    red = (plotted == ImageColor.getrgb(figure.RED)).all(axis=2)
    before, after = (half.sum(axis=0) for half in np.array_split(red, 2))
    assert before.max() > 20 > after.max()
    chart.click(position={"x": int(before.argmax()), "y": 100})
    assert "Layer hot" in page.inner_text("#ranges figcaption")
    page.keyboard.press("ArrowRight")
    assert "Layer /net/n3334" in page.inner_text("#ranges figcaption")

    page.click("text=Show all 5,000 tensors")
    visible = page.locator("#tensor-table tbody tr:not([hidden])")
    assert visible.count() == 300
    page.fill("#ranges input", "N4999 conv")
    assert [text.split()[0] for text in visible.all_inner_texts()] == ["5000"]


def test_a_large_model_renders_quickly_and_always_the_same():
    result = synthetic_result(5000)
    first, started = render(result), time.process_time()
    assert render(result) == first
    assert time.process_time() - started < 2
    assert len(first) < 1.5 * 2**20


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [0.0, 1e-45, 3e38, math.inf, math.nan])
def test_extreme_values_are_drawn(value):
    result = synthetic_result(1)
    tensor = replace(result.tensors[0], peak=value, finest=value, error_before=value)
    trial = Trial("only", "emulator", Accuracy(value, value, 1), 0, 0, 0.0, chosen=True)
    text = render(replace(result, tensors=(tensor,), candidates=(trial,), plan=Plan("bf16")))
    assert text.count("<svg") == 3
    assert not re.search(r' d="[^"]*(nan|inf)', text)


def test_a_failure_and_an_unmet_strict_check_are_not_shown_as_success():
    result = synthetic_result()
    failed = replace(result.verification, verdict="failed", accuracy=BROKEN)
    for checked in (failed, replace(result.verification, backend="emulator", strict=True)):
        assert '<header class="failed">' in render(replace(result, verification=checked))


def test_every_field_of_the_environment_is_shown():
    @dataclass(frozen=True)
    class Richer(Environment):
        dla_clock: int = 0

    assert "<dt>DLA clock</dt><dd>0</dd>" in render(
        replace(synthetic_result(), environment=Richer())
    )


def test_matplotlib_is_imported_late_and_its_users_settings_are_kept(tmp_path):
    (tmp_path / "matplotlibrc").write_text("text.usetex: True")
    script = """
import sys
from precfix.output.report.html import figure
assert "matplotlib" not in sys.modules
assert ">words</text>" in figure.svg("a", 50, lambda drawing: drawing.text(0, 0, "words"))
assert sys.modules["matplotlib"].rcParams["text.usetex"] and "matplotlib.pyplot" not in sys.modules
"""
    environment = {**os.environ, "MATPLOTLIBRC": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert (done.returncode, done.stdout + done.stderr) == (0, b"")


@pytest.mark.parametrize("breaks", [False, True])
def test_the_images_show_both_sides_and_class_names_stay_text(breaks, show, tmp_path):
    write_pictures(tmp_path, 8)
    name, model = "</text><img src=x>&amp;", export()
    model.metadata_props[2].value = str(dict.fromkeys(range(3), name))
    for weight in model.graph.initializer[:2] if breaks else ():  # the stem overflows in FP16
        values = onnx.numpy_helper.to_array(weight) * (1e6 if "stem" in weight.name else 1e-6)
        weight.CopyFrom(onnx.numpy_helper.from_array(values, weight.name))
    given = {"strategies": "constants", "output": tmp_path / "out", **EMULATED}
    assert precfix.repair(model, tmp_path / "images", **given).passed != breaks
    text = (tmp_path / "out/report.html").read_text()
    page = show(text)
    assert page.locator(".pair").count() == 4 and len(text) < 5e6
    fp32, plan = page.locator(".pair").first.locator("figure").all()
    assert fp32.bounding_box()["y"] == plan.bounding_box()["y"] and not page.locator("img").count()
    assert [each[: len(name)] for each in fp32.locator("text").all_text_contents()] == [name] * 5
    assert plan.locator("rect").count() == (0 if breaks else 5)
    assert ("NaN or Inf" in plan.inner_text()) == breaks
    # Each box lies on a bright square of the image.
    shot = np.array(Image.open(io.BytesIO(fp32.locator("svg").screenshot())).convert("RGB"))
    for box in fp32.locator("rect").all():
        x, y = (int((float(box.get_attribute(axis)) + 5) * len(shot) / 64) for axis in "xy")
        assert shot[y - 3 : y + 3, x - 3 : x + 3].max() > 120
