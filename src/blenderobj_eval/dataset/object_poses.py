"""The poses of a clip's rigid objects in each of its frames."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import DataError
from ..geometry.poses import Poses, orthonormalize_pose
from ..storage import npz_io

_REQUIRED_KEYS = "T_world_object", "instance_ids"
_MAX_INSTANCE_ID = 255  # instance maps are uint8, and 0 is the static background
# Both tolerances apply to the entries of the Gram matrix AᵀA, where A is a pose's 3×3 linear part.
_ORTHONORMALITY_TOLERANCE = 1e-4
_MAX_RELATIVE_SCALE_CHANGE = 1e-3


@dataclass(frozen=True)
class ObjectPoses:
    """The content of `object_poses.npz`."""

    T_world_object: Poses  # shape (frames, objects, 4, 4)
    instance_ids: NDArray[np.int64]  # shape (objects,)
    deforming_ids: tuple[int, ...] = ()  # instances that move but have no rigid pose

    @cached_property
    def labels_by_instance_id(self) -> NDArray[np.uint8]:
        """A lookup table from instance id to 1-based object index. Other ids map to 0."""
        labels = np.zeros(_MAX_INSTANCE_ID + 1, np.uint8)
        instance_ids = self.instance_ids[:_MAX_INSTANCE_ID]
        is_in_range = (instance_ids > 0) & (instance_ids <= _MAX_INSTANCE_ID)
        labels[instance_ids[is_in_range]] = 1 + np.flatnonzero(is_in_range)
        return labels

    def to_npz_arrays(self) -> dict[str, Any]:
        """Return the fields as a dict with the keys that `object_poses.npz` uses."""
        arrays = {key: getattr(self, key) for key in _REQUIRED_KEYS}
        if self.deforming_ids:
            arrays["deforming_ids"] = self.deforming_ids
        return arrays

    def remove_scale(self, path: Path) -> "ObjectPoses":
        """Return the poses with each object's scale removed, so that they are rigid transforms.

        If the scale of an object changes between frames, this raises a DataError that names `path`.
        """
        linear_parts = self.T_world_object[..., :3, :3]
        gram_matrices = linear_parts.swapaxes(-1, -2) @ linear_parts
        if np.allclose(gram_matrices, np.eye(3), atol=_ORTHONORMALITY_TOLERANCE):
            return self
        max_gram_changes = np.abs(gram_matrices - gram_matrices[0]).max((0, 2, 3))
        has_varying_scale = max_gram_changes > _MAX_RELATIVE_SCALE_CHANGE * gram_matrices[0].max(
            (1, 2)
        )
        if has_varying_scale.any():
            raise DataError(
                path,
                f"object {self.instance_ids[has_varying_scale][0]} changes its scale, but only "
                "rigid objects can be tracked; move its id to deforming_ids, or score only "
                "metrics that need no depth",
            )
        return replace(self, T_world_object=orthonormalize_pose(self.T_world_object))


@lru_cache(maxsize=16)  # many clips have identical files
def parse_object_poses(data: bytes) -> ObjectPoses:
    """Parse the bytes `data` of an `object_poses.npz`. The returned arrays are read-only."""
    arrays = npz_io.decode_npz(data, None, *_REQUIRED_KEYS)
    T_world_object = arrays["T_world_object"].astype(np.float64)
    instance_ids = arrays["instance_ids"].astype(np.int64)
    if not np.isfinite(T_world_object).all():
        raise DataError(None, "T_world_object is not finite; replace its NaN and infinite values")
    T_world_object.flags.writeable = instance_ids.flags.writeable = False
    deforming_ids = np.ravel(arrays.get("deforming_ids", []))
    is_numeric = deforming_ids.dtype.kind in "fiu"
    if not is_numeric or not np.isin(deforming_ids, range(1, _MAX_INSTANCE_ID + 1)).all():
        raise DataError(
            None,
            f"deforming_ids must be instance ids, from 1 to {_MAX_INSTANCE_ID}; found {deforming_ids}",
        )
    return ObjectPoses(T_world_object, instance_ids, tuple(map(int, deforming_ids)))
