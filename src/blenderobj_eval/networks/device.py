"""Select a network's device, and set torch's precision on it."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from ..errors import UnavailableError
from ..execution import devices
from ..execution.executor import notify_user
from ..formatting import format_count

if TYPE_CHECKING:
    import torch


def _initialize_cuda(device: str) -> None:
    """Initialize CUDA, and raise an UnavailableError if that fails or `device` does not exist."""
    import torch

    try:
        torch.cuda.init()  # type: ignore[no-untyped-call]
    except (AssertionError, RuntimeError) as error:
        raise UnavailableError(
            f"torch {torch.__version__} can't start CUDA ({' '.join(str(error).split())[:300]}). "
            "Install a torch build that matches this machine's CUDA driver, or use --device cpu"
        ) from None
    gpu_count = torch.cuda.device_count()
    if (torch.device(device).index or 0) >= gpu_count:
        raise UnavailableError(
            f"--device {device}: torch finds {format_count(gpu_count, 'GPU')}, numbered from cuda:0; "
            "pass a lower GPU index"
        )


def select_device(device: str) -> "torch.device":
    """Resolve the --device value `device` to a torch device, and notify the user of the result.

    A CUDA initialization failure raises an UnavailableError, with no fallback to the CPU.
    """
    import torch

    if device == "auto":
        device = "mps" if torch.backends.mps.is_available() else "cpu"
        if devices.list_visible_gpus() or torch.cuda.is_available():  # torch calls AMD GPUs `cuda`
            device = "cuda"
    if device.startswith("cuda"):
        _initialize_cuda(device)
        notify_user(f"networks run on {device} ({torch.cuda.get_device_name(device)})")
    elif device == "mps" and not torch.backends.mps.is_available():
        raise UnavailableError("--device mps: torch finds no Apple GPU; use --device cpu")
    else:
        notify_user(f"networks run on {'the CPU' if device == 'cpu' else device}")
    return torch.device(device)


def is_cuda_initialized() -> bool:
    """Return whether this process has a CUDA context, without importing torch."""
    torch = sys.modules.get("torch")
    return bool(torch and torch.cuda.is_initialized())


@contextmanager
def report_out_of_memory(network_name: str) -> Iterator[None]:
    """Convert a failed allocation, on any device, to an UnavailableError about `network_name`."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        message = str(error).lower()
        is_allocation_failure = "out of memory" in message or "allocate memory" in message
        if isinstance(error, MemoryError) or is_allocation_failure:
            raise UnavailableError(
                f"not enough memory for {network_name}; reduce --workers, "
                "or select a --device with more memory"
            ) from None
        raise


@contextmanager
def use_full_precision(device: "torch.device") -> Iterator[None]:
    """Disable TF32, autocast and gradients, regardless of the settings of the caller's training loop.

    These settings are process-wide: no other thread may run a model inside this context.
    """
    import torch

    cudnn: Any = torch.backends.cudnn
    backend: Any = cudnn if device.type == "cuda" else torch.backends.mkldnn
    matmul_settings = torch.backends.cuda.matmul if device.type == "cuda" else backend.matmul
    overrides: list[Any] = [(cudnn, "deterministic", True), (cudnn, "benchmark", False)]
    overrides += [
        (settings, "fp32_precision", "ieee") for settings in (backend.conv, matmul_settings)
    ]
    with ExitStack() as stack, torch.inference_mode(), torch.autocast(device.type, enabled=False):
        for settings, attribute_name, value in overrides:
            stack.callback(
                _restore_setting, settings, attribute_name, getattr(settings, attribute_name)
            )
            setattr(settings, attribute_name, value)
        yield


def _restore_setting(settings: Any, attribute_name: str, original_value: Any) -> None:
    """Restore `attribute_name` of the torch backend object `settings` to `original_value`."""
    # The original value may be inherited from the global precision. "none" restores the inheritance.
    if attribute_name == "fp32_precision":
        settings.fp32_precision = "none"
    if getattr(settings, attribute_name) != original_value:
        setattr(settings, attribute_name, original_value)
