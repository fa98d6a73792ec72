"""Provide the helpers that the export tests share."""

import shutil
from dataclasses import replace
from pathlib import Path

from blenderobj_eval import open_dataset
from blenderobj_eval.execution.executor import ExecutionConfig
from blenderobj_eval.export import models
from blenderobj_eval.export.pipeline import ExportOptions, export_dataset
from tests import samples

MANUAL_PATH = Path(__file__).parents[2] / "docs/models.md"


def export_cases(dataset, model_name, export_directory, **options):
    """Export `dataset` for `model_name` to `export_directory`, and return the cases by id.

    `options` are passed to `ExportOptions`. The model's frame size is set to the frame size of
    `dataset`, so that no video is upscaled.
    """
    model = replace(models.load_model(model_name), size=dataset.manifest.video.size)
    manifest = export_dataset(
        dataset,
        model,
        export_directory,
        ExportOptions(**options),
        execution_config=ExecutionConfig(worker_count=1),
    )
    return {case.case_id: case for case in manifest.cases}


def copy_dataset_with_edited_cameras(dataset, output_directory, edit_cameras):
    """Copy `dataset` to `output_directory` with edited cameras, and open the copy.

    `edit_cameras(role, frames)` returns the new `frames` list of each transforms.json. `role` is
    "source" or "target".
    """
    shutil.copytree(dataset.root, output_directory)
    for path in output_directory.glob("*/*/transforms.json"):
        role = path.parts[-3]
        samples.rewrite_json(
            path,
            lambda document, role=role: (
                document | {"frames": edit_cameras(role, document["frames"])}
            ),
        )
    return open_dataset(output_directory)
