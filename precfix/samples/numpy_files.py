"""Read .npy and .npz files a sample at a time. `numpy.load` would read a whole stack at once."""

import math
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from precfix.errors import InputError, first_line
from precfix.model.graph.weights import Array
from precfix.samples.limits import check_size
from precfix.samples.shapes import Sizes


@contextmanager
def _reading(where: str) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # the header's parser and each decompressor have errors of their own
        raise InputError(
            f"{where} is not a readable NumPy file ({first_line(error, 120)}). "
            "Save it again with numpy.save or numpy.savez."
        ) from error


class StoredArray:
    """An array in .npy form, of which only the header has been read."""

    def __init__(self, where: str, stream: IO[bytes], size: int) -> None:
        self._where, self._stream = where, stream
        with _reading(where), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the spelling of old headers
            short = npy.read_magic(stream) == (1, 0)
            header = (npy.read_array_header_1_0 if short else npy.read_array_header_2_0)(stream)
            self.shape: Sizes = header[0]
            self._by_columns, self._dtype = header[1:]
            if self._dtype.hasobject:
                raise InputError(
                    f"{where} contains Python objects, and precfix does not load pickles. Save "
                    "plain arrays with numpy.savez(file, name=array), one file per sample."
                )
            if min(self.shape, default=0) < 0 or not self._dtype.itemsize:
                raise ValueError("its header is damaged")
            if math.prod(self.shape) * self._dtype.itemsize > size - stream.tell():
                raise ValueError("it is truncated")

    def pieces(self, count: int, shape: Sizes) -> Iterator[Array]:
        if self._by_columns:
            yield from self._read(self.shape[::-1]).T.reshape(count, *shape)
        else:
            yield from (self._read(shape) for _ in range(count))

    def _read(self, shape: Sizes) -> Array:
        check_size(f"The array in {self._where}", shape, self._dtype.itemsize)
        with _reading(self._where):
            data = self._stream.read(math.prod(shape) * self._dtype.itemsize)
            return np.frombuffer(data, self._dtype).reshape(shape)


def open_npy(path: Path, files: ExitStack) -> StoredArray:
    with _reading(str(path)):
        return StoredArray(str(path), files.enter_context(path.open("rb")), path.stat().st_size)


def open_npz(path: Path, files: ExitStack) -> dict[str, StoredArray]:
    with _reading(str(path)):
        archive = files.enter_context(zipfile.ZipFile(path))
        return {
            member.filename.removesuffix(".npy"): StoredArray(
                f"{member.filename} in {path}",
                files.enter_context(archive.open(member)),
                member.file_size,
            )
            for member in archive.infolist()
        }
