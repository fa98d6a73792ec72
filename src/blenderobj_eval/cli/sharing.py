"""Define the commands `pack` and `fetch`."""

from pathlib import Path
from typing import Annotated

from tyro.conf import arg

from ..arguments import DirectoryArgument, SymlinkRootArgument, describe_option
from ..dataset.reader import open_dataset
from ..formatting import format_count
from ..share.fetch import FetchOptions, fetch_dataset
from ..share.pack import PackOptions, pack_dataset
from . import console
from .options import DatasetRoot, ExecutionArguments, Ungrouped

ThreadCount = Annotated[
    int | None, describe_option("N", "all cores", "The number of archives to process concurrently.")
]
_SOURCE_HELP = "The output of pack: a directory, an http(s) URL, or hf://datasets/OWNER/NAME."


def _format_byte_size(size_bytes: int) -> str:
    return f"{size_bytes / 1e9:.1f} GB" if size_bytes >= 1e9 else f"{size_bytes / 1e6:.1f} MB"


def run_pack(
    root: DatasetRoot,
    /,
    out: DirectoryArgument,
    options: Ungrouped[PackOptions] = PackOptions(),
    links_into: SymlinkRootArgument = None,
    workers: ThreadCount = None,
) -> None:
    """Write a dataset as static files for any web server or hub: archives, an index and a card.

    Args:
        out: The output directory, to be uploaded to the server.
    """
    dataset = open_dataset(root, links_into=links_into)
    result = pack_dataset(dataset, out, options, ExecutionArguments(workers).create_config())
    console.print_line(
        f"{out}: {format_count(len(dataset), 'case')} in {format_count(result.archive_count, 'archive')}, "
        f"{_format_byte_size(result.size_bytes)}"
    )


def run_fetch(
    source: Annotated[str, arg(metavar="SOURCE", help=_SOURCE_HELP)],
    /,
    output_root: Annotated[Path, arg(metavar="DIR", help="The dataset's directory.")],
    options: Ungrouped[FetchOptions] = FetchOptions(),
    workers: ThreadCount = None,
) -> None:
    """Download and verify a packed dataset. Run the command again to resume, or to add a subset."""
    result = fetch_dataset(
        source, output_root, options, ExecutionArguments(workers).create_config()
    )
    case_summary = format_count(result.pack_case_count, "case")
    if result.case_count < result.pack_case_count:
        case_summary = f"{result.case_count:,} of {case_summary}"
    console.print_line(
        f"{output_root}: {case_summary}, verified; fetched {_format_byte_size(result.downloaded_bytes)}"
    )
