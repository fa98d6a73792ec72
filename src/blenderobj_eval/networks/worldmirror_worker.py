"""Run NeoVerse's WorldMirror in the user's interpreter, where this package may not be installed.

The command-line arguments are the checkout, the checkpoint and the device. The script loads the
model once, and then replies to each request on standard input until EOF. Importing this file
requires only numpy.
"""

import json
import os
import sys
import types
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

MODEL_FILE = "diffsynth/auxiliary_models/worldmirror/models/models/worldmirror.py"

Message = dict[str, Any]  # arrays by name

_CAMERA_KEYS = "camera_poses", "camera_intrs"
_SH_C0 = 0.28209479177387814  # the spherical harmonic of degree 0
_MAX_ERROR_CHARACTER_COUNT = 400  # an error message is truncated to this length


def send_message(pipe: IO[bytes], message: Message) -> None:
    """Write `message` to `pipe`: a JSON line with each array's dtype and shape, then the raw bytes."""
    arrays = {name: np.asarray(value) for name, value in message.items()}
    header = {name: (array.dtype.str, array.shape) for name, array in arrays.items()}
    pipe.write(json.dumps(header).encode() + b"\n")
    for array in arrays.values():
        pipe.write(array.tobytes())
    pipe.flush()


def receive_message(pipe: IO[bytes]) -> Message:
    """Read one message in the format of `send_message`. Raise EOFError if `pipe` closes early."""
    header_line = pipe.readline()
    if not header_line.endswith(b"\n"):
        raise EOFError
    message = {}
    for name, (dtype, shape) in json.loads(header_line).items():
        byte_count = np.dtype(dtype).itemsize * int(np.prod(shape))
        buffer = bytearray(pipe.read(byte_count))
        if len(buffer) < byte_count:
            raise EOFError
        message[name] = np.frombuffer(buffer, dtype).reshape(shape)
    return message


def _import_model_class(checkout_directory: str) -> Any:
    """Import the WorldMirror class from `checkout_directory`.

    The parent packages are replaced with empty modules, since their `__init__` files would import
    all of NeoVerse's diffusion code.
    """
    for package in ("diffsynth", "diffsynth.models", "diffsynth.auxiliary_models"):
        sys.modules[package] = types.ModuleType(package)
        sys.modules[package].__path__ = [os.path.join(checkout_directory, *package.split("."))]
    # Stub these two libraries: they need a CUDA build, and only rendering and static scenes use them.
    for module_name, attribute_name in (
        ("torch_scatter", "scatter_sum"),
        ("gsplat", "rendering"),
        ("gsplat.rendering", "rasterization"),
        ("gsplat.strategy", "DefaultStrategy"),
    ):
        sys.modules[module_name] = types.ModuleType(module_name)
        setattr(sys.modules[module_name], attribute_name, None)
    model_module_name = MODEL_FILE.removesuffix(".py").replace("/", ".")
    return __import__(model_module_name, fromlist=["WorldMirror"]).WorldMirror


def _load_model(checkout_directory: str, checkpoint_path: str, device: str) -> Any:
    """Return WorldMirror with the weights of `checkpoint_path`, in eval mode on `device`."""
    import torch

    if checkpoint_path.endswith(".safetensors"):
        from safetensors.torch import load_file

        state_dict = load_file(checkpoint_path)
    else:
        state_dict = torch.load(checkpoint_path, map_location="cpu", weights_only=True)
    camera_token = state_dict.get("visual_geometry_transformer.cam_token")
    if camera_token is None:
        raise ValueError(
            "the checkpoint has no visual_geometry_transformer.cam_token; expected WorldMirror weights"
        )
    model_options = dict.fromkeys(
        ("enable_pts", "enable_depth", "enable_norm", "enable_motion"), False
    )
    if "visual_geometry_transformer.patch_embed.proj.weight" in state_dict:
        model_options["patch_embed"] = "conv"  # type: ignore[assignment]
    model = _import_model_class(checkout_directory)(
        embed_dim=camera_token.shape[-1], **model_options
    )
    if missing_keys := model.load_state_dict(state_dict, strict=False).missing_keys:
        raise ValueError(
            f"the checkpoint is not NeoVerse's: {missing_keys[0]} and "
            f"{len(missing_keys) - 1} more tensors are missing"
        )
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    # Keep float32: the backbone autocasts itself, and bfloat16 heads would round the focal lengths.
    return model.eval().to(device)


def _handle_request(model: Any, request: Message) -> Iterator[Message]:
    """Run `model` on `request["frames"]`, and yield the reply messages.

    The first message holds the cameras of all frames. One message with Gaussians follows for each
    index in `request["gaussian_frame_indices"]`. If `request` has "camera_poses" and
    "camera_intrs", the model receives them as priors.
    """
    import torch

    def convert_to_batch_tensor(array: Any) -> Any:
        return torch.from_numpy(array)[None].to(next(model.parameters()).device)

    def convert_to_numpy(tensor: Any) -> Any:
        return tensor.float().cpu().numpy()

    frames, gaussian_frame_indices = request["frames"], request["gaussian_frame_indices"].tolist()
    frame_count, has_priors = len(frames), "camera_poses" in request
    views = {
        "img": convert_to_batch_tensor(frames).permute(0, 1, 4, 2, 3).contiguous().float() / 255,
        "timestamp": convert_to_batch_tensor(np.arange(frame_count, dtype=np.int64)),
        "is_static": convert_to_batch_tensor(np.zeros(frame_count, bool)),
        "is_target": convert_to_batch_tensor(np.zeros(frame_count, bool)),
    }
    if has_priors:
        for key in _CAMERA_KEYS:  # Apple's GPUs have no float64.
            views[key] = convert_to_batch_tensor(request[key].astype(np.float32))
    model.enable_gs = len(gaussian_frame_indices) > 0
    with torch.no_grad():
        # The order is pose, depth, intrinsics. The docstring of `forward` gives another order.
        prior_flags = [int(has_priors), 0, int(has_priors)]
        outputs = model(views, cond_flags=prior_flags, is_inference=True, use_motion=False)
    yield {key: convert_to_numpy(outputs[key][0]) for key in _CAMERA_KEYS}
    for frame_index in gaussian_frame_indices:
        (gaussians,) = (
            splats for splats in outputs["splats"][0] if splats.timestamp == frame_index
        )
        attribute_names = "means", "rotations", "scales", "opacities"
        reply = {name: convert_to_numpy(getattr(gaussians, name)) for name in attribute_names}
        # gsplat converts spherical harmonics to colors in the same way.
        reply["colours"] = convert_to_numpy(0.5 + _SH_C0 * gaussians.harmonics[:, 0]).clip(min=0)
        yield reply


def main() -> None:
    """Load the model from the command-line arguments, and serve requests on stdin until EOF."""
    reply_pipe = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Redirect the model's standard output to the log.
    del sys.path[0]  # This script's directory must not shadow the user's modules.
    try:
        model = _load_model(*sys.argv[1:])
        send_message(reply_pipe, {"device": str(next(model.parameters()).device)})
        while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
            for reply in _handle_request(model, receive_message(sys.stdin.buffer)):
                send_message(reply_pipe, reply)
    except Exception as error:
        sys.exit(
            f"{type(error).__name__}: {' '.join(str(error).split())[:_MAX_ERROR_CHARACTER_COUNT]}"
        )


if __name__ == "__main__":
    main()
