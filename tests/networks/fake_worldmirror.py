"""Define a fake of NeoVerse's WorldMirror model that asserts the real model's input contract.

It reconstructs a plane one unit in front of each camera. With priors, it returns the prior poses
with doubled translations. Each load appends a line to the file $LOAD_LOG. If $ERROR_MESSAGE is set,
`forward` raises a RuntimeError with that message.
"""

import os
from types import SimpleNamespace

import torch

SH_C0 = 0.28209479177387814


class WorldMirror(torch.nn.Module):
    """A fake of NeoVerse's `WorldMirror` module, which validates its inputs and returns planes."""

    def __init__(self, embed_dim, **options):
        super().__init__()
        self.visual_geometry_transformer = torch.nn.ParameterDict(
            {"cam_token": torch.zeros(1, 2, 1, embed_dim)}
        )
        print("text on standard output, which must not corrupt the replies")
        with open(os.environ["LOAD_LOG"], "a") as load_log:
            print("loaded", file=load_log)

    def forward(self, views, **options):
        with views["img"].device:
            return self._compute_outputs(views, **options)

    def _compute_outputs(self, views, cond_flags, is_inference, use_motion):
        """Assert that the inputs are valid, and return poses, intrinsics and optional Gaussians.

        `views["img"]` has shape (1, frames, 3, height, width). `cond_flags` is [1, 0, 1] if `views`
        contains pose and intrinsics priors, and [0, 0, 0] otherwise.
        """
        if os.environ.get("ERROR_MESSAGE"):
            raise RuntimeError(os.environ["ERROR_MESSAGE"])
        batch_size, frame_count, channel_count, height, width = views["img"].shape
        images = views["img"][0]
        assert (batch_size, channel_count, height % 14, width % 14) == (1, 3, 0, 0)
        assert 0 <= images.min() < 0.5 < images.max() <= 1
        assert is_inference and not (self.training or use_motion or views["is_static"].any())
        assert views["timestamp"].tolist() == [list(range(frame_count))]
        if cond_flags == [1, 0, 1]:
            T_model_camera, K = views["camera_poses"][0].clone(), views["camera_intrs"][0].clone()
            assert torch.allclose(T_model_camera[0], torch.eye(4), atol=1e-6)
            assert torch.allclose(K[:, :2, 2], torch.tensor([width / 2, height / 2]))
            T_model_camera[:, :3, 3] *= 2
        else:
            assert cond_flags == [0, 0, 0] and "camera_poses" not in views
            T_model_camera = torch.eye(4).repeat(frame_count, 1, 1)
            K = torch.eye(3).repeat(frame_count, 1, 1)
            T_model_camera[:, 0, 3] = torch.arange(frame_count)
        K[:, :2, 2] = torch.tensor([width / 2, height / 2])
        outputs = {"camera_poses": T_model_camera[None], "camera_intrs": K[None]}
        if self.enable_gs:
            gaussians_by_frame = [
                _create_plane_gaussians(i, images[i], T_model_camera[i], K[i])
                for i in range(frame_count)
            ]
            outputs["splats"] = [gaussians_by_frame]
        return outputs


def _create_plane_gaussians(timestamp, image, T_model_camera, K):
    """Return one Gaussian per pixel of `image`, at depth 1 in front of the camera.

    `image` has shape (3, height, width). The camera has the pose `T_model_camera` and the
    intrinsics `K`. `timestamp` is the frame index.
    """
    row_indices, column_indices = torch.meshgrid(*map(torch.arange, image.shape[1:]), indexing="ij")
    homogeneous_pixel_coordinates = (
        torch.stack([column_indices, row_indices, torch.ones_like(row_indices)], -1)
        .reshape(-1, 3)
        .float()
    )
    return SimpleNamespace(
        timestamp=timestamp,
        means=homogeneous_pixel_coordinates @ K.inverse().T @ T_model_camera[:3, :3].T
        + T_model_camera[:3, 3],
        rotations=torch.tensor([1.0, 0, 0, 0]).repeat(len(homogeneous_pixel_coordinates), 1),
        scales=torch.full((len(homogeneous_pixel_coordinates), 3), 1e-4),
        opacities=torch.full((len(homogeneous_pixel_coordinates),), 0.3),
        harmonics=(image.permute(1, 2, 0).reshape(-1, 1, 3) - 0.5) / SH_C0,
    )
