"""Detect the cores and GPUs that this process may use, and assign them to workers."""

import math
import os
import platform
import re
import shutil
import subprocess
from functools import cache
from itertools import cycle, islice

from ..errors import UnavailableError, UsageError
from . import cgroups

MULTI_GPU_DEVICES = "auto", "cuda"  # the values of --device that spread workers over all GPUs
_THREAD_COUNT_VARIABLES = (
    "BLENDEROBJ_THREADS",
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
    "NUMBA_NUM_THREADS",
)


def get_core_count() -> int:
    """Return the number of CPU cores that this process may use.

    In a worker, the number is $BLENDEROBJ_THREADS. If that variable is unset, it is the size of the
    CPU affinity mask, which Slurm sets to restrict a job, or a container's CPU quota, rounded up, if
    that is smaller.
    """
    if thread_count := os.environ.get("BLENDEROBJ_THREADS"):
        return int(thread_count)
    affinity_core_count = os.process_cpu_count() or 1
    return min(affinity_core_count, math.ceil(cgroups.read_cpu_quota() or affinity_core_count))


def limit_library_threads() -> None:
    """Limit the libraries that this process has not yet loaded to `get_core_count()` threads.

    BLAS and OpenMP follow the CPU affinity mask, but not a container's CPU quota. A variable that the
    user has set is kept.
    """
    core_count = get_core_count()
    if core_count < (os.process_cpu_count() or 1):
        # MKL and OpenBLAS default to this variable, so one that the user has set applies to them too.
        os.environ.setdefault("OMP_NUM_THREADS", str(core_count))
        os.environ.setdefault("OPENCV_FOR_THREADS_NUM", str(core_count))


@cache
def _list_installed_gpus() -> list[str]:
    """Return the UUIDs of the GPUs that nvidia-smi reports."""
    if not shutil.which("nvidia-smi"):
        return []
    command = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    if "version mismatch" in process.stdout + process.stderr:
        raise UnavailableError(
            "nvidia-smi reports a version mismatch between the NVIDIA driver and the NVML library, "
            "so no GPU can be initialized. Reboot, or use --device cpu"
        )
    return process.stdout.split() if process.returncode == 0 else []


def list_visible_gpus() -> list[str]:
    """Return the visible NVIDIA GPUs as values for CUDA_VISIBLE_DEVICES, without loading CUDA."""
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible_devices is None:
        return _list_installed_gpus()
    gpu_ids = []
    for gpu_id in map(str.strip, visible_devices.split(",")):
        if not (gpu_id.isdigit() or gpu_id.startswith(("GPU-", "MIG-"))):
            break  # CUDA also stops at the first invalid entry, such as -1
        gpu_ids.append(gpu_id)
    return gpu_ids if gpu_ids and _list_installed_gpus() else []


def _has_non_nvidia_gpu() -> bool:
    """Return whether this machine is Apple silicon, or has an AMD GPU with an accessible /dev/kfd."""
    is_apple_silicon = (platform.system(), platform.machine()) == ("Darwin", "arm64")
    return is_apple_silicon or os.access("/dev/kfd", os.R_OK | os.W_OK)


def check_device(device: str, extra_devices: tuple[str, ...] = ("mps",)) -> None:
    """Raise a UsageError unless `device` is auto, cpu, cuda, cuda:N or one of `extra_devices`."""
    if not (re.fullmatch(r"auto|cpu|cuda(:\d+)?", device) or device in extra_devices):
        choices = ", ".join(["cpu", "cuda", "cuda:N", *extra_devices])
        raise UsageError(f"--device must be one of {choices}, not {device!r}")


def list_worker_gpus(device: str) -> list[str | None]:
    """Return the GPUs to distribute over the workers for `device`, or [] to use the CPU.

    An entry of None leaves CUDA_VISIBLE_DEVICES unchanged, so that the worker selects the GPU.
    """
    if device in MULTI_GPU_DEVICES and (gpu_ids := list_visible_gpus()):
        return [*gpu_ids]
    uses_cpu = device == "cpu" or (device == "auto" and not _has_non_nvidia_gpu())
    return [] if uses_cpu else [None]


def build_thread_and_malloc_environment(thread_count: int) -> dict[str, str]:
    """Return the environment variables that limit a worker's libraries to `thread_count` threads.

    The variables also raise glibc's malloc thresholds, so that freed frame buffers are reused.
    Mapping a new buffer for each frame takes longer than processing the frame.
    """
    malloc_variables = {
        "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
        "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
    }
    return dict.fromkeys(_THREAD_COUNT_VARIABLES, str(thread_count)) | malloc_variables


def build_worker_environments(worker_count: int, gpu_ids: list[str | None]) -> list[dict[str, str]]:
    """Return each worker's environment variables.

    The variables set the thread count, the malloc thresholds and CUDA_VISIBLE_DEVICES. The cores
    are divided equally among `worker_count` workers, and `gpu_ids` are assigned round-robin. An id
    of None lets the worker select a GPU, and an empty `gpu_ids` means that the workers use the CPU.
    """
    thread_environment = build_thread_and_malloc_environment(
        max(1, get_core_count() // worker_count)
    )
    assigned_gpu_ids = islice(cycle(gpu_ids or [None]), worker_count)
    return [
        thread_environment | ({"CUDA_VISIBLE_DEVICES": gpu_id} if gpu_id else {})
        for gpu_id in assigned_gpu_ids
    ]
