"""Define the `OutputType` of a report directory. The type name is stored in `.blenderobj/kind`."""

from ..dataset.output_types import read_json_object
from ..storage.output_directory import WORK_DIRECTORY_NAME, OutputType

# The JSON file that lists the files of the report, relative to the report directory.
REPORT_FILE_LIST_PATH = f"{WORK_DIRECTORY_NAME}/report.json"

REPORT_OUTPUT = OutputType(
    "a report",
    lambda directory: read_json_object(directory / REPORT_FILE_LIST_PATH),
    subdirectories=("assets", "data", "figures", "previews", "tables"),
)
