"""Lift a source clip with WorldMirror, and derive the target views as NeoVerse does."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ..dataset import layout
from ..dataset.clip import Clip
from ..errors import DataError
from ..execution.executor import ResourceRequirements
from ..formatting import format_list
from ..geometry import gauges
from ..networks.weights import get_large_model_requirements
from ..networks.worldmirror import WorldMirror
from ..splat.gaussians import Gaussians
from ..storage.video import Image
from .lift import LiftSettings, TargetView

# The keys of the model's output, in the order of the parameters of `Gaussians.from_scales`.
_GAUSSIAN_PARAMETER_KEYS = "means", "rotations", "scales", "opacities", "colours"


@dataclass(frozen=True)
class WorldMirrorLift:
    """The `Lift` that takes Gaussians and source cameras from WorldMirror's reconstruction."""

    model: WorldMirror
    model_digest: str  # The result of `model.compute_identity()`.

    def get_settings(self) -> LiftSettings:
        return {
            "lift": "worldmirror",
            "priors": self.model.priors,
            "size": "{}x{}".format(*self.model.size),
            "model": self.model_digest,
        }

    def get_resource_requirements(self) -> ResourceRequirements:
        return get_large_model_requirements(self.model.device)

    def require_input_videos(self, source: Clip) -> list[str]:
        return [layout.VIDEO_FILE]

    def resize_image(self, image: Image) -> Image:
        """Resize `image` to the model's resolution. Rasterizing at a larger size leaves holes."""
        return self.model.resize_image(image)

    def lift_frames(
        self,
        source: Clip,
        images: Sequence[Image],
        targets: Sequence[Clip],
        frame_indices: Sequence[int],
    ) -> Iterator[tuple[Gaussians, list[TargetView]]]:
        """Yield the Gaussians of `source` and the views of `targets` at each of `frame_indices`.

        `images` is unused, because the model reads the frames of `source` itself.
        """
        reconstruction = self.model.reconstruct_clip(source, frame_indices)
        T_model_source = reconstruction.T_model_camera
        try:
            scale = gauges.fit_similarity(source.T_world_camera, T_model_source).scale
        except DataError as error:
            raise DataError(source.directory, f"{error}") from None
        # `K_lift_resized` maps the source's ground-truth intrinsics to its estimated intrinsics.
        # The same transform is applied to each target's ground-truth intrinsics.
        K_resized_source = self.model.compute_resize_matrix(source) @ source.K
        K_lift_resized = reconstruction.K_lift @ np.linalg.inv(K_resized_source)
        target_cameras = []
        for target in targets:
            K = K_lift_resized @ self.model.compute_resize_matrix(target) @ target.K
            T_model_target = gauges.anchor_target_poses(
                T_model_source, source.T_world_camera, target.T_world_camera, scale
            )
            target_cameras.append((K, T_model_target))
        for frame_index, parameter_by_key in zip(
            frame_indices, reconstruction.gaussians, strict=True
        ):
            parameters = [parameter_by_key[key] for key in _GAUSSIAN_PARAMETER_KEYS]
            if non_finite_keys := [
                key
                for key in _GAUSSIAN_PARAMETER_KEYS
                if not np.isfinite(parameter_by_key[key]).all()
            ]:
                raise DataError(
                    source.directory,
                    f"WorldMirror's Gaussians are not finite in frame {frame_index} (NaN or "
                    f"infinite {format_list(non_finite_keys)}); check the WorldMirror checkpoint",
                )
            views = [
                (K[frame_index], T_model_target[frame_index])
                for K, T_model_target in target_cameras
            ]
            yield Gaussians.from_scales(*parameters), views
