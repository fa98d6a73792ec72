"""Generate an export's files other than inputs: calls.json, run.sh, run.py and README.md."""

from collections import Counter
from collections.abc import Sequence
from importlib import resources
from typing import Any

import jinja2

from ..runs import export_manifest
from ..runs.export_manifest import ExportManifest
from .bundle import Job, Model

_TEMPLATE_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__), undefined=jinja2.StrictUndefined, trim_blocks=True
)
_TEMPLATE_ENVIRONMENT.globals["names"] = export_manifest


def render_run_script() -> str:
    """Return the text of the export's run.sh."""
    return _TEMPLATE_ENVIRONMENT.get_template("run.sh.jinja").render()


def read_runner_source() -> bytes:
    """Return the source of runner.py, which the export contains as run.py."""
    return (resources.files(__package__) / "runner.py").read_bytes()


def build_call_plan(model: Model, jobs: Sequence[Job], frame_count: int) -> dict[str, Any]:
    """Return the content of calls.json, which has the fields of `runner.CallPlan`.

    Each of `jobs` becomes one call of the script of `model`, and `frame_count` is the expected
    length of each output. Arguments are stored as lists, so that no shell interprets a caption or a
    file name.
    """
    calls = [
        {
            "folder": job.folder,
            "commands": [*map(list, job.before), [model.script, *job.arguments]],
            "outputs": [case.output for case in job.cases],
            "table": job.table,
            "written_as": job.written_as,
        }
        for job in jobs
    ]
    return {
        "script": model.script,
        "weights": model.weights,
        "inputs": export_manifest.INPUTS_DIRECTORY,
        "outputs": export_manifest.OUTPUTS_DIRECTORY,
        "frames": frame_count,
        "calls": calls,
    }


def format_edits(model: Model) -> str:
    """Return `model.change` as instructions in Markdown."""
    edit_instructions = []
    for edit in model.change:
        location_text = f"after the line that starts `{edit.after}`" if edit.after else "at the end"
        code = edit.lines.strip("\n")
        edit_instructions.append(
            f"In `{edit.file}`, {location_text}, add:\n\n```python\n{code}\n```\n"
        )
    return "\n".join(edit_instructions)


def summarize_cases(model: Model, manifest: ExportManifest) -> list[str]:
    """Return summary lines with the case counts of `manifest`, by required patch and adaptation."""
    case_count_by_change_reason = Counter(
        " and ".join(case.needs_change) for case in manifest.cases
    )
    case_count_by_adaptation = Counter(
        case.adaptation for case in manifest.cases if case.adaptation
    )
    lines = [f"{case_count_by_change_reason.pop('', 0):,} for the unedited {model.script}"]
    for reason, case_count in case_count_by_change_reason.items():
        lines.append(f"{case_count:,} for the edited script, which accepts the {reason}")
    for adaptation, case_count in case_count_by_adaptation.items():
        lines.append(f"{case_count:,} of the {len(manifest.cases):,} cases with the {adaptation}")
    if manifest.marks:
        lines.append(f"every case: {', '.join(manifest.marks)}")
    return lines


def render_readme(model: Model, manifest: ExportManifest) -> str:
    """Return the text of the README.md of the export of `model` that `manifest` describes."""
    return _TEMPLATE_ENVIRONMENT.get_template("README.md.jinja").render(
        model=model,
        export=manifest,
        summary=summarize_cases(model, manifest),
        edits=format_edits(model),
    )
