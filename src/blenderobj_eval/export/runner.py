"""Run the calls of an export whose outputs are missing, distributed over the visible GPUs.

`export` copies this file beside `run.sh`. The copy runs in the model's environment, so this module
uses only the standard library of Python 3.8.

Each call runs in a scratch copy of the export's layout, made of symlinks. An output is moved from
there to the export's output directory only when it is complete, so every file there is valid.
"""

from __future__ import annotations

import csv
import fcntl
import glob
import json
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

SCRATCH_DIRECTORY = ".unfinished"  # a subdirectory of the output directory, on the same file system
_REJECTED_DIRECTORY = ".rejected"
_EXPECTED_OUTPUTS_FILE = "awaited.json"
_MAX_CONSECUTIVE_FAILURES = 3  # the pending calls are canceled when this count is reached
_POLL_INTERVAL_S = 0.05
_OUTPUT_COLLECTION_INTERVAL_S = 2.0
_TERMINATE_TIMEOUT_S = 10.0
_GPU_QUERY_TIMEOUT_S = 60
_MAX_CSV_FIELD_CHARACTERS = 1 << 30
_SAMPLE_TABLE_ANCESTOR_BOXES = (b"moov", b"trak", b"mdia", b"minf", b"stbl")


@dataclass(frozen=True)
class Call:
    """A single call of the model's script. The field names are keys of calls.json."""

    folder: str  # the working directory, inside the input directory
    commands: list[list[str]]  # each is a script path, relative to the checkout, and its arguments
    outputs: list[str]  # the paths of the outputs, relative to the output directory
    table: str | None  # a CSV file with one row per output
    written_as: str | None  # a glob of the file name under which the script writes an output
    rows: tuple[int, ...] = ()  # the indices of the outputs to generate


@dataclass(frozen=True)
class CallPlan:
    """The content of calls.json. The field names are its keys."""

    script: str  # the inference script's path, relative to the checkout
    weights: str  # the weights directory, relative to the checkout
    inputs: str  # the input directory's name
    outputs: str  # the output directory's name
    frames: int  # the frame count of each output
    calls: list[Call]


def _iter_mp4_boxes(
    file: IO[bytes], start_offset: int, end_offset: int
) -> Iterator[tuple[bytes, int, int]]:
    """Yield the type, payload offset and end offset of each MP4 box in a byte range of `file`.

    The range starts at `start_offset` and excludes `end_offset`. Nested boxes are not yielded.
    """
    while start_offset < end_offset:
        file.seek(start_offset)
        box_size, box_type = struct.unpack(">I4s", file.read(8))
        if box_size == 1:  # a 64-bit size follows
            (box_size,) = struct.unpack(">Q", file.read(8))
        if not file.tell() <= start_offset + box_size <= end_offset:
            raise ValueError(
                f"the MP4 box at offset {start_offset} has the invalid size {box_size}"
            )
        yield box_type, file.tell(), start_offset + box_size
        start_offset += box_size


def _iter_sample_counts(file: IO[bytes], start_offset: int, end_offset: int) -> Iterator[int]:
    """Yield the sample count of each MP4 track in `file` between `start_offset` and `end_offset`."""
    for box_type, payload_start, payload_end in _iter_mp4_boxes(file, start_offset, end_offset):
        if box_type in _SAMPLE_TABLE_ANCESTOR_BOXES:
            yield from _iter_sample_counts(file, payload_start, payload_end)
        elif box_type == b"stsz":
            file.seek(payload_start + 8)  # skip the version, flags and sample_size fields
            yield struct.unpack(">I", file.read(4))[0]


def is_complete_mp4(path: Path, frame_count: int) -> bool:
    """Return whether `path` is an untruncated mp4 with a track of `frame_count` frames.

    The frames are counted because FFmpeg finalizes its file even if its producer is killed.
    """
    with suppress(OSError, ValueError, struct.error, RecursionError), open(path, "rb") as file:
        return frame_count in list(_iter_sample_counts(file, 0, os.fstat(file.fileno()).st_size))
    return False


def _is_valid_output(path: Path, frame_count: int) -> bool:
    """Return whether `path` is an mp4 of `frame_count` frames, or a non-empty file of another type."""
    if path.suffix == ".mp4":
        return is_complete_mp4(path, frame_count)
    return path.is_file() and path.stat().st_size > 0


def list_visible_gpus() -> list[str | None]:
    """Return one GPU id per worker, from CUDA_VISIBLE_DEVICES or else from nvidia-smi.

    With fewer than two GPUs, return [None]: one worker, which inherits CUDA_VISIBLE_DEVICES.
    """
    if (visible_devices := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        gpu_ids = [gpu_id.strip() for gpu_id in visible_devices.split(",") if gpu_id.strip()]
    else:
        gpu_ids = []
        with suppress(OSError, subprocess.SubprocessError):
            lines = subprocess.check_output(
                ["nvidia-smi", "-L"], text=True, timeout=_GPU_QUERY_TIMEOUT_S
            ).split("\n")
            gpu_count = sum(line.startswith("GPU ") for line in lines)
            gpu_ids = [str(index) for index in range(gpu_count)]
    return [*gpu_ids] if len(gpu_ids) > 1 else [None]


def _find_free_port() -> int:
    with socket.socket() as probe_socket:
        probe_socket.bind(("127.0.0.1", 0))
        return int(probe_socket.getsockname()[1])


def _symlink_entries(
    source_directory: Path, link_directory: Path, excluded_path_parts: tuple[str, ...]
) -> None:
    """Create `link_directory` with a symlink to each entry of `source_directory`.

    The file at the relative path `excluded_path_parts` is omitted, and its parent directories are
    created instead of linked.
    """
    link_directory.mkdir(parents=True)
    for entry in source_directory.iterdir():
        if (entry.name,) != excluded_path_parts[:1]:
            (link_directory / entry.name).symlink_to(entry)
        elif excluded_path_parts[1:]:
            _symlink_entries(entry, link_directory / entry.name, excluded_path_parts[1:])


def _copy_csv_rows(source_path: Path, destination_path: Path, row_indices: tuple[int, ...]) -> None:
    """Copy the CSV header and the rows at `row_indices` from `source_path` to `destination_path`."""
    csv.field_size_limit(_MAX_CSV_FIELD_CHARACTERS)
    with open(source_path, newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    with open(destination_path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *(rows[index] for index in row_indices)])


def _move_file(source_path: Path, destination_path: Path) -> None:
    destination_path.parent.mkdir(parents=True, exist_ok=True)
    os.replace(source_path, destination_path)


@dataclass
class ActiveCall:
    """A call in progress.

    `process` is the process of the most recently started command, or None if no command has
    started.
    """

    call: Call
    scratch_directory: Path
    pending_commands: deque[list[str]]
    process: subprocess.Popen[bytes] | None = None


class Runner:
    """A scheduler that runs one call at a time on each GPU, and collects the outputs."""

    def __init__(
        self,
        export_directory: Path,
        plan: CallPlan,
        checkout_directory: Path,
        extra_arguments: list[str],
        lock_descriptor: int,
    ):
        self.export_directory = export_directory
        self.output_directory = export_directory / plan.outputs
        self.plan = plan
        self.checkout_directory = checkout_directory
        self.extra_arguments = extra_arguments
        self.lock_descriptor = lock_descriptor
        self.active_calls_by_gpu: dict[str | None, ActiveCall] = {}
        self.consecutive_failure_count = 0
        self.received_signal = 0  # the signal number, or 0 if none was received

    def handle_signal(self, signal_number: int, frame: object) -> None:
        """Record `signal_number`, which makes `run_calls` stop."""
        self.received_signal = signal_number

    def find_missing_output_indices(self, call: Call) -> tuple[int, ...]:
        """Return the indices of the `call.outputs` that are absent or invalid."""
        return tuple(
            output_index
            for output_index, relative_path in enumerate(call.outputs)
            if not _is_valid_output(self.output_directory / relative_path, self.plan.frames)
        )

    def _iter_pending_calls(self, worker_count: int) -> Iterator[Call]:
        """Yield the calls that have missing outputs.

        A call with a table is split by rows into at most `worker_count` calls, so that each GPU
        loads the weights only once per table.
        """
        for call in self.plan.calls:
            missing_row_indices = self.find_missing_output_indices(call)
            if missing_row_indices and call.table:
                for worker_index in range(min(worker_count, len(missing_row_indices))):
                    yield replace(call, rows=missing_row_indices[worker_index::worker_count])
            elif missing_row_indices:
                yield replace(call, rows=tuple(range(len(call.outputs))))

    def _prepare_call(self, call: Call) -> ActiveCall:
        """Create the scratch directory of `call`, with its inputs, weights and expected outputs."""
        (self.output_directory / SCRATCH_DIRECTORY).mkdir(parents=True, exist_ok=True)
        scratch_directory = Path(tempfile.mkdtemp(dir=self.output_directory / SCRATCH_DIRECTORY))
        input_directory = self.export_directory / self.plan.inputs / call.folder
        working_directory = scratch_directory / self.plan.inputs / call.folder
        _symlink_entries(input_directory, working_directory, Path(call.table or "").parts)
        if call.table:
            _copy_csv_rows(input_directory / call.table, working_directory / call.table, call.rows)
        if self.plan.weights:
            weights_link = working_directory / self.plan.weights
            weights_link.parent.mkdir(parents=True, exist_ok=True)
            weights_link.symlink_to(self.checkout_directory / self.plan.weights)
        glob_by_output_path = {}  # each value is a glob of the file name that the script writes
        for shard_row_index, relative_path in enumerate(
            call.outputs[row_index] for row_index in call.rows
        ):
            scratch_output_path = scratch_directory / self.plan.outputs / relative_path
            scratch_output_path.parent.mkdir(parents=True, exist_ok=True)
            if call.written_as:
                glob_by_output_path[relative_path] = call.written_as.replace(
                    "{row}", str(shard_row_index)
                )
            else:
                glob_by_output_path[relative_path] = glob.escape(Path(relative_path).name)
        expected_outputs = {"outputs": glob_by_output_path, "in_turn": bool(call.table)}
        (scratch_directory / _EXPECTED_OUTPUTS_FILE).write_text(json.dumps(expected_outputs))
        *setup_commands, model_command = call.commands
        commands = deque([*setup_commands, [*model_command, *self.extra_arguments]])
        return ActiveCall(call, scratch_directory, commands)

    def _start_next_command(self, active_call: ActiveCall, gpu_id: str | None) -> None:
        """Start the next pending command of `active_call` in its scratch directory, on `gpu_id`.

        If `gpu_id` is None, the command inherits CUDA_VISIBLE_DEVICES.
        """
        script, *arguments = active_call.pending_commands.popleft()
        import_paths = filter(None, [str(self.checkout_directory), os.environ.get("PYTHONPATH")])
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(import_paths)}
        if gpu_id is not None:
            # Under Slurm, Lightning derives its default MASTER_PORT from the job id, so
            # concurrent calls of one job would bind the same port.
            environment.update(CUDA_VISIBLE_DEVICES=gpu_id, MASTER_PORT=str(_find_free_port()))
        encoded_arguments = (argument.encode(errors="surrogateescape") for argument in arguments)
        active_call.process = subprocess.Popen(
            [sys.executable, self.checkout_directory / script, *encoded_arguments],
            cwd=active_call.scratch_directory / self.plan.inputs / active_call.call.folder,
            env=environment,
            pass_fds=[self.lock_descriptor],  # the lock stays held if the child outlives the runner
        )

    def _collect_outputs(self, scratch_directory: Path, has_succeeded: bool = False) -> None:
        """Move the complete outputs from `scratch_directory` to the output directory.

        `has_succeeded` is True if the call has exited with status 0. Every valid output is then
        moved, and every invalid one is moved to `_REJECTED_DIRECTORY`. Otherwise the script may
        still be writing, so only complete mp4 files are moved, and only if the call has a table.
        """
        try:
            expected_outputs = json.loads((scratch_directory / _EXPECTED_OUTPUTS_FILE).read_text())
        except (OSError, ValueError):  # the call was killed before its script started
            return
        scratch_output_directory = scratch_directory / self.plan.outputs
        for relative_path, pattern in expected_outputs["outputs"].items():
            if not (
                has_succeeded or (expected_outputs["in_turn"] and relative_path.endswith(".mp4"))
            ):
                continue
            written_path = min(
                (scratch_output_directory / relative_path).parent.glob(pattern), default=None
            )
            if written_path is None:
                continue
            output_path = self.output_directory / relative_path
            rejected_path = self.output_directory / _REJECTED_DIRECTORY / relative_path
            if _is_valid_output(written_path, self.plan.frames):
                if output_path.is_file() and not _is_valid_output(output_path, self.plan.frames):
                    _move_file(output_path, rejected_path)  # the user may have edited this file
                    _log_message(f"moved the invalid output {relative_path} to {rejected_path}")
                _move_file(written_path, output_path)
            elif has_succeeded:
                _move_file(written_path, rejected_path)
                if written_path.suffix == ".mp4":
                    expected_description = f"a complete mp4 of {self.plan.frames} frames"
                else:
                    expected_description = "a non-empty regular file"
                _log_message(f"rejected {rejected_path}: expected {expected_description}")

    def _finalize_scratch_directory(
        self, scratch_directory: Path, has_succeeded: bool = False
    ) -> None:
        """Collect the outputs in `scratch_directory`, and delete that directory.

        If `has_succeeded` is True, any additional output files of the model are kept too.
        """
        self._collect_outputs(scratch_directory, has_succeeded)
        if has_succeeded:  # keep any other files that the model wrote
            scratch_output_directory = scratch_directory / self.plan.outputs
            for path in sorted(scratch_output_directory.rglob("*")):
                if path.is_file():
                    _move_file(
                        path, self.output_directory / path.relative_to(scratch_output_directory)
                    )
        shutil.rmtree(scratch_directory, ignore_errors=True)

    def _finish_call(self, active_call: ActiveCall, exit_status: int) -> None:
        """Collect the outputs of `active_call`, update the failure count and log any failure."""
        has_succeeded = exit_status == 0 and not self.received_signal
        self._finalize_scratch_directory(active_call.scratch_directory, has_succeeded)
        call = active_call.call
        failed_row_indices = sorted(set(self.find_missing_output_indices(call)) & set(call.rows))
        self.consecutive_failure_count = (
            self.consecutive_failure_count + 1 if failed_row_indices else 0
        )
        if failed_row_indices and not self.received_signal:
            output_path = f"{self.plan.outputs}/{call.outputs[failed_row_indices[0]]}"
            _log_message(
                f"the call in {self.plan.inputs}/{call.folder} exited with status {exit_status}, "
                f"without a complete {output_path} of {self.plan.frames} frames"
            )

    def _advance_active_calls(self) -> None:
        """Poll the active calls, and advance each call that has no running process.

        A call is finished if its command failed or was its last one. Otherwise its next command is
        started.
        """
        for gpu_id, active_call in list(self.active_calls_by_gpu.items()):
            exit_status = active_call.process.poll() if active_call.process else 0
            if exit_status is None:
                continue
            if exit_status == 0 and active_call.pending_commands:
                self._start_next_command(active_call, gpu_id)
            else:
                self._finish_call(self.active_calls_by_gpu.pop(gpu_id), exit_status)

    def _terminate_active_calls(self) -> None:
        """Terminate the running processes, and collect their complete outputs.

        A process that has not exited after `_TERMINATE_TIMEOUT_S` is killed.
        """
        processes = [
            active_call.process
            for active_call in self.active_calls_by_gpu.values()
            if active_call.process
        ]
        for process in processes:
            process.terminate()
        for process in processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_TERMINATE_TIMEOUT_S)
            process.kill()
            process.wait()
        self._finalize_all_scratch_directories()

    def _finalize_all_scratch_directories(self) -> None:
        """Delete all scratch directories, after collecting the complete outputs in them."""
        for scratch_directory in sorted((self.output_directory / SCRATCH_DIRECTORY).glob("*")):
            self._finalize_scratch_directory(scratch_directory)
        shutil.rmtree(self.output_directory / SCRATCH_DIRECTORY, ignore_errors=True)

    def run_calls(self, gpu_ids: list[str | None]) -> None:
        """Run the pending calls, one at a time on each of `gpu_ids`.

        No further call is started after `_MAX_CONSECUTIVE_FAILURES` consecutive failures. The
        running calls are terminated if a signal is received.
        """
        self._finalize_all_scratch_directories()
        pending_calls = deque(self._iter_pending_calls(len(gpu_ids)))
        last_collection_time_s = time.monotonic()
        try:
            while (pending_calls or self.active_calls_by_gpu) and not self.received_signal:
                for gpu_id in gpu_ids:
                    if pending_calls and gpu_id not in self.active_calls_by_gpu:
                        self.active_calls_by_gpu[gpu_id] = self._prepare_call(
                            pending_calls.popleft()
                        )
                self._advance_active_calls()
                if self.consecutive_failure_count >= _MAX_CONSECUTIVE_FAILURES:
                    pending_calls.clear()
                if time.monotonic() - last_collection_time_s > _OUTPUT_COLLECTION_INTERVAL_S:
                    last_collection_time_s = time.monotonic()
                    for active_call in self.active_calls_by_gpu.values():
                        self._collect_outputs(active_call.scratch_directory)
                time.sleep(_POLL_INTERVAL_S)
        finally:
            self._terminate_active_calls()


def _log_message(message: str) -> None:
    print(f"run.sh: {message}", file=sys.stderr, flush=True)


def _acquire_export_lock(export_directory: Path) -> int:
    """Return the descriptor of the export's lock file, or exit if another process has the lock."""
    descriptor = os.open(export_directory / ".run.lock", os.O_RDWR | os.O_CREAT, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        sys.exit(
            f"run.sh: {export_directory} is locked by another run.sh; "
            "wait for that process to exit, or export a separate shard for each machine"
        )
    except OSError:  # some clusters' file systems have no locks
        pass
    return descriptor


def main(calls_path: str, checkout_argument: str = "", *extra_arguments: str) -> int:
    """Run the calls in the file `calls_path`, and return the exit status.

    `checkout_argument` is the path of the model's checkout. `extra_arguments` are appended to each
    command line of the inference script.
    """
    export_directory = Path(calls_path).resolve().parent
    document = json.loads(Path(calls_path).read_bytes())
    calls = [Call(**call) for call in document["calls"]]
    plan = CallPlan(**{**document, "calls": calls})
    if not (checkout_argument and Path(checkout_argument, plan.script).is_file()):
        if checkout_argument:
            _log_message(f"{Path(checkout_argument, plan.script)}: no such file")
        _log_message(
            f"usage: bash run.sh CHECKOUT [OPTIONS], where CHECKOUT contains {plan.script}"
        )
        return 2
    checkout_directory = Path(os.path.abspath(checkout_argument))
    lock_descriptor = _acquire_export_lock(export_directory)
    runner = Runner(
        export_directory, plan, checkout_directory, list(extra_arguments), lock_descriptor
    )
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signal_number) != signal.SIG_IGN:  # nohup ignores SIGHUP
            signal.signal(signal_number, runner.handle_signal)
    runner.run_calls(list_visible_gpus())
    output_count = sum(len(call.outputs) for call in plan.calls)
    missing_output_count = sum(len(runner.find_missing_output_indices(call)) for call in plan.calls)
    summary = f"{output_count - missing_output_count} of {output_count} outputs are complete"
    if missing_output_count:
        summary += "; fix any failed call above, and rerun run.sh to resume"
    _log_message(summary)
    return 128 + runner.received_signal if runner.received_signal else int(missing_output_count > 0)


if __name__ == "__main__":
    try:
        sys.exit(main(*sys.argv[1:]))
    except OSError as error:
        sys.exit(f"run.sh: {error}")
