"""Select the device on which Cycles renders."""

from typing import Any

from ...errors import UnavailableError
from ...execution import devices as host_devices
from ...execution.executor import notify_user
from ...formatting import format_count
from ..options import GPU_BACKENDS

_MIN_NVIDIA_DRIVER_VERSION = 580  # for both OptiX and CUDA, in bpy 5.3


def _find_best_backend(
    preferences: Any, context: Any, backends: tuple[str, ...]
) -> tuple[str, list[Any]]:
    """Return the first of `backends` that has a usable GPU, and the devices of that backend.

    The device list also contains the CPU. If every GPU's driver is too old, return the first
    backend that lists a GPU. Return ("CPU", []) if no backend does.
    """
    supported_backends = {device_type[0] for device_type in preferences.get_device_types(context)}
    unusable_backends = []
    for backend in filter(supported_backends.__contains__, backends):
        devices = preferences.get_devices_for_type(backend)
        if any(device.type == backend and device.meets_driver_requirement for device in devices):
            return backend, devices
        if devices:
            unusable_backends.append(backend)
    if not unusable_backends:
        return "CPU", []
    # List the devices again, because listing another backend invalidates the earlier entries.
    return unusable_backends[0], preferences.get_devices_for_type(unusable_backends[0])


def select_gpus(preferences: Any, context: Any, device: str) -> str:
    """Enable the GPUs that the --device value `device` selects in the Cycles `preferences`.

    Return the name of their compute backend. If `device` is "auto" and the machine has no GPU,
    return "CPU". Raise UnavailableError if Cycles cannot use a requested GPU.
    """
    device_type, _, gpu_index_text = device.partition(":")
    all_backends = tuple(backend for backends in GPU_BACKENDS.values() for backend in backends)
    # If Cycles can't use an NVIDIA GPU, fail rather than fall back to the CPU or a slower GPU.
    device_type = (
        "cuda" if device_type == "auto" and host_devices.list_visible_gpus() else device_type
    )
    backend, devices = _find_best_backend(
        preferences, context, GPU_BACKENDS.get(device_type, all_backends)
    )
    gpus = [cycles_device for cycles_device in devices if cycles_device.type == backend]
    if device_type != "auto" and len(gpus) <= int(gpu_index_text or 0):
        raise UnavailableError(
            f"--device {device}: Cycles can use {format_count(len(gpus), f'{device_type} GPU')} "
            f"on this machine, but GPU index {int(gpu_index_text or 0)} was requested. "
            "Use --device cpu, or update the driver of an undetected GPU"
        )
    if not gpus:
        notify_user("Cycles renders on the CPU, because it detects no GPU")
        return backend
    requested_gpus = [gpus[int(gpu_index_text)]] if gpu_index_text else gpus
    # Cycles lists a GPU whose driver is too old, but renders on the CPU if it is enabled.
    gpus = [gpu for gpu in requested_gpus if gpu.meets_driver_requirement]
    if not gpus:
        cause = f"the driver of {requested_gpus[0].name} is too old for Cycles' {backend} backend"
        if device_type == "auto":
            notify_user(f"Cycles renders on the CPU, because {cause}")
            return "CPU"
        version_hint = (
            f" to version {_MIN_NVIDIA_DRIVER_VERSION} or newer" if device_type == "cuda" else ""
        )
        raise UnavailableError(
            f"--device {device}: {cause}. Update the driver{version_hint}, or use --device cpu"
        )
    preferences.compute_device_type = backend
    for cycles_device in devices:
        cycles_device.use = cycles_device in gpus
    notify_user(
        f"Cycles renders with {backend} on {gpus[0].name}. If Cycles has no precompiled kernel "
        "for the GPU, as for the H100, compiling the kernel delays the first frame by several minutes"
    )
    return backend


def configure_device(device: str) -> str:
    """Configure Cycles for the --device value `device`, and return the backend in use."""
    import bpy

    if device == "cpu":
        return "CPU"
    return select_gpus(bpy.context.preferences.addons["cycles"].preferences, bpy.context, device)
