"""Define the command `demo`."""

from pathlib import Path

from ..arguments import DirectoryArgument, SizeArgument
from ..demo import STAGE_COUNT, DemoCallbacks, create_demo
from . import console
from .building import print_conversion_summary
from .options import ExecutionArguments
from .pairs import print_ranking
from .reporting import print_report_summary
from .scoring import print_evaluation


def _print_stage(stage_number: int, description: str) -> None:
    if stage_number > 2:  # the preceding stage has printed its results
        console.print_line()
    console.print_line(f"{stage_number}/{STAGE_COUNT} {description}")


def run_demo(
    out: DirectoryArgument = Path("demo"),
    scenes: int = 2,
    size: SizeArgument = "208x120",
    frames: int = 17,
    execution: ExecutionArguments = ExecutionArguments(),
) -> None:
    """Render two small scenes, build the dataset, score the baselines and write a report.

    The demo requires no GPU, no torch and no download. Run the command again to resume.

    Args:
        out: The output directory.
        scenes: The number of scenes to render.
        size: The frame width and height in pixels, both even.
        frames: The number of frames in a clip, of the form 8k + 1.
    """
    callbacks = DemoCallbacks(
        _print_stage, print_ranking, print_conversion_summary, print_evaluation
    )
    report = create_demo(out, scenes, size, frames, execution.create_config(), callbacks)
    print_report_summary(report)
