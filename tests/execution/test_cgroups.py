"""Test the CPU quota of containers, with simulated /proc and cgroup files."""

import os
import subprocess
import sys

import pytest

from blenderobj_eval.execution import cgroups, devices

HOST_CORE_COUNT = 128


@pytest.fixture
def simulate_cgroup(tmp_path, monkeypatch):
    """A function that puts this process into a simulated cgroup on a host with 128 cores."""
    monkeypatch.setattr(cgroups, "_PROCESS_DIRECTORY", tmp_path)
    monkeypatch.setattr(os, "process_cpu_count", lambda: HOST_CORE_COUNT)
    monkeypatch.setattr(os, "environ", {})

    def write_files(version, cgroup_path, quotas_by_directory, mount_root="/"):
        """`quotas_by_directory` has quotas in CPUs, or None, by path under the mount point."""
        mount_point = tmp_path / "mount point"
        escaped_mount_point = str(mount_point).replace(" ", r"\040")
        membership, file_system = ("3:cpu,cpuacct", "cgroup") if version == 1 else ("0:", "cgroup2")
        (tmp_path / "cgroup").write_text(f"{membership}:{cgroup_path}\n4:cpuset:/other\n")
        (tmp_path / "mountinfo").write_bytes(
            b"20 1 8:1 / /caf\xe9 rw - ext4 /dev/sda1 rw\n"
            + f"30 20 0:26 {mount_root} {escaped_mount_point} ro shared:9 - {file_system} x rw\n".encode()
        )
        for relative_path, quota_cpus in quotas_by_directory.items():
            directory = mount_point / relative_path
            directory.mkdir(parents=True, exist_ok=True)
            quota_us = quota_cpus and round(quota_cpus * 50_000)
            if version == 1:
                (directory / "cpu.cfs_quota_us").write_text(f"{quota_us or -1}\n")
                (directory / "cpu.cfs_period_us").write_text("50000\n")
            else:
                (directory / "cpu.max").write_text(f"{quota_us or 'max'} 50000\n")

    return write_files


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("cgroup_path", "mount_root", "quotas_by_directory", "expected_core_count"),
    [
        pytest.param("/", "/", {".": 8}, 8, id="cgroup namespace"),
        pytest.param("/docker/a", "/docker/a", {".": 8}, 8, id="mounted subtree"),
        pytest.param("/docker/a/b", "/docker/a", {".": 8, "b": 4}, 4, id="child of subtree"),
        pytest.param("/pod/a:b", "/", {"pod": 8, "pod/a:b": None}, 8, id="quota of parent"),
        pytest.param("/pod/a/b", "/", {"pod": 8, "pod/a": 16}, 8, id="smallest quota"),
        pytest.param("/pod/a", "/", {"pod/a": None, "pod/b": 2}, 128, id="quota of sibling"),
        pytest.param("/other", "/docker/a", {".": 8}, 128, id="outside of mount"),
        pytest.param("/../other", "/", {".": 8}, 128, id="outside of namespace"),
        pytest.param("/", "/", {".": 2.5}, 3, id="fraction"),
        pytest.param("/", "/", {".": 0.1}, 1, id="less than one core"),
        pytest.param("/", "/", {".": 200}, 128, id="more than the affinity"),
    ],
)
def test_core_count_is_limited_by_cpu_quota(
    simulate_cgroup, version, cgroup_path, mount_root, quotas_by_directory, expected_core_count
):
    simulate_cgroup(version, cgroup_path, quotas_by_directory, mount_root)
    assert devices.get_core_count() == expected_core_count


def test_nothing_is_limited_without_cgroups(simulate_cgroup):
    devices.limit_library_threads()
    assert devices.get_core_count() == HOST_CORE_COUNT
    assert "OMP_NUM_THREADS" not in os.environ


def test_workers_divide_the_quota(simulate_cgroup):
    simulate_cgroup(2, "/", {".": 8})
    environments = devices.build_worker_environments(2, [])
    assert [environment["OMP_NUM_THREADS"] for environment in environments] == ["4", "4"]


def test_command_limits_its_own_library_threads_unless_user_has_set_them(simulate_cgroup, cli):
    simulate_cgroup(2, "/", {".": 8})
    os.environ["OPENCV_FOR_THREADS_NUM"] = "3"
    cli("validate", "--help")
    assert (os.environ["OMP_NUM_THREADS"], os.environ["OPENCV_FOR_THREADS_NUM"]) == ("8", "3")


def test_numpy_is_not_loaded_before_command_limits_its_threads():
    script = "import sys, tyro, blenderobj_eval.cli; assert 'numpy' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
