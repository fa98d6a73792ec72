import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from blenderobj_eval import open_dataset
from blenderobj_eval.builder import rank
from blenderobj_eval.dataset.selection import PairMeasurements, PairReport, SceneReport
from blenderobj_eval.storage import json_io
from tests.editing import edit_json

PAIR_NAMES = ["a:b", "a:c", "b:a", "b:c", "c:a", "c:b"]


def make_pair_measurements(mpsnr_values, angle_deg=50.0):
    """Return a `PairMeasurements` with one frame for each masked PSNR in `mpsnr_values`.

    A value of None denotes a frame with zero coverage. Every frame has the view angle `angle_deg`.
    """
    frame_count = len(mpsnr_values)
    return PairMeasurements(
        frame=list(range(frame_count)), mpsnr=mpsnr_values,
        coverage=[0.5 * (value is not None) for value in mpsnr_values],
        view_angle_deg=[angle_deg] * frame_count, baseline_m=[1.0] * frame_count,
    )  # fmt: skip


def make_pair_report(pair_measurements):
    """Return a report whose only scene, "s", maps `PAIR_NAMES` to `pair_measurements`."""
    return PairReport(
        settings={},
        scenes={
            "s": SceneReport(inputs="", pairs=dict(zip(PAIR_NAMES, pair_measurements, strict=True)))
        },
    )


def test_score_is_scaled_by_the_fraction_of_non_empty_frames():
    assert rank.score_pair(make_pair_measurements([10, 20, None, None])).score == (15 - 5) * 0.5
    empty_candidate = rank.score_pair(make_pair_measurements([None]))
    assert (empty_candidate.score, empty_candidate.mpsnr_mean, empty_candidate.empty_frames) == (
        0,
        None,
        1,
    )


@given(st.lists(st.sampled_from([10.0, 15.0, 20.0]), min_size=6, max_size=6))
def test_rank_pairs_selects_highest_scores_and_breaks_ties_by_name(scores):
    ranking = rank.rank_pairs(
        make_pair_report([make_pair_measurements([score]) for score in scores])
    )
    assert ranking.selected_pairs["s"] == [
        PAIR_NAMES[i] for i in np.argsort(np.negative(scores), kind="stable")[:3]
    ]
    summary = rank.summarize_ranking(ranking)
    assert summary.fixed_cycle_score <= summary.best_cycle_score <= summary.selected_score + 1e-9


def test_summary_reports_cycle_scores_frame_counts_and_angle_bins():
    mpsnr_angle_pairs = [([12], 60), ([18], 30), ([15], 45), ([9], 75), ([None], 90), ([21], 15)]
    summary = rank.summarize_ranking(
        rank.rank_pairs(
            make_pair_report(
                [make_pair_measurements(*mpsnr_and_angle) for mpsnr_and_angle in mpsnr_angle_pairs]
            )
        )
    )
    assert (summary.fixed_cycle_score, summary.best_cycle_score, summary.selected_score) == (
        7,
        18,
        18,
    )
    assert (summary.all_frame_counts, summary.selected_frame_counts) == ((1, 6), (0, 3))
    assert summary.angle_mpsnr_correlation == pytest.approx(-1)
    assert (summary.narrow_angle_bin, summary.wide_angle_bin) == (
        rank.AngleBin(frame_count=2, mean_mpsnr=19.5, mean_coverage=0.5),
        rank.AngleBin(frame_count=4, mean_mpsnr=12, mean_coverage=0.375),
    )


@pytest.mark.slow
def test_sharded_reports_give_the_same_selection_as_one_report(
    cli, raw_root, tmp_path, monkeypatch
):
    monkeypatch.setenv("BLENDEROBJ_CACHE", str(tmp_path / "one"))
    cli("select-pairs", raw_root, "--report", tmp_path / "whole.json", "--stride", 2)
    monkeypatch.setenv("BLENDEROBJ_CACHE", str(tmp_path / "two"))
    for shard_start in (1, 0):
        for report_name in (f"{shard_start}.json", "shared.json"):
            cli(
                "select-pairs",
                raw_root,
                "--report",
                tmp_path / report_name,
                "--stride",
                2,
                "--scene-start",
                shard_start,
                "--scene-stride",
                2,
            )
    selection_texts = set()
    for report_names in (["whole.json"], ["1.json", "0.json"], ["shared.json", "0.json"]):
        result = cli(
            "rank-pairs",
            "--reports",
            *(tmp_path / report_name for report_name in report_names),
            "--out",
            tmp_path / "out.json",
        )
        selection_texts.add((tmp_path / "out.json").read_text())
    (selection_text,) = selection_texts
    scene_selection = json.loads(selection_text)["scenes"]["scene_001"]
    assert len(scene_selection["selected"]) == 3 and len(scene_selection["candidates"]) == 6
    assert all(
        0.2 < candidate["coverage_mean"] < 1 and candidate["frames"] == 5
        for candidate in scene_selection["candidates"].values()
    )
    assert all(
        expected_text in result.out
        for expected_text in (
            "fixed cycle",
            "top 3 per scene",
            "below 45°",
            "Empty frames: 0 of all 60",
        )
    )


def test_rank_pairs_rejects_incompatible_reports_and_unrelated_output_files(
    cli, raw_root, tmp_path
):
    first_report_path, second_report_path, selection_path = (
        tmp_path / file_name for file_name in ("a.json", "b.json", "out.json")
    )
    cli("select-pairs", raw_root, "--report", first_report_path, "--workers", 1)
    cli(
        "select-pairs",
        raw_root,
        "--report",
        second_report_path,
        "--workers",
        1,
        "--stride",
        4,
        "--scenes",
        1,
    )
    assert (
        "measured with stride=4"
        in cli(
            "rank-pairs",
            "--reports",
            first_report_path,
            second_report_path,
            "--out",
            selection_path,
            status=1,
        ).err
    )
    cli("select-pairs", raw_root, "--report", second_report_path, "--workers", 1)
    edit_json(
        second_report_path,
        lambda report: report["scenes"]["scene_001"]["pairs"]["traj000:traj001"].update(
            mpsnr=[1, 2]
        ),
    )
    assert (
        f"differs from {first_report_path} in the measurements of scene_001"
        in cli(
            "rank-pairs",
            "--reports",
            first_report_path,
            second_report_path,
            "--out",
            selection_path,
            status=1,
        ).err
    )
    json_io.write_json(selection_path, {"scenes": {"scene_000": {"selected": ["traj000:traj001"]}}})
    for existing_path in (first_report_path, selection_path):
        assert (
            "will not be overwritten"
            in cli(
                "rank-pairs", "--reports", first_report_path, "--out", existing_path, status=1
            ).err
        )


@pytest.mark.parametrize("corruption_type", ["missing", "flipped", "unreadable"])
def test_select_pairs_reports_corrupt_scene_and_measures_valid_scene(
    cli, raw_copy, tmp_path, corruption_type
):
    video_path = raw_copy / "scene_000/traj001/forward/rgb_lossless.mkv"
    video_bytes = bytearray(video_path.read_bytes())
    video_bytes[len(video_bytes) // 2] ^= 1
    video_path.unlink()
    if corruption_type == "flipped":
        video_path.write_bytes(video_bytes)
    elif corruption_type == "unreadable":
        video_path.write_bytes(b"broken")
        video_path.with_name("checksums.json").unlink()
    result = cli(
        "select-pairs", raw_copy, "--report", tmp_path / "r.json", "--workers", 1, status=1
    )
    assert "scene_000/traj001/forward/rgb_lossless.mkv" in result.err
    assert list(json_io.read_json(tmp_path / "r.json")["scenes"]) == ["scene_001"]


def test_missing_depth_error_suggests_the_worldmirror_lift(cli, raw_copy, tmp_path):
    (raw_copy / "scene_001/traj002/forward/depth.mkv").unlink()
    assert (
        "--lift worldmirror"
        in cli("select-pairs", raw_copy, "--report", tmp_path / "r.json", status=1).err
    )


def test_build_converts_exactly_the_top_ranked_pairs(cli, raw_root, tmp_path):
    cli(
        "build",
        raw_root,
        "--output-root",
        tmp_path / "out",
        "--top",
        2,
        "--scenes",
        1,
        "--workers",
        1,
    )
    dataset = open_dataset(tmp_path / "out")
    selection = json_io.read_json(dataset.root / dataset.manifest.protocol.pair_selection)
    selected_pairs = selection["scenes"]["scene_000"]["selected"]
    assert {":".join(case.id.split("__")[1:3]) for case in dataset} == set(selected_pairs)
    assert len(dataset) == 14
