"""Estimate cameras and Gaussians with WorldMirror, which `worldmirror_worker` runs in a subprocess."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Annotated, Literal

import numpy as np

from ..arguments import OptionalDirectoryArgument, SizeArgument, describe_option, parse_size
from ..dataset.clip import Clip
from ..errors import DataError, UnavailableError, UsageError
from ..execution import devices
from ..execution.executor import notify_user
from ..geometry import intrinsics
from ..geometry.poses import FloatArray, Poses, find_rigidity_violation, invert_pose
from ..geometry.resampling import resample_window
from ..image_types import ImageSize
from ..storage import hashing, value_hashing
from ..storage.video import Image
from . import worldmirror_worker as worker
from .weights import get_cached_model

PriorMode = Literal["gt", "none"]

NEOVERSE_INPUT_SIZE = 560, 336  # (width, height)
_PATCH_SIZE_PX = 14
_MAX_INPUT_SIDE_PX = 2016
_DEFAULT_CHECKPOINT_PATH = "models/NeoVerse/reconstructor.ckpt"  # relative to the checkout
_RIGIDITY_TOLERANCE = 1e-2
_MAX_LOG_TAIL_BYTES = 1000

# This matrix moves the pixel origin from the first pixel's center to the image's corner, because
# WorldMirror's principal point is (W / 2, H / 2).
_PIXEL_CENTER_TO_CORNER_MATRIX = intrinsics.build_intrinsics(fx=1, fy=1, cx=0.5, cy=0.5)


@dataclass(frozen=True)
class Reconstruction:
    """WorldMirror's estimates for one clip, in the model's coordinate frame and scale."""

    T_model_camera: Poses
    K: FloatArray  # (frame, 3, 3): the intrinsics at the resolution of the clip
    # The intrinsics of the model's resized input images. They project each Gaussian onto the pixel
    # from which it was unprojected.
    K_lift: FloatArray
    gaussians: list[worker.Message]  # keys: means, rotations (wxyz), scales, opacities, "colours"


@dataclass(frozen=True)
class WorldMirror:
    """The user's installation of NeoVerse's fork of WorldMirror, and the settings to run it with."""

    checkout: Path
    checkpoint: Path
    python: str
    size: ImageSize = NEOVERSE_INPUT_SIZE
    priors: PriorMode = "gt"
    device: str = "auto"

    @property
    def label(self) -> str:
        """The estimator's description, which is stored with the poses."""
        priors_text = "with true cameras as priors" if self.priors == "gt" else "without priors"
        return f"WorldMirror ({self.checkpoint.name}, {self.size[0]}×{self.size[1]}), {priors_text}"

    def compute_identity(self) -> str:
        """Return a digest of the checkpoint and of every setting that changes an estimate."""
        return value_hashing.compute_digest(
            hashing.hash_file(self.checkpoint), self.size, self.priors
        )

    def _compute_crop_window(self, size: ImageSize) -> intrinsics.CropWindow:
        """Return the crop window for an image of `size`.

        The window is centered with subpixel precision, to match the model's principal point.
        """
        crop = intrinsics.compute_crop_window(size, self.size, "crop")
        left, top = max(0, size[0] - crop.width) / 2, max(0, size[1] - crop.height) / 2
        return intrinsics.CropWindow(left, top, size[0] - 2 * left, size[1] - 2 * top)

    def resize_image(self, image: Image) -> Image:
        """Scale `image` to cover the model's input size, and crop its center to that size."""
        window = self._compute_crop_window((image.shape[1], image.shape[0]))
        return resample_window(image, window, self.size, "lanczos")

    def compute_resize_matrix(self, clip: Clip) -> FloatArray:
        """Return the 3×3 matrix that maps pixel coordinates in `clip` to the model's input image."""
        return self._compute_crop_window(clip.size).compute_resize_matrix(self.size)

    def reconstruct_clip(
        self, clip: Clip, gaussian_frame_indices: Sequence[int] = ()
    ) -> Reconstruction:
        """Estimate the camera of every frame in the mp4 of `clip`.

        Gaussians are estimated only for the frames `gaussian_frame_indices`.

        Raises:
            DataError: The estimated poses are not rigid, or the intrinsics are invalid.
        """
        clip_to_model_pixel_matrix = _PIXEL_CENTER_TO_CORNER_MATRIX @ self.compute_resize_matrix(
            clip
        )
        images = clip.iter_images(lossless=False)
        request: worker.Message = {
            "frames": np.stack([self.resize_image(image) for image in images]),
            "gaussian_frame_indices": np.array(gaussian_frame_indices, np.int64),
        }
        if self.priors == "gt":
            # The model expects poses relative to the first camera, and doesn't normalize them.
            request["camera_poses"] = invert_pose(clip.T_world_camera[0]) @ clip.T_world_camera
            request["camera_intrs"] = clip_to_model_pixel_matrix @ clip.K
        worker_process = get_cached_model(_WorkerProcess, self)
        cameras, *gaussians = worker_process.send_request(request, 1 + len(gaussian_frame_indices))
        T_model_camera = cameras["camera_poses"].astype(np.float64)
        K_lift = cameras["camera_intrs"].astype(np.float64)
        if violation := _find_camera_violation(T_model_camera, K_lift):
            raise DataError(
                clip.directory,
                f"WorldMirror estimated invalid cameras ({violation}); check --worldmirror-checkpoint",
            )
        K_clip = np.linalg.inv(clip_to_model_pixel_matrix) @ K_lift
        return Reconstruction(T_model_camera, K_clip, K_lift, gaussians)


def _find_camera_violation(T_model_camera: Poses, K: FloatArray) -> str | None:
    """Return an error message if the poses `T_model_camera` or the intrinsics `K` are invalid.

    Return None if both are valid.
    """
    if violation := find_rigidity_violation(T_model_camera, _RIGIDITY_TOLERANCE):
        return violation
    focal_lengths = K[:, [0, 1], [0, 1]]
    if not np.isfinite(K).all():
        return "the intrinsics are not finite"
    if (focal_lengths <= 0).any():
        return f"a focal length is {focal_lengths.min():g} px, expected a positive value"
    return None


@dataclass(frozen=True)
class WorldMirrorOptions:
    """Your NeoVerse installation. WorldMirror's license excludes South Korea, the EU and the UK."""

    worldmirror_checkout: OptionalDirectoryArgument = None
    """A clone of IamCreateAI/NeoVerse."""
    worldmirror_checkpoint: Annotated[
        Path | None, describe_option("FILE", "in the checkout's models/NeoVerse")
    ] = None
    """NeoVerse's reconstructor.ckpt."""
    worldmirror_python: Annotated[Path | None, describe_option("FILE", "the current one")] = None
    """The Python interpreter of NeoVerse's environment."""
    worldmirror_size: SizeArgument = "{}x{}".format(*NEOVERSE_INPUT_SIZE)
    """The model's input size. Width and height must be multiples of 14."""
    priors: PriorMode = "gt"
    """gt passes the ground-truth poses and intrinsics to the model as priors."""

    def check_unused(self, required_option: str) -> None:
        """Raise a UsageError if any --worldmirror-* option differs from its default.

        The error message states that these options require the option `required_option`.
        """
        if self != WorldMirrorOptions(priors=self.priors):
            raise UsageError(
                f"the --worldmirror-* options require {required_option}; "
                f"pass {required_option}, or omit these options"
            )

    def resolve_model(self, device: str = "auto") -> WorldMirror:
        """Validate the size, paths and `device`, and return a `WorldMirror`. No process starts."""
        size = parse_size(self.worldmirror_size, "--worldmirror-size")
        if not all(
            0 < side_px <= _MAX_INPUT_SIDE_PX and side_px % _PATCH_SIZE_PX == 0 for side_px in size
        ):
            raise UsageError(
                f"--worldmirror-size {self.worldmirror_size}: width and height must be multiples "
                f"of {_PATCH_SIZE_PX}, up to {_MAX_INPUT_SIDE_PX}"
            )
        devices.check_device(device)
        checkout = self.worldmirror_checkout
        if checkout is None:
            raise UsageError(
                "WorldMirror requires a checkout of NeoVerse; pass --worldmirror-checkout DIR"
            )
        if not (checkout / worker.MODEL_FILE).is_file():
            raise UnavailableError(
                f"{checkout}: has no {worker.MODEL_FILE}; "
                "pass a clone of IamCreateAI/NeoVerse as --worldmirror-checkout"
            )
        checkpoint = self.worldmirror_checkpoint or checkout / _DEFAULT_CHECKPOINT_PATH
        if not checkpoint.is_file():
            cause = "is not a regular file" if checkpoint.exists() else "no such file"
            raise UnavailableError(
                f"{checkpoint}: {cause}; download reconstructor.ckpt from Yuppie1204/NeoVerse "
                "on huggingface.co, and pass its path as --worldmirror-checkpoint"
            )
        python = self.worldmirror_python or sys.executable
        executable = shutil.which(python)
        if executable is None:
            raise UnavailableError(
                f"{python}: is not an executable; pass the Python interpreter of NeoVerse's "
                "environment as --worldmirror-python"
            )
        # A virtual environment's interpreter is a symlink that only works if it is not resolved.
        executable = os.path.abspath(executable)
        return WorldMirror(
            checkout.resolve(), checkpoint.resolve(), executable, size, self.priors, device
        )


def _kill_process(process: "subprocess.Popen[bytes]", log_file: IO[bytes]) -> None:
    process.kill()
    with suppress(BrokenPipeError), log_file, process:
        pass  # Exiting the block closes the pipes and the log.


class _WorkerProcess:
    """The subprocess that holds the loaded model.

    The subprocess is killed when this object is finalized, and exits at EOF if the parent exits.
    """

    def __init__(self, model: WorldMirror) -> None:
        self._model = model
        self._log_file = tempfile.TemporaryFile()  # noqa: SIM115
        # If a GPU is visible, a CUDA failure must be an error and not a fallback to the CPU.
        device = "cuda" if model.device == "auto" and devices.list_visible_gpus() else model.device
        arguments = model.checkout, model.checkpoint, device
        self._process = subprocess.Popen(
            [model.python, "-B", worker.__file__, *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log_file,
        )
        weakref.finalize(self, _kill_process, self._process, self._log_file)
        with self._access_pipes() as (_, reply_pipe):
            notify_user(f"WorldMirror runs on {worker.receive_message(reply_pipe)['device']}")

    def send_request(self, request: worker.Message, reply_count: int) -> list[worker.Message]:
        """Send `request`, and return the next `reply_count` messages from the subprocess."""
        with self._access_pipes() as (request_pipe, reply_pipe):
            worker.send_message(request_pipe, request)
            return [worker.receive_message(reply_pipe) for _ in range(reply_count)]

    @contextmanager
    def _access_pipes(self) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
        """Yield the request and reply pipes, and convert their errors to an UnavailableError."""
        assert self._process.stdin and self._process.stdout
        try:
            yield self._process.stdin, self._process.stdout
        except (EOFError, BrokenPipeError):
            raise UnavailableError(self._describe_exit()) from None
        except ValueError:
            raise UnavailableError(
                f"{self._model.python}: wrote unexpected text to standard output; pass the Python "
                "interpreter itself as --worldmirror-python, not a wrapper script"
            ) from None

    def _describe_exit(self) -> str:
        """Wait for the subprocess to exit, and return an error message with the cause and a fix."""
        exit_status = self._process.wait()
        log_size = self._log_file.seek(0, os.SEEK_END)
        self._log_file.seek(max(0, log_size - _MAX_LOG_TAIL_BYTES))
        log_lines = self._log_file.read().decode(errors="replace").strip().splitlines()
        was_killed = exit_status == -signal.SIGKILL  # the kernel's OOM killer sends SIGKILL
        if was_killed:
            cause = "killed"
        elif log_lines:
            cause = log_lines[-1]
        else:
            cause = f"exit status {exit_status}"
        if was_killed or "memory" in cause.lower():
            fix_suggestion = (
                "the process ran out of memory: select a --device with more memory, "
                "or reduce --worldmirror-size"
            )
        elif cause.startswith(("ModuleNotFoundError", "ImportError")):
            fix_suggestion = (
                f"install the missing module for {self._model.python}, "
                "or pass another --worldmirror-python"
            )
        else:
            fix_suggestion = (
                f"check the checkpoint {self._model.checkpoint}, the checkout and --device"
            )
        return f"WorldMirror exited ({cause}); {fix_suggestion}"
