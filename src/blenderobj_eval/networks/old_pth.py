"""Read the serialization format of torch before 1.6, which the `lpips` package's weights use.

torch can only read this format by executing the code in the file. A file consists of five pickles:
three header values, the state dict, and the keys of its storages. The storages follow, each as an
8-byte element count and the elements.
"""

import os
import pickle
from collections import OrderedDict
from typing import Any, BinaryIO

import torch

_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_DTYPE_BY_STORAGE_CLASS = {
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "DoubleStorage": torch.float64,
    "LongStorage": torch.int64,
}


def _rebuild_tensor(
    storage: torch.Tensor, offset: int, size: tuple[int, ...], stride: tuple[int, ...], *_: Any
) -> torch.Tensor:
    return storage.as_strided(size, stride, offset)


class _RestrictedUnpickler(pickle.Unpickler):
    """An unpickler that builds only tensors and containers, and imports nothing."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self.storages: dict[str, torch.Tensor] = {}
        # The total size of the allocated storages may not exceed the file size.
        self._remaining_bytes = os.fstat(file.fileno()).st_size

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch", _ if name in _DTYPE_BY_STORAGE_CLASS:
                return _DTYPE_BY_STORAGE_CLASS[name]
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                # Return a new function, since a pickle can set attributes on a loaded object.
                return lambda *arguments: _rebuild_tensor(*arguments)
            case ("torch._utils", "_rebuild_parameter") | ("torch.nn.parameter", "Parameter"):
                return lambda tensor, *_: tensor
        raise ValueError(f"the pickle refers to {module}.{name}, which is not allowed")

    def persistent_load(self, persistent_id: Any) -> torch.Tensor:
        """Return the storage that `persistent_id` describes.

        A new storage is uninitialized until `read_checkpoint` reads its elements from the file.
        """
        _, dtype, storage_key, _device, element_count, view_metadata = persistent_id
        if storage_key not in self.storages:
            self._remaining_bytes -= element_count * dtype.itemsize
            if view_metadata is not None:
                raise ValueError(
                    f"storage {storage_key} is a view of another storage, which is not supported"
                )
            if self._remaining_bytes < 0:
                raise ValueError(
                    f"storage {storage_key} declares {element_count} elements, so the storages "
                    f"exceed the file size by {-self._remaining_bytes} bytes"
                )
            self.storages[storage_key] = torch.empty(element_count, dtype=dtype)
        return self.storages[storage_key]


def read_checkpoint(file: BinaryIO) -> Any:
    """Return the object that `torch.save` wrote to `file`, such as a state dict."""
    magic_number = _RestrictedUnpickler(file).load()
    _protocol_version = _RestrictedUnpickler(file).load()
    _system_info = _RestrictedUnpickler(file).load()
    checkpoint_unpickler = _RestrictedUnpickler(file)
    checkpoint = checkpoint_unpickler.load()
    storage_keys = _RestrictedUnpickler(file).load()
    storages_by_key = checkpoint_unpickler.storages
    if magic_number != _MAGIC_NUMBER:
        raise ValueError(f"the magic number is {magic_number!r}, expected {_MAGIC_NUMBER}")
    if sorted(storage_keys) != sorted(storages_by_key):
        raise ValueError(
            f"the file lists the storage keys {sorted(storage_keys)}, but the checkpoint refers to "
            f"{sorted(storages_by_key)}"
        )
    for storage_key in storage_keys:
        storage = storages_by_key[storage_key]
        declared_element_count = int.from_bytes(file.read(8), "little")
        read_byte_count = file.readinto(storage.view(torch.uint8).numpy())  # type: ignore[attr-defined]
        if read_byte_count != storage.nbytes:
            raise ValueError(
                f"storage {storage_key} is truncated: read {read_byte_count} bytes, "
                f"expected {storage.nbytes}"
            )
        if declared_element_count != len(storage):
            raise ValueError(
                f"storage {storage_key} declares {declared_element_count} elements, "
                f"expected {len(storage)}"
            )
    return checkpoint
