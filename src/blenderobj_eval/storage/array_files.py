"""Read a clip that is stored as a NumPy array, frame by frame."""

import math
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from ..errors import DataError
from ..formatting import format_list
from . import npz_io, video

ARRAY_SUFFIXES = (".npy", ".npz")
_MAX_READ_BYTES = 1 << 30  # the size limit of an array that can't be read frame by frame

# A validator takes a dtype, a shape and a path, and raises a DataError if they are invalid.
ArrayValidator = Callable[[Any, tuple[int, ...], object], None]


def check_frame_array(dtype: Any, shape: tuple[int, ...], source: object) -> None:
    """Raise a DataError that names `source` unless `dtype` and `shape` are those of an RGB video."""
    if dtype != np.uint8 or len(shape) != 4 or shape[3] != 3 or min(shape) < 1:
        cause = f"is {dtype} {shape}, but must be uint8 (frames, height, width, 3)"
        if dtype.kind == "f" and len(shape) == 4:
            cause += ". Convert floats in [0, 1] with (frames * 255).round().astype('uint8')"
        raise DataError(source, cause)
    if max(shape[1:3]) > video.MAX_SIDE_PX:
        cause = f"has shape {shape}, which is over the limit of {video.MAX_SIDE_PX} pixels per side"
        raise DataError(source, cause)
    if shape[0] > video.MAX_FRAME_COUNT:
        cause = f"has shape {shape}, which is over the limit of {video.MAX_FRAME_COUNT} frames"
        raise DataError(source, cause)


def _read_npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, Any]:
    """Return the shape of the .npy `file`, whether it is in Fortran order, and its dtype."""
    npy_format: Any = np.lib.format
    if npy_format.read_magic(file) == (1, 0):
        return npy_format.read_array_header_1_0(file)
    return npy_format.read_array_header_2_0(file)


def _read_array_data(file: IO[bytes], dtype: Any, shape: tuple[int, ...], order: Any) -> Any:
    """Read an array of `dtype`, `shape` and memory `order` from the current position of `file`."""
    size_bytes = math.prod(shape) * dtype.itemsize
    if size_bytes > _MAX_READ_BYTES:
        raise ValueError(
            f"a contiguous read of {size_bytes >> 20} MiB exceeds {_MAX_READ_BYTES >> 20} MiB; "
            "use C order instead of Fortran order"
        )
    return np.frombuffer(file.read(size_bytes), dtype).reshape(shape, order=order).copy()


@contextmanager
def open_array(
    path: Path, file: IO[bytes], validate: ArrayValidator = check_frame_array
) -> Iterator[tuple[tuple[int, ...], Iterator[Any]]]:
    """Yield the shape and a lazy frame iterator of an .npy file, or of the only array in an .npz.

    `file` is the open file at `path`. Before any data is read, `validate` is called with the dtype,
    the shape and `path`.
    """

    def iter_frames() -> Iterator[video.Image]:
        if is_fortran_order:
            yield from _read_array_data(file, dtype, shape, "F")
        else:
            for _ in range(shape[0]):
                yield _read_array_data(file, dtype, shape[1:], "C")
        if file.read(1):  # zipfile verifies the checksum only at the end of the member
            raise ValueError("the data is longer than its header declares")

    try:
        with ExitStack() as stack:
            if path.suffix.lower() == ".npz":
                archive = stack.enter_context(zipfile.ZipFile(file))
                member_names = archive.namelist()
                if len(member_names) != 1:
                    raise DataError(
                        path,
                        f"must contain exactly one array (found: {format_list(member_names)}); "
                        "save only the frame array",
                    )
                file = stack.enter_context(archive.open(member_names[0]))
            shape, is_fortran_order, dtype = _read_npy_header(file)
            validate(dtype, shape, path)
            yield shape, iter_frames()
    except (ValueError, *npz_io.ARRAY_DECODE_ERRORS) as error:
        raise DataError(
            path, f"is not a valid NumPy array ({error}); save the array with np.save"
        ) from None
