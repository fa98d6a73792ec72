"""Test on a private two-node Ray cluster on loopback, without dashboard or usage statistics."""

import importlib.util
import os
import platform
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from blenderobj_eval import open_dataset
from blenderobj_eval.dataset.raw import find_raw_scenes
from blenderobj_eval.score.baselines import write_baseline
from tests.killing import hash_directory_files, start_cli, wait_until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the ray extra"),
]

_CLUSTER_SCRIPT = """
import sys
from ray._private.node import Node
from ray.cluster_utils import Cluster
# Even with the dashboard and statistics off, this process would query the cloud metadata addresses.
assert callable(Node.start_api_server)
Node.start_api_server = lambda *arguments, **options: None
node = dict(num_cpus=1, num_gpus=0, node_ip_address="127.0.0.1", object_store_memory=100 << 20)
cluster = Cluster(initialize_head=True, head_node_args=dict(node, include_dashboard=False))
cluster.add_node(**node)
print(cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""

# The arguments are the cluster's address, and the Python version that this process reports to Ray.
_CLIENT_SCRIPT = """
import sys
import ray._private.utils
from blenderobj_eval.errors import UnavailableError
from blenderobj_eval.execution.executor import ExecutionConfig
ray._private.utils.compute_version_info = lambda: (ray.__version__, sys.argv[2])
try:
    ExecutionConfig(ray_address=sys.argv[1]).has_gpus()
except UnavailableError as error:
    print(error)
assert not ray.is_initialized()
"""


@pytest.fixture(scope="module")
def cluster():
    """A tuple of the test cluster's address and the `psutil.Process` that started the cluster."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        monkeypatch.setenv("RAY_AUTH_TOKEN", "a" * 64)  # Ray would otherwise write one to ~/.ray
        monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Ray then uses only loopback
        with subprocess.Popen(
            [sys.executable, "-c", _CLUSTER_SCRIPT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as process:
            address = next(line for line in process.stdout if line.startswith("127.0.0.1:")).strip()
            yield address, psutil.Process(process.pid)


def run_command_on_ray(cluster, *arguments, kill_worker=False):
    """Run `blenderobj *arguments` on `cluster`, and assert that it succeeds.

    If `kill_worker` is true, one Ray worker is killed while it runs a task.
    """
    address, cluster_process = cluster
    process = start_cli(*arguments, "--ray", address)

    def try_to_kill_busy_worker():
        assert process.poll() is None, process.communicate()[1].decode()
        for child_process in cluster_process.children(recursive=True):
            with suppress(psutil.Error):
                if " ".join(child_process.cmdline()).startswith("ray::_run_remote_task"):
                    child_process.kill()
                    return True
        return False

    if kill_worker:
        wait_until(try_to_kill_busy_worker, "a worker is busy")
    stderr = process.communicate(timeout=600)[1].decode()
    assert process.returncode == 0, stderr


def get_connection_error(cluster, environment, python_version=platform.python_version()):
    """Connect to `cluster` from a process with `environment`, and return the error message."""
    command = [sys.executable, "-c", _CLIENT_SCRIPT, cluster[0], python_version]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert process.returncode == 0 and "Traceback" not in process.stderr, process.stderr
    return process.stdout


@pytest.mark.parametrize(
    "variables",
    [{}, {"RAY_AUTH_TOKEN": "b" * 64}, {"RAY_AUTH_MODE": "disabled"}],
    ids=["no token", "wrong token", "authentication disabled"],
)
def test_authentication_error_explains_how_to_get_the_token(cluster, tmp_path, variables):
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("RAY_AUTH_")
    }
    message = get_connection_error(cluster, environment | {"HOME": str(tmp_path)} | variables)
    assert f"can't authenticate to the Ray cluster at '{cluster[0]}'" in message
    assert "`ray get-auth-token` on the head node" in message


def test_python_version_mismatch_error_names_both_versions(cluster):
    message = get_connection_error(cluster, os.environ, python_version="3.12.1")
    assert f"Python: {platform.python_version()}" in message and "Python: 3.12.1" in message
    assert "Use the same versions of Python and Ray" in message


def test_select_pairs_and_score_on_ray_match_local_output_after_worker_is_killed(
    cli, cluster, raw_root, dataset_root, tmp_path, monkeypatch
):
    write_baseline(open_dataset(dataset_root), "retime", tmp_path / "run")
    metric_arguments = "--metrics", "psnr", "ssim", "regions", "time", "camera"
    for backend in ("local", "ray"):
        monkeypatch.setenv("BLENDEROBJ_CACHE", str(tmp_path / f"{backend}-cache"))
        output_directory = tmp_path / backend
        for arguments in (
            ("select-pairs", raw_root, "--report", output_directory / "report.json"),
            (
                "score",
                dataset_root,
                tmp_path / "run",
                "--out",
                output_directory / "results",
                *metric_arguments,
            ),
        ):
            if backend == "ray":
                run_command_on_ray(cluster, *arguments, kill_worker=True)
            else:
                cli(*arguments)
        cli(
            "rank-pairs",
            "--reports",
            output_directory / "report.json",
            "--out",
            output_directory / "selection.json",
        )
    assert hash_directory_files(tmp_path / "ray") == hash_directory_files(tmp_path / "local")


@pytest.mark.render
def test_render_and_convert_on_ray_produce_dataset_with_21_cases(cluster, tmp_path):
    options = "--scenes", 1, "--size", "32x20", "--frames", 9, "--quality", "draft"
    run_command_on_ray(cluster, "render", tmp_path / "raw", *options)
    run_command_on_ray(cluster, "convert", tmp_path / "raw", "--output-root", tmp_path / "dataset")
    assert len(open_dataset(tmp_path / "dataset")) == 21
    assert len(find_raw_scenes(tmp_path / "raw")) == 1
