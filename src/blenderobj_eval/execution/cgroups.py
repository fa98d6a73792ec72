"""Read the CPU quota that Linux control groups impose on this process, as in a container.

The file formats are those of cgroups(7), proc_pid_mountinfo(5) and the kernel's documentation of
CFS bandwidth control.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_PROCESS_DIRECTORY = Path("/proc/self")
_V1_FILE_SYSTEM, _V2_FILE_SYSTEM = "cgroup", "cgroup2"
# Together, the files of a cgroup contain its quota and its period, in microseconds.
_QUOTA_FILE_NAMES_BY_FILE_SYSTEM = {
    _V1_FILE_SYSTEM: ("cpu.cfs_quota_us", "cpu.cfs_period_us"),
    _V2_FILE_SYSTEM: ("cpu.max",),
}
_UNLIMITED_QUOTAS = "-1", "max"


def _read_lines(path: Path) -> list[str]:
    """Return the lines of `path`, which may contain file names in any encoding."""
    return [os.fsdecode(line) for line in path.read_bytes().splitlines()]


def _unescape_mount_path(field: str) -> str:
    """Decode the octal escapes of whitespace and backslashes in a `field` of mountinfo."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _read_cgroup_paths() -> dict[str, PurePosixPath]:
    """Return this process's cgroups that can have a CPU quota, keyed by file system type."""
    paths_by_file_system = {}
    for line in _read_lines(_PROCESS_DIRECTORY / "cgroup"):
        _, controllers, cgroup_path = line.split(":", maxsplit=2)
        if not controllers:
            paths_by_file_system[_V2_FILE_SYSTEM] = PurePosixPath(cgroup_path)
        elif "cpu" in controllers.split(","):
            paths_by_file_system[_V1_FILE_SYSTEM] = PurePosixPath(cgroup_path)
    return paths_by_file_system


def _iter_cgroup_directories() -> Iterator[tuple[str, Path]]:
    """Yield the file system type and directory of this process's cgroups and of their ancestors."""
    paths_by_file_system = _read_cgroup_paths()
    for line in _read_lines(_PROCESS_DIRECTORY / "mountinfo"):
        mount_fields, _, file_system_fields = line.partition(" - ")
        file_system = file_system_fields.partition(" ")[0]
        cgroup_path = paths_by_file_system.get(file_system)
        if cgroup_path is None:
            continue
        # A container may mount only its own subtree, which starts at `mount_root`.
        mount_root, mount_point = map(_unescape_mount_path, mount_fields.split(" ")[3:5])
        if cgroup_path.is_relative_to(mount_root):
            relative_path = cgroup_path.relative_to(mount_root)
            if ".." not in relative_path.parts:  # else it is outside of the cgroup namespace
                for ancestor_path in (relative_path, *relative_path.parents):
                    yield file_system, Path(mount_point, ancestor_path)


def read_cpu_quota() -> float | None:
    """Return the smallest quota of this process's cgroups in CPUs, or None if there is no quota."""
    quotas_cpus = []
    with suppress(OSError):  # only Linux has these files
        for file_system, directory in _iter_cgroup_directories():
            with suppress(OSError):  # the cgroup doesn't have the cpu controller
                file_names = _QUOTA_FILE_NAMES_BY_FILE_SYSTEM[file_system]
                text = " ".join((directory / name).read_text() for name in file_names)
                quota_us, period_us = text.split()
                if quota_us not in _UNLIMITED_QUOTAS:
                    quotas_cpus.append(int(quota_us) / int(period_us))
    return min(quotas_cpus, default=None)
