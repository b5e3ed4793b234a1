"""Folders, terminals and model caches as users really have them."""

import os
import struct
import subprocess
import sys
import zlib

import numpy as np
import onnx
import pytest
from PIL import Image

import precfix
from tests import zoo

HOT = zoo.CONV_OVERFLOW
(SHAPE,) = (values.shape for values in HOT.samples(1)[0].values())
ON_THE_CPU = "--backend", "emulator", "--no-engine"


def save_pictures(folder, count, suffix=".png"):
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng([*folder.name.encode(), *suffix.encode()])
    for index, pixels in enumerate(rng.integers(0, 256, (count, *SHAPE[2:], 3), np.uint8)):
        Image.fromarray(pixels).save(folder / f"{index}{suffix}")


def count_of(result):
    return result.verification.accuracy.samples - result.verification.derived


def test_images_are_read_whatever_other_files_are_in_their_folder(repair, tmp_path):
    save_pictures(data := tmp_path / "data", 1)
    save_pictures(data / "cat", 3, ".JPG")
    save_pictures(data / "dog/old", 2, ".webp")
    np.save(data / "mean.npy", np.zeros(SHAPE, np.float32))
    (data / "labels.json").write_text("{}")
    (data / "phone.heic").touch()
    result = repair(HOT, inputs=data, image_std=1)
    assert count_of(result) == 6
    assert all(name in str(result.warnings) for name in ("mean.npy", "phone.heic"))


def test_previews_beside_arrays_are_mentioned(repair, tmp_path):
    _, inputs = HOT.save(tmp_path)
    save_pictures(inputs, 2)
    result = repair(HOT, inputs=inputs)
    assert count_of(result) == 8 and "2 images" in str(result.warnings)


def test_16_bit_colour_is_not_cut_to_8_bits(repair, tmp_path):
    rows = b"".join(b"\0" + np.full(4 * 3, 4000, ">u2").tobytes() for _ in range(4))
    chunks = b"IHDR" + struct.pack(">IIB4B", 4, 4, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows)
    framed = (
        (len(chunk) - 4).to_bytes(4, "big") + chunk + zlib.crc32(chunk).to_bytes(4, "big")
        for chunk in (*chunks, b"IEND")
    )
    (tmp_path / "deep.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    with pytest.raises(precfix.InputError, match="bits"):
        repair(HOT, inputs=tmp_path / "deep.png", image_std=16)


def test_results_inside_the_inputs_are_not_read_as_samples(repair, tmp_path):
    save_pictures(data := tmp_path / "data", 4)
    given = {"inputs": data, "image_std": 1, "cache": data / "cache"}
    results = [repair(HOT, output=data / name, **given) for name in ("out", "out", "other")]
    assert [(count_of(result), result.warnings) for result in results] == [(4, ())] * 3


@pytest.mark.parametrize(("flags", "status"), [((), 0), (("--strategies", "constants"), 1)])
@pytest.mark.parametrize("form", [(), ("--json",)])
def test_a_closed_pipe_changes_no_exit_status(flags, status, form, tmp_path):
    model, inputs = HOT.save(tmp_path / "net")
    command = [sys.executable, "-m", "precfix", "repair", model, "--inputs", inputs, *ON_THE_CPU]
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*command, *flags, *form], cwd=tmp_path, stdout=writer, stderr=writer)
    os.close(writer)
    assert done.returncode == status and (tmp_path / "precfix-out/model.onnx").exists()


@pytest.mark.parametrize("folder", ["\N{GREEK SMALL LETTER PI}", os.fsdecode(b"m\xfcde")])
def test_a_name_that_the_terminal_cannot_show_is_no_failure(folder, cli, tmp_path):
    model, inputs = HOT.save(tmp_path / "net")
    words = "repair", model, "--inputs", inputs, *ON_THE_CPU, "--output", folder
    done = cli(*words, env=os.environ | {"PYTHONIOENCODING": "latin-1"}, encoding="latin-1")
    assert done.returncode == 0 and "PASSED" in done.stdout
    assert (tmp_path / folder / "report.html").exists()


def test_a_model_of_links_in_the_hugging_face_cache_loads(tmp_path):
    repository = tmp_path / "hub/models--someone--net"
    (blobs := repository / "blobs").mkdir(parents=True)
    (snapshot := repository / "snapshots/0123/onnx").mkdir(parents=True)
    outside = {"save_as_external_data": True, "location": "model.onnx_data", "size_threshold": 0}
    onnx.save(HOT.model(), snapshot / "model.onnx", **outside)
    for number, path in enumerate(sorted(snapshot.iterdir())):
        path.rename(blobs / f"f00d{number}")
        path.symlink_to(f"../../../blobs/f00d{number}")
    given = {"backend": "emulator", "no_engine": True, "output": tmp_path / "out"}
    assert precfix.repair(snapshot / "model.onnx", HOT.samples(), **given).passed
