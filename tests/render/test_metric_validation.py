"""Run a small version of `benchmarks.metric_validation`, which scores known degradations."""

import pytest

from benchmarks.metric_validation import rendering, scoring, targets
from blenderobj_eval.render.options import RenderOptions

pytestmark = pytest.mark.render


def test_metric_means_of_every_degradation_are_within_their_target_ranges(tmp_path):
    options = RenderOptions(seed=3, size="208x120", frames=9, quality="draft")
    scenes = [
        rendering.ValidationScene(tmp_path / "renders", options, scene_index)
        for scene_index in (2, 3)
    ]
    rendering.render_scenes(scenes)
    means_by_run = scoring.score_degradations(scenes, tmp_path)
    # The targets apply at 832×480. Here an object is 20 pixels wide and a run has 18 frames, so
    # these means have their own bounds.
    small_size_prefixes = (
        "foreign_unseen_background: success",
        "frozen_background: success",
        "far_and_late: time_accuracy",
        "flickering: flicker",
    )
    missed_targets = targets.list_missed_targets(means_by_run, "orbit")
    assert [text for text in missed_targets if not text.startswith(small_size_prefixes)] == []
    assert means_by_run["foreign_unseen_background"]["success"] >= 0.8
    assert means_by_run["frozen_background"]["success"] <= 0.2
    assert means_by_run["far_and_late"]["time_accuracy"] <= 1 / 18
    assert means_by_run["flickering"]["flicker"] > 2 * means_by_run["invented"]["flicker"]
    assert means_by_run["codec"]["object_measurable_share"] >= 0.9
