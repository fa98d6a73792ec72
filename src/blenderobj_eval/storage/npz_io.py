"""Read .npz archives within a size limit and without unpickling, and write them."""

import io
import tokenize
import zipfile
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import DataError
from ..formatting import format_list
from . import atomic_io, bounded_io

MAX_NPZ_BYTES = 256 << 20
# The exceptions besides ValueError that zipfile and numpy's header parser raise for corrupt data.
ARRAY_DECODE_ERRORS = zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, tokenize.TokenError


def read_npz(path: Path, *required_keys: str) -> dict[str, NDArray[Any]]:
    """Return the arrays in the .npz file at `path`, which must include all `required_keys`."""
    return decode_npz(bounded_io.read_bytes(path, MAX_NPZ_BYTES), path, *required_keys)


def decode_npz(data: bytes, path: Path | None, *required_keys: str) -> dict[str, NDArray[Any]]:
    """Return the arrays in the .npz archive `data`. Object arrays are skipped, never unpickled.

    Raises:
        DataError: The archive is corrupt or too large, or has no numeric array for one of
            `required_keys`. The error names `path`.
    """
    arrays_by_key = {}
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            decompressed_size_bytes = sum(member.file_size for member in archive.infolist())
            if decompressed_size_bytes > MAX_NPZ_BYTES:
                raise DataError(
                    path,
                    f"decompresses to {decompressed_size_bytes >> 20} MiB, which is over the limit of "
                    f"{MAX_NPZ_BYTES >> 20} MiB. Remove unused arrays",
                )
            member_names = archive.namelist()
            for member_name in member_names:
                with archive.open(member_name) as file, suppress(ValueError, MemoryError):
                    arrays_by_key[member_name.removesuffix(".npy")] = np.lib.format.read_array(file)
                    if file.read(1):  # zipfile verifies the checksum only at the end of the member
                        raise zipfile.BadZipFile(
                            f"{member_name} is longer than its header declares"
                        )
    except ARRAY_DECODE_ERRORS as error:
        raise DataError(
            path, f"not a readable .npz ({error}); save the arrays with np.savez"
        ) from None
    for key in required_keys:
        if key in arrays_by_key:
            if arrays_by_key[key].dtype.kind not in "fiu":
                cause = f"array {key!r} has dtype {arrays_by_key[key].dtype}; expected integers or floats"
                raise DataError(path, cause)
        elif f"{key}.npy" in member_names:
            cause = (
                f"array {key!r} is pickled or corrupt; save it as an array of integers or floats"
            )
            raise DataError(path, cause)
        else:
            raise DataError(path, f"array {key!r} is missing (found: {format_list(arrays_by_key)})")
    return arrays_by_key


def write_npz(path: Path, arrays: Mapping[str, Any]) -> None:
    with atomic_io.write_atomically(path) as temporary_path, open(temporary_path, "wb") as file:
        np.savez(file, **arrays)
