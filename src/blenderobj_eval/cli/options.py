"""Define the arguments that several commands share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from tyro.conf import arg

from ..arguments import describe_option
from ..execution.executor import ExecutionConfig, Shard
from . import console

RawDirectory = Annotated[Path, arg(metavar="RAW", help="The directory of raw renders.")]
DatasetRoot = Annotated[Path, arg(metavar="DIR", help="The dataset's root directory.")]
# --help lists these options with the command's parameters, without a separate heading.
type Ungrouped[Options] = Annotated[Options, arg(name="")]
SceneCount = Annotated[int | None, describe_option("N", "all", "The maximum number of scenes.")]


@dataclass(frozen=True)
class ExecutionArguments:
    """The local worker processes, or a Ray cluster."""

    workers: Annotated[int | None, describe_option("N", "all cores")] = None
    """The number of worker processes."""
    ray: Annotated[str | None, describe_option("[ADDRESS]")] = None
    """Run on a Ray cluster that shares this file system."""

    def create_config(self) -> ExecutionConfig:
        """Return the execution configuration, with progress and notes printed to the terminal."""
        return ExecutionConfig(self.workers, self.ray, console.show_progress, console.print_note)


@dataclass(frozen=True)
class ShardArguments:
    """A shard, such as one job of a Slurm array, processes scenes[I::K]."""

    scene_start: Annotated[int, arg(metavar="I")] = 0
    """The index of the first scene, from 0."""
    scene_stride: Annotated[int, arg(metavar="K")] = 1
    """Process every Kth scene."""

    def create_shard(self, max_scene_count: int | None = None) -> Shard:
        return Shard(self.scene_start, self.scene_stride, max_scene_count)
