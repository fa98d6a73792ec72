"""Generate results in the stored format, with random values that are correlated within scenes."""

import json

import numpy as np

from blenderobj_eval import __version__
from blenderobj_eval.dataset.patterns import create_patterns
from blenderobj_eval.metrics.registry import resolve_scored_columns
from blenderobj_eval.results import json_file
from blenderobj_eval.results.schema import CaseInfo, Results
from blenderobj_eval.storage import frame_files

DEFAULT_METRIC_SETTINGS = {
    "psnr": {"reference": "rgb_lossless.mkv"},
    "ssim": {"window": "box"},
    "lpips": {"backbone": "alex"},
    "regions": {"window": "box"},
    "time": {},
    "camera": {"limit_deg": 5.0, "limit_m": 0.15},
}
ALL_METRIC_SETTINGS = DEFAULT_METRIC_SETTINGS | {
    "objects": {"least_overlap": 0.75},
    "consistency": {},
    "success": {},
    "flicker": {},
}


def _create_cases(scene_count, frame_count):
    """Return 21 cases per scene: 3 trajectory pairs × 7 time patterns."""
    cases = []
    for scene_index in range(scene_count):
        scene_name = f"scene_{scene_index:03d}"
        for trajectory_pair, view_angle_deg in (("a__b", 45.0), ("b__c", 75.0), ("c__a", 100.0)):
            for pattern in create_patterns(frame_count):
                subsets = ["view_only" if pattern.name == "forward" else "view_time"]
                if scene_index % 5 == 0:
                    subsets.append("mini")
                case = {
                    "case_id": f"{scene_name}__{trajectory_pair}__{pattern.name}",
                    "identity": f"{scene_index} {trajectory_pair} {pattern.name}",
                    "scene": scene_name,
                    "pattern": pattern.name,
                    "subsets": subsets,
                    "view_angle_deg": view_angle_deg,
                }
                cases.append(case)
    return cases


def _create_samples(sampled_indices, frame_count, settings, rng):
    """Return random series of the sampled metrics, with one entry for each of `sampled_indices`.

    The first entry simulates a failed estimation. The per-object series are included only if
    `settings` contains "objects".
    """
    sample_count = len(sampled_indices)
    rotation_errors_deg = rng.exponential(3, sample_count).tolist()
    samples = {
        "frame": sampled_indices,
        "scene_frame_asked": sampled_indices,
        "scene_frame_shown": [None, *sampled_indices[1:]],
        "time_accuracy": [0] + [1] * (sample_count - 1),
        "time_measurable": [True] * sample_count,
        "camera_accuracy": [0, *(int(error_deg <= 5) for error_deg in rotation_errors_deg[1:])],
        "camera_measurable": [True] * sample_count,
        "rotation_error_deg": [None, *rotation_errors_deg[1:]],
        "translation_error_m": [None, *rng.exponential(0.1, sample_count).tolist()[1:]],
        "position_shown_m": [None, *rng.normal(0.6, 0.2, (sample_count - 1, 3)).tolist()],
    }
    if "objects" in settings:  # object 2 is incorrect in the second half of the clip
        samples["object_ids"] = [[1, 2, 3]] * sample_count
        samples["object_overlaps"] = [
            [0.9, 1 - 0.6 * frame_index / frame_count, None] for frame_index in sampled_indices
        ]
    if "consistency" in settings:  # the last two frames pass two levels and one level
        level_counts = [3] * (sample_count - 2) + [2, 1]
        samples["consistency_levels"] = level_counts
        samples["consistency"] = [0.05 + level_count / 4 for level_count in level_counts]
        samples["consistency_correct"] = [int(level_count >= 2) for level_count in level_counts]
        samples["consistency_measurable"] = [True] * sample_count
    return samples


def _create_score(run_name, case, mean_logit, frame_count, settings, rng):
    """Return a random score record of `run_name` on `case`, for the metrics in `settings`.

    The values are derived from a per-frame quality, which is the sigmoid of a random walk that
    starts near `mean_logit`.
    """
    logits = mean_logit + rng.normal(0, 0.2) + np.cumsum(rng.normal(0, 0.05, frame_count))
    frame_qualities = 1 / (1 + np.exp(-logits))
    series_by_prefix = {
        "psnr": 12 + 14 * frame_qualities,
        "ssim": frame_qualities,
        "lpips": 0.7 - 0.6 * frame_qualities,
        "coverage": frame_qualities,
        "flicker": 0.4 - 0.4 * frame_qualities,
    }
    sampled_indices = list(range(0, frame_count, max(1, frame_count // 8)))
    frame_series, case_values = {}, {}
    for column_name in resolve_scored_columns(settings):
        case_values[column_name] = rng.binomial(len(sampled_indices), frame_qualities.mean()) / len(
            sampled_indices
        )
        series = series_by_prefix.get(column_name.partition("_")[0])
        if series is not None:
            frame_series[column_name], case_values[column_name] = (
                series.tolist(),
                float(series.mean()),
            )
    samples = _create_samples(sampled_indices, frame_count, settings, rng)
    return {
        "run": run_name,
        "case_id": case["case_id"],
        "prediction": None,
        "sha256": None,
        "values": case_values,
        "frames": frame_series,
        "samples": samples if "time" in settings else {},
        "hints": [],
    }


def create_document(
    run_names=("good", "poor"),
    scene_count=10,
    settings=DEFAULT_METRIC_SETTINGS,
    dataset=None,
    seed=0,
):
    """Return the JSON document of a results file with random scores.

    Each run in `run_names` has worse expected scores than the previous run. `settings` maps each
    metric name to its settings. The cases are taken from `dataset` if it is given, and otherwise 21
    cases are generated for each of `scene_count` scenes.
    """
    rng = np.random.default_rng(seed)
    if dataset is None:
        video_format = {"width": 64, "height": 48, "frames": 9, "fps": 30}
        cases = _create_cases(scene_count, video_format["frames"])
    else:
        video_format = dataset.manifest.video.model_dump()
        case_identities = dataset.compute_identities()[0]
        cases = [
            CaseInfo.from_case(case).replace(identity=case_identities[case.id]).model_dump()
            for case in dataset
        ]
    scene_effects = {case["scene"]: rng.normal(0, 0.7) for case in cases}
    scores = []
    for run_index, run_name in enumerate(run_names):
        for case in cases:
            mean_logit = 1 - run_index + scene_effects[case["scene"]]
            scores.append(
                _create_score(run_name, case, mean_logit, video_format["frames"], settings, rng)
            )
    frame_size = [video_format["width"], video_format["height"]]
    null_fields = {"path": None, "fit": None, "baseline": None, "label": None}
    return {
        "protocol": {
            "name": "default",
            "crop": [0, 0, *frame_size],
            "settings": settings,
            "digest": "",
        },
        "dataset": {
            "root": str(dataset.root if dataset else "gone"),
            "video": video_format,
            "subset": None,
        },
        "versions": {"blenderobj-eval": __version__},
        "skipped": {},
        "runs": [
            {"name": run_name, "size": frame_size, "missing": [], "hints": [], **null_fields}
            for run_name in run_names
        ],
        "cases": cases,
        "scores": scores,
    }


def set_checkpoint_info(document, **checkpoints):
    """Set the checkpoint fields of the runs in `document`, and return `document`.

    `checkpoints` maps a run name to (model, seed) or (model, seed, step).
    """
    for run in document["runs"]:
        checkpoint = checkpoints.get(run["name"], ())
        run |= dict(zip(("model", "seed", "step"), checkpoint, strict=False))
    return document


def add_predictions(document, run_index, directory, predict, dataset):
    """Save `predict(case)` in `directory` for each case of `dataset` that a run has scored.

    `run_index` selects the run in `document`, whose scores are updated with the file names and
    checksums.
    """
    directory.mkdir(parents=True)
    run = document["runs"][run_index]
    run["path"] = str(directory)
    for score in document["scores"]:
        if score["run"] == run["name"]:
            prediction_path = directory / f"{score['case_id']}.npy"
            np.save(prediction_path, predict(dataset[score["case_id"]]))
            score |= {
                "prediction": prediction_path.name,
                "sha256": frame_files.compute_checksum(prediction_path),
            }


def parse_document(document):
    """Return `document` as validated `Results`."""
    scores = []
    return Results.from_header(json_file.parse_document(document, "results", scores.append), scores)


def write_document(document, directory):
    """Write `document` as the results file of `directory`, and return `directory`."""
    header = json.dumps({key: value for key, value in document.items() if key != "scores"})
    encoded_scores = (json.dumps(score).encode() for score in document["scores"])
    json_file.write_json_file(directory / json_file.RESULTS_FILE, encoded_scores, header.encode())
    return directory
