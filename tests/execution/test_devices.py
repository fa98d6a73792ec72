"""Test worker counts, device messages and device errors, with simulated GPUs."""

import os
from functools import partial
from types import SimpleNamespace

import pytest

from blenderobj_eval.errors import UnavailableError
from blenderobj_eval.execution import devices, executor, local_backend
from blenderobj_eval.execution.executor import ExecutionConfig, ResourceRequirements, Task
from blenderobj_eval.networks.device import select_device
from blenderobj_eval.render.blender.device import select_gpus


def run_and_capture_messages(function, requirements=ResourceRequirements(), task_count=1):
    """Run `function` as `task_count` tasks, and return the first result and the user messages."""
    messages = []
    tasks, config = [Task("", function)] * task_count, ExecutionConfig(notify=messages.append)
    results = executor.run_tasks("", tasks, config, requirements).raise_on_error()
    return results[0], messages


@pytest.mark.parametrize(
    ("device", "nvidia_gpu_ids", "has_non_nvidia_gpu", "expected_worker_count", "expected_gpu_ids"),
    [
        ("auto", ["0", "1"], False, 16, {"0", "1"}),
        ("cuda:0", ["0", "1"], False, 8, {None}),
        ("auto", [], True, 8, {None}),
        ("mps", [], True, 8, {None}),
        ("cpu", ["0"], True, 208, {None}),
        ("auto", [], False, 208, {None}),
    ],
)
def test_run_tasks_derives_worker_count_from_gpu_count_or_else_core_count(
    monkeypatch, device, nvidia_gpu_ids, has_non_nvidia_gpu, expected_worker_count, expected_gpu_ids
):
    worker_environments = []

    def record_environments(tasks, environments, on_event):
        worker_environments.extend(environments)
        return (task.run(on_event) for task in tasks)

    monkeypatch.setattr(devices, "get_core_count", lambda: 208)
    monkeypatch.setattr(devices, "list_visible_gpus", lambda: nvidia_gpu_ids)
    monkeypatch.setattr(devices, "_has_non_nvidia_gpu", lambda: has_non_nvidia_gpu)
    monkeypatch.setattr(local_backend, "run_in_processes", record_environments)
    run_and_capture_messages(int, ResourceRequirements(device, workers_per_gpu=8), task_count=300)
    assert len(worker_environments) == expected_worker_count
    assigned_gpu_ids = {
        environment.get("CUDA_VISIBLE_DEVICES") for environment in worker_environments
    }
    assert assigned_gpu_ids == expected_gpu_ids


def test_message_from_several_workers_is_printed_once():
    send_message = partial(executor.notify_user, "message")
    requirements = ResourceRequirements(use_subprocess=True)
    _, messages = run_and_capture_messages(send_message, requirements, task_count=4)
    assert messages == ["message"]


def test_list_worker_gpus_raises_on_driver_version_mismatch_unless_device_is_cpu(
    monkeypatch, tmp_path
):
    fake_nvidia_smi_path = tmp_path / "nvidia-smi"
    fake_nvidia_smi_path.write_text(
        "#!/bin/sh\necho 'Failed to initialize NVML: Driver/library version mismatch'\nexit 18"
    )
    fake_nvidia_smi_path.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(devices, "_list_installed_gpus", devices._list_installed_gpus.__wrapped__)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.list_visible_gpus() == []
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert devices.list_worker_gpus("cpu") == []
    with pytest.raises(
        UnavailableError, match="version mismatch between the NVIDIA driver and the NVML library"
    ):
        devices.list_worker_gpus("auto")


def test_select_device_reports_device_and_raises_on_cuda_failure_without_cpu_fallback(monkeypatch):
    torch = pytest.importorskip("torch")

    def raise_driver_error():
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setattr(devices, "list_visible_gpus", lambda: ["0"])
    monkeypatch.setattr(torch.cuda, "init", raise_driver_error)
    with pytest.raises(UnavailableError, match=r"driver on your system is too old.*--device cpu"):
        select_device("auto")
    device, messages = run_and_capture_messages(partial(select_device, "cpu"))
    assert device == torch.device("cpu")
    assert messages == ["networks run on the CPU"]

    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "H100")
    device, messages = run_and_capture_messages(partial(select_device, "auto"))
    assert device == torch.device("cuda")
    assert messages == ["networks run on cuda (H100)"]
    with pytest.raises(UnavailableError, match="finds 1 GPU"):
        select_device("cuda:1")


class FakeCyclesPreferences:
    """A fake of the Cycles add-on preferences.

    `gpu_counts_by_backend` maps each backend name to its number of GPUs. The device list of a
    backend contains its GPUs, followed by the CPU.
    """

    def __init__(self, **gpu_counts_by_backend):
        cpu_device = SimpleNamespace(type="CPU", name="CPU", use=True)
        self.devices_by_backend = {}
        for backend, gpu_count in gpu_counts_by_backend.items():
            gpu_names = [f"{backend} {index}" for index in range(gpu_count)]
            gpu_devices = [
                SimpleNamespace(type=backend, name=name, use=True, meets_driver_requirement=True)
                for name in gpu_names
            ]
            self.devices_by_backend[backend] = [*gpu_devices, cpu_device]

    def get_device_types(self, context):
        return [(backend,) for backend in ("NONE", "CUDA", "OPTIX", "HIP", "ONEAPI")]

    def get_devices_for_type(self, backend):
        return self.devices_by_backend.get(backend, [])


@pytest.mark.parametrize(
    ("device", "gpu_counts_by_backend", "expected_backend", "expected_device_names"),
    [
        ("auto", {"CUDA": 2, "OPTIX": 2}, "OPTIX", ["OPTIX 0", "OPTIX 1"]),
        ("cuda:1", {"CUDA": 2}, "CUDA", ["CUDA 1"]),
        ("auto", {"HIP": 1}, "HIP", ["HIP 0"]),
        ("oneapi", {"CUDA": 1, "ONEAPI": 1}, "ONEAPI", ["ONEAPI 0"]),
        ("auto", {}, "CPU", []),
    ],
)
def test_select_gpus_enables_requested_cycles_devices_and_reports_backend(
    monkeypatch, device, gpu_counts_by_backend, expected_backend, expected_device_names
):
    monkeypatch.setattr(devices, "list_visible_gpus", list)
    preferences = FakeCyclesPreferences(**gpu_counts_by_backend)
    backend, (message,) = run_and_capture_messages(partial(select_gpus, preferences, None, device))
    assert backend == expected_backend and backend in message
    assert ("compiled" in message) == bool(expected_device_names)
    enabled_device_names = [
        cycles_device.name
        for cycles_device in preferences.get_devices_for_type(backend)
        if cycles_device.use
    ]
    assert enabled_device_names == expected_device_names


def create_preferences_with_old_drivers(old_gpu_names, **gpu_counts_by_backend):
    preferences = FakeCyclesPreferences(**gpu_counts_by_backend)
    for cycles_devices in preferences.devices_by_backend.values():
        for cycles_device in cycles_devices:
            cycles_device.meets_driver_requirement = cycles_device.name not in old_gpu_names
    return preferences


@pytest.mark.parametrize(
    ("old_gpu_names", "expected_backend", "expected_message"),
    [
        (["OPTIX 0"], "OPTIX", "with OPTIX on OPTIX 1"),
        (["OPTIX 0", "OPTIX 1"], "HIP", "with HIP on HIP 0"),
        (["OPTIX 0", "OPTIX 1", "HIP 0"], "CPU", "CPU, because the driver of OPTIX 0 is too old"),
    ],
)
def test_select_gpus_never_reports_a_gpu_with_an_old_driver(
    monkeypatch, old_gpu_names, expected_backend, expected_message
):
    monkeypatch.setattr(devices, "list_visible_gpus", list)
    preferences = create_preferences_with_old_drivers(old_gpu_names, OPTIX=2, HIP=1)
    backend, (message,) = run_and_capture_messages(partial(select_gpus, preferences, None, "auto"))
    assert backend == expected_backend and expected_message in message


@pytest.mark.parametrize("device", ["auto", "cuda", "cuda:0"])
def test_select_gpus_raises_if_nvidia_driver_is_too_old(monkeypatch, device):
    monkeypatch.setattr(devices, "list_visible_gpus", lambda: ["0"])
    preferences = create_preferences_with_old_drivers(["OPTIX 0", "CUDA 0"], OPTIX=1, CUDA=1)
    with pytest.raises(UnavailableError, match=r"OPTIX 0 is too old.*580 or newer.*--device cpu"):
        select_gpus(preferences, None, device)


@pytest.mark.parametrize(
    ("device", "gpu_counts_by_backend"),
    [("auto", {"ONEAPI": 1}), ("cuda:2", {"CUDA": 2}), ("metal", {})],
)
def test_select_gpus_raises_if_cycles_lacks_requested_gpu(
    monkeypatch, device, gpu_counts_by_backend
):
    monkeypatch.setattr(devices, "list_visible_gpus", lambda: ["0"])
    with pytest.raises(UnavailableError, match="--device cpu"):
        select_gpus(FakeCyclesPreferences(**gpu_counts_by_backend), None, device)
