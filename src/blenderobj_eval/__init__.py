"""A camera × time benchmark for video re-rendering models.

The names below are the public API. Each is imported when it is first accessed.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .version import __version__ as __version__

if TYPE_CHECKING:
    from .dataset.case import Case as Case
    from .dataset.clip import Clip as Clip
    from .dataset.reader import Dataset as Dataset
    from .dataset.reader import open_dataset as open_dataset
    from .errors import BlenderObjError as BlenderObjError
    from .export.bundle import Bundle as Bundle
    from .export.bundle import Edit as Edit
    from .export.bundle import Job as Job
    from .export.bundle import Model as Model
    from .export.bundle import Task as Task
    from .report.figures.qualitative import write_figure as write_figure
    from .report.site.writer import ReportResult as ReportResult
    from .report.site.writer import write_report as write_report
    from .runs.export_manifest import ExportedCase as ExportedCase
    from .runs.latents import Latents as Latents
    from .runs.latents import open_latents as open_latents
    from .score.api import Metric as Metric
    from .score.api import evaluate as evaluate
    from .score.evaluation_result import EvaluationResult as EvaluationResult
    from .score.evaluation_result import Scored as Scored

_MODULE_BY_PUBLIC_NAME = {
    "BlenderObjError": "errors",
    "Bundle": "export.bundle",
    "Case": "dataset.case",
    "Clip": "dataset.clip",
    "Dataset": "dataset.reader",
    "Edit": "export.bundle",
    "EvaluationResult": "score.evaluation_result",
    "ExportedCase": "runs.export_manifest",
    "Job": "export.bundle",
    "Latents": "runs.latents",
    "Metric": "score.api",
    "Model": "export.bundle",
    "ReportResult": "report.site.writer",
    "Scored": "score.evaluation_result",
    "Task": "export.bundle",
    "evaluate": "score.api",
    "open_dataset": "dataset.reader",
    "open_latents": "runs.latents",
    "write_figure": "report.figures.qualitative",
    "write_report": "report.site.writer",
}
__all__ = list(_MODULE_BY_PUBLIC_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_PUBLIC_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_MODULE_BY_PUBLIC_NAME[name]}", __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
