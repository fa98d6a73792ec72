"""Describe a scoring command's runs and cases to the `ResultsWriter`."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from .schema import CaseInfo, ResultsHeader, RunInfo


@dataclass(frozen=True)
class RunRequest:
    """A run that a scoring command passes to the `ResultsWriter`."""

    info: RunInfo  # `info.path` is absolute
    case_ids: Collection[str]  # the cases for which this command has a prediction
    # Maps a case id to the checksum of its current prediction file, or to None if there is none.
    read_checksum: Callable[[str], str | None]


@dataclass(frozen=True)
class WriteRequest:
    """The inputs that a scoring command passes to the `ResultsWriter`."""

    # `header.cases` covers all shards. The cases that this command scores have their `CaseInputs`,
    # except that `crop` is None until the model has predicted a case of that frame size.
    header: ResultsHeader
    runs: Sequence[RunRequest]
    dataset_case_ids: Sequence[str]  # every case id of the dataset, in manifest order
    dataset_stamp: str  # a digest that changes when the dataset is updated or copied
    # Maps stored cases to copies with their current `CaseInputs`, omitting unreadable cases.
    update_case_inputs: Callable[[Sequence[CaseInfo]], list[CaseInfo]]
    overwrite: bool
