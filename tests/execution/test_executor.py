import errno
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from blenderobj_eval.errors import DataError, ItemError, UsageError
from blenderobj_eval.execution import devices, executor, ray_backend
from blenderobj_eval.execution.executor import ExecutionConfig, ResourceRequirements, Shard, Task
from blenderobj_eval.execution.task_cache import TaskCacheEntry
from blenderobj_eval.storage import atomic_io
from tests.execution.task_functions import (
    compute_square,
    get_gpu_and_thread_count,
    kill_worker_once,
    raise_disk_full_error,
)

SUBPROCESS_REQUIREMENTS = ResourceRequirements(use_subprocess=True)
THREAD_REQUIREMENTS = ResourceRequirements(use_threads=True)
LOCAL_BACKEND_PARAMETERS = [
    (1, ResourceRequirements()),
    (2, SUBPROCESS_REQUIREMENTS),
    (2, THREAD_REQUIREMENTS),
]


@pytest.mark.parametrize(("worker_count", "requirements"), LOCAL_BACKEND_PARAMETERS)
def test_run_tasks_collects_data_error_and_completes_remaining_tasks(worker_count, requirements):
    step_counts = []

    @contextmanager
    def record_progress(label, total_step_count):
        yield step_counts.append

    tasks = [
        Task(f"task {number}", partial(compute_square, number), step_count=2)
        for number in (3, -1, 4)
    ]
    config = ExecutionConfig(worker_count, progress=record_progress)
    task_results = executor.run_tasks("Squaring", tasks, config, requirements)
    assert task_results.outcomes == [9, ItemError("task -1", "negative"), 16]
    with pytest.raises(DataError, match="1 of 3 failed:\n  task -1: negative"):
        task_results.raise_on_error()
    assert sum(step_counts) == 6


@pytest.mark.parametrize(("worker_count", "requirements"), LOCAL_BACKEND_PARAMETERS)
def test_run_tasks_raises_enospc_instead_of_collecting_it_as_data_error(worker_count, requirements):
    tasks = [Task("a", raise_disk_full_error)] * 3
    with pytest.raises(OSError) as exception_info:
        executor.run_tasks("Writing", tasks, ExecutionConfig(worker_count), requirements)
    assert exception_info.value.errno == errno.ENOSPC


def test_prefetch_items_yields_preceding_items_before_raising_generator_error():
    def generate_items():
        yield from (0, None, [])
        raise DataError("fourth item", "is invalid")

    received_items = []
    with pytest.raises(DataError, match="is invalid"):
        received_items.extend(executor.prefetch_items(generate_items()))
    assert received_items == [0, None, []]


def test_crashed_worker_is_restarted_and_repeatedly_crashing_task_is_reported(tmp_path):
    tasks = [
        Task("once", partial(kill_worker_once, tmp_path / "died")),
        Task("always", partial(os._exit, signal.SIGSEGV)),
        Task("never", partial(compute_square, 2)),
    ]
    task_results = executor.run_tasks(
        "Working", tasks, ExecutionConfig(worker_count=2), SUBPROCESS_REQUIREMENTS
    )
    assert task_results.results == ["survived", 4]
    assert "always: the worker process crashed 3 times" in str(task_results.errors[0])


def test_cache_entry_is_valid_only_while_inputs_and_outputs_are_unchanged(tmp_path):
    computed_inputs = []
    output_path = tmp_path / "output"

    def run_cached_task(task_input):
        def write_output():
            computed_inputs.append(task_input)
            time.sleep(0.05)
            atomic_io.write_bytes(output_path, f"result {task_input}".encode())
            return task_input

        cache_entry = TaskCacheEntry.from_inputs(tmp_path, task_input, outputs=[output_path])
        tasks = [Task("a", write_output, cache_entry)]
        return executor.run_tasks(
            "Working", tasks, ExecutionConfig(worker_count=1)
        ).raise_on_error()

    with ThreadPoolExecutor(2) as pool:  # The threads simulate two concurrent commands.
        assert list(pool.map(run_cached_task, "aa")) == [["a"], ["a"]]
    assert computed_inputs == ["a"]

    unfinished_entry = TaskCacheEntry.from_inputs(tmp_path, "b", outputs=[output_path])
    with pytest.raises(ZeroDivisionError):
        unfinished_entry.get_or_compute(lambda: 1 / 0)
    partial_path = tmp_path / ".output.1234.partial"
    partial_path.write_text("res")
    assert run_cached_task("b") == run_cached_task("b") == ["b"]
    assert not partial_path.exists()

    atomic_io.write_bytes(output_path, b"RESULT b")
    run_cached_task("b")
    run_cached_task("a")  # the cache entry exists, but task "b" overwrote the output file
    assert computed_inputs == ["a", "b", "b", "a"]

    # This creates a new inode with equal content, as copying the directory would.
    atomic_io.write_bytes(output_path, b"result a")
    assert run_cached_task("a") == ["a"]
    assert len(computed_inputs) == 4


@given(st.integers(1, 60), st.integers(1, 9))
def test_shards_partition_the_scenes(scene_count, stride):
    scene_indices = range(scene_count)
    scene_indices_by_shard = [
        Shard(start, stride).select_scenes(scene_indices)
        for start in range(min(stride, scene_count))
    ]
    assert sorted(scene for shard in scene_indices_by_shard for scene in shard) == list(
        scene_indices
    )


def test_select_scenes_raises_if_shard_start_exceeds_last_scene_index():
    with pytest.raises(DataError, match="selects none of the 2 scenes"):
        Shard(start=2, stride=3).select_scenes("ab")


@pytest.mark.parametrize(
    ("visible_devices", "expected_gpu_ids"),
    [(None, ["GPU-a", "GPU-b"]), ("1, 0", ["1", "0"]), ("", []), ("0,-1,1", ["0"])],
)
def test_list_visible_gpus_parses_cuda_visible_devices_up_to_first_invalid_entry(
    monkeypatch, visible_devices, expected_gpu_ids
):
    monkeypatch.setattr(devices, "_list_installed_gpus", lambda: ["GPU-a", "GPU-b"])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible_devices is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    assert devices.list_visible_gpus() == expected_gpu_ids


def test_run_tasks_starts_one_worker_per_gpu_with_equal_thread_counts(monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "list_visible_gpus", lambda: ["5", "7"])
    monkeypatch.setattr(devices, "get_core_count", lambda: 6)
    tasks = [
        Task(str(index), partial(get_gpu_and_thread_count, tmp_path, worker_count=2))
        for index in range(4)
    ]
    requirements = ResourceRequirements("auto")
    task_results = executor.run_tasks("Working", tasks, ExecutionConfig(), requirements)
    assert set(task_results.raise_on_error()) == {"5 3", "7 3"}


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_cpu_affinity_limits_the_worker_count():
    original_affinity = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(original_affinity)})
    try:
        task_results = executor.run_tasks(
            "Working", [Task("a", os.getpid)] * 4, ExecutionConfig(worker_count=8)
        )
    finally:
        os.sched_setaffinity(0, original_affinity)
    assert set(task_results.raise_on_error()) == {os.getpid()}


def test_ray_resource_request_divides_node_cpus_and_gpus_among_workers():
    node_resources = [{"CPU": 64, "GPU": 8}, {"CPU": 16}]
    single_worker_requirements = ResourceRequirements("auto", workers_per_gpu=1, cpu_worker_count=1)
    shared_gpu_requirements = ResourceRequirements("auto", workers_per_gpu=8)
    assert ray_backend._compute_resource_request(node_resources, single_worker_requirements) == (
        8,
        1,
    )
    assert ray_backend._compute_resource_request(node_resources, shared_gpu_requirements) == (
        1,
        0.125,
    )
    assert ray_backend._compute_resource_request(
        node_resources[1:], single_worker_requirements
    ) == (16, 0)
    assert ray_backend._compute_resource_request(node_resources, ResourceRequirements()) == (1, 0)


def test_keyboard_interrupt_during_thread_start_leaves_no_task_running(monkeypatch):
    start_thread = threading.Thread.start
    task_start_event = threading.Event()
    completion_flags = []

    def start_thread_then_interrupt(thread):
        start_thread(thread)
        task_start_event.wait(10)
        raise KeyboardInterrupt

    def run_slow_task():
        task_start_event.set()
        time.sleep(0.05)
        completion_flags.append(True)

    monkeypatch.setattr(threading.Thread, "start", start_thread_then_interrupt)
    tasks = [Task("a", run_slow_task)] * 4
    with pytest.raises(KeyboardInterrupt):
        executor.run_tasks("Copying", tasks, ExecutionConfig(worker_count=2), THREAD_REQUIREMENTS)
    assert completion_flags == [True]


def test_ray_address_variable_that_would_start_a_cluster_is_rejected(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "local")
    with pytest.raises(UsageError, match=r"\$RAY_ADDRESS.*not 'local'"):
        ExecutionConfig(ray_address="auto")
