"""Test a report in Chromium, after zipping it and extracting it to another directory.

The report has ten runs of full-size clips, with seeds, steps and missing cases.
"""

import io
import re
import shlex
import shutil
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from blenderobj_eval.builder.convert import ConvertOptions, convert_renders
from blenderobj_eval.dataset.reader import open_dataset
from blenderobj_eval.execution.executor import ExecutionConfig
from blenderobj_eval.report.figures.fonts import find_font
from blenderobj_eval.report.site.writer import write_report
from blenderobj_eval.report.table_formats import convert_to_single_line
from blenderobj_eval.storage import atomic_io
from tests import synthetic
from tests.editing import replace_video
from tests.report.browsing import (
    BROWSER_TIMEOUT_MS,
    GROUND_TRUTH_CANVAS_SELECTOR,
    list_case_ids,
    open_page,
    serve_directory,
)
from tests.report.synthetic_results import (
    ALL_METRIC_SETTINGS,
    add_predictions,
    create_document,
    set_checkpoint_info,
    write_document,
)

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=BROWSER_TIMEOUT_MS)

# This text must be escaped in HTML, JavaScript, LaTeX, Jinja and the shell.
UNSAFE_TEXT = "_</script><img src=x onerror=\"alert('1')\"> $\\frac$ {{ 1 }} &amp; 모델"
CHECKPOINTS_BY_RUN = {  # each value is (model, seed) or (model, seed, step)
    "o0": ("ours", 0, 2000),
    "o1": ("ours", 1, 2000),
    "o2": ("ours", 2, 2000),
    "r0": ("rival", 0),
    "r1": ("rival", 1),
    "early": ("ours", 0, 1000),
}
RUN_NAMES = [UNSAFE_TEXT, "o0", "o1", "o2", "r0", "r1", "plain", "memory", "warp", "copy", "early"]
LEADERBOARD_ROW_NAMES = [UNSAFE_TEXT, "ours", "rival", "plain", "memory", "warp", "copy"]
VIEW_NAMES = "leaderboard", "pairs", "groups", "cases", "paper", "guide"
FRAME_GRAY_LEVELS = 20 + 25 * np.arange(9)
VIDEO_CANVAS_SELECTOR = f"{GROUND_TRUTH_CANVAS_SELECTOR}, canvas[aria-label=prediction]"
SINGLE_WORKER_CONFIG = ExecutionConfig(worker_count=1)


@cache
def create_numbered_frames():
    """Return frames whose upper half encodes the frame index as `FRAME_GRAY_LEVELS[index]`.

    The lower half is noise, which increases the size of the encoded video.
    """
    frames = np.broadcast_to(FRAME_GRAY_LEVELS[:, None, None, None], (9, 480, 832, 3)).astype(
        np.uint8
    )
    noise = np.random.default_rng(0).integers(0, 255, (9, 60, 208, 3))
    frames[:, 240:] = noise.repeat(4, 1).repeat(4, 2)
    return frames


@dataclass
class ReportFixture:
    project_directory: Path  # contains the dataset, the results and the original report
    site_directory: Path  # contains the extracted copy of the report
    document: dict  # the content of results.json

    def compute_case_means(self, column_name, *run_names):
        """Return the mean of `column_name` over `run_names`, for each case common to all runs."""
        scores = self.document["scores"]
        values_by_run_and_case = {
            (score["run"], score["case_id"]): score["values"][column_name] for score in scores
        }
        common_case_ids = [
            case_id for run_name, case_id in values_by_run_and_case if run_name == "plain"
        ]
        return {
            case_id: np.mean([values_by_run_and_case[run_name, case_id] for run_name in run_names])
            for case_id in common_case_ids
        }


def write_dataset(directory):
    """Write and open a dataset of 12 full-size cases, with numbered frames and unsafe captions."""
    synthetic.write_scene(directory / "raw", scene_index=0, size=(832, 480), pattern_count=2)
    shutil.copytree(directory / "raw/scene_000", directory / "raw/scene_001")
    options = ConvertOptions(patterns=("forward", "backward"), no_validate=True)
    convert_renders(
        directory / "raw", directory / "dataset", options, execution_config=SINGLE_WORKER_CONFIG
    )
    for case in open_dataset(directory / "dataset"):
        atomic_io.write_bytes(case.target.get_path("caption.txt"), UNSAFE_TEXT.encode())
        replace_video(case.target, "rgb_lossless.mkv", create_numbered_frames())
    return open_dataset(directory / "dataset")


def create_results_document(dataset):
    """Return a results document on `dataset` whose runs rank in the order of `RUN_NAMES`.

    The run "plain" has no score for the first case.
    """
    document = create_document(RUN_NAMES, settings=ALL_METRIC_SETTINGS, dataset=dataset)
    set_checkpoint_info(document, **CHECKPOINTS_BY_RUN)
    document["skipped"] = {"dino": "ModuleNotFoundError: No module named 'torch'"}
    document["runs"][RUN_NAMES.index("warp")] |= {"baseline": "warp", "label": "uses true depth"}
    document["runs"][RUN_NAMES.index("copy")] |= {"baseline": "copy"}
    missing_score_key = "plain", dataset[0].id
    document["scores"] = [
        score
        for score in document["scores"]
        if (score["run"], score["case_id"]) != missing_score_key
    ]
    for score in document["scores"]:
        values = score["values"]
        values["success"] = 0.95 - 0.08 * RUN_NAMES.index(score["run"]) - values["psnr"] / 999
        if score["run"] == "copy":
            score["samples"]["rotation_error_deg"][1:] = [170] * 8
    return document


def add_shared_predictions(document, run_directory, dataset):
    """Write one set of prediction files, and assign it to every run except "memory"."""
    add_predictions(
        document,
        run_index=0,
        directory=run_directory,
        predict=lambda case: create_numbered_frames(),
        dataset=dataset,
    )
    first_run_scores_by_case_id = {
        score["case_id"]: score for score in document["scores"] if score["run"] == RUN_NAMES[0]
    }
    for run in document["runs"]:
        if run["name"] != "memory":
            run["path"] = str(run_directory)
    for score in document["scores"]:
        if score["run"] != "memory":
            first_run_score = first_run_scores_by_case_id[score["case_id"]]
            score |= {
                "prediction": first_run_score["prediction"],
                "sha256": first_run_score["sha256"],
            }


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    project_directory = tmp_path_factory.mktemp("report")
    dataset = write_dataset(project_directory)
    document = create_results_document(dataset)
    add_shared_predictions(document, project_directory / "run", dataset)
    results_directory = write_document(document, project_directory / "results")
    write_report([results_directory], project_directory / "site", SINGLE_WORKER_CONFIG, previews=3)
    site_directory = tmp_path_factory.mktemp("extracted") / "a #1 100% é"
    shutil.unpack_archive(
        shutil.make_archive(project_directory / "site", "zip", project_directory / "site"),
        site_directory,
    )
    return ReportFixture(project_directory, site_directory, document)


@pytest.fixture(params=["disk", "http"])
def open_report(request, browser, report):
    """A function that calls `open_page` with the browser and the report's file: or http: URL."""
    with serve_directory(report.site_directory) as server_url:
        base_url = server_url if request.param == "http" else report.site_directory.as_uri()
        yield partial(open_page, browser, base_url)


def decode_frame_index(gray_level):
    """Return the index of the entry of `FRAME_GRAY_LEVELS` that is nearest to `gray_level`."""
    return int(np.abs(FRAME_GRAY_LEVELS - gray_level).argmin())


def read_displayed_frame_indices(page):
    """Return the frame index that each video canvas shows, decoded from a screenshot of `page`."""
    bounding_boxes = [canvas.bounding_box() for canvas in page.locator(VIDEO_CANVAS_SELECTOR).all()]
    screenshot = Image.open(io.BytesIO(page.screenshot())).convert("L")
    return [
        decode_frame_index(screenshot.getpixel((box["x"] + 20, box["y"] + 10)))
        for box in bounding_boxes
    ]


def assert_paused_at_frame(page, frame_index):
    """Assert that the player is paused and that every video canvas shows `frame_index`."""
    expect(page.locator(GROUND_TRUTH_CANVAS_SELECTOR)).to_have_attribute(
        "data-frame", str(frame_index)
    )
    expect(page.locator("#position")).to_contain_text(f"frame {frame_index} ·")
    expect(page.locator("#play")).to_have_attribute("aria-label", "Play")
    assert set(read_displayed_frame_indices(page)) == {frame_index}


def test_videos_play_in_sync_and_seek_to_any_frame(open_report):
    with open_report("cases") as page:
        page.wait_for_function("getElement('scrubber').value > 2")
        for _ in range(3):
            frame_indices = read_displayed_frame_indices(page)
            assert frame_indices == [frame_indices[0]] * 3
        for frame_index in (7, 0, 3, 8):
            page.locator("#scrubber").fill(str(frame_index))
            assert_paused_at_frame(page, frame_index)
        for arrow_direction, frame_index in (("Right", 8), ("Right", 8), ("Left", 7)):
            page.keyboard.press(f"Arrow{arrow_direction}")
            page.wait_for_function("!getElement('preview-video').seeking")
            assert_paused_at_frame(page, frame_index)
        page.click("#play")
        page.wait_for_function("getElement('scrubber').value < 3")
        page.wait_for_function("!location.hash.includes('frame')")


@pytest.mark.parametrize("open_report", ["http"], indirect=True)  # file: URLs taint a canvas
def test_tiles_stay_in_sync_when_the_video_advances_between_their_copies(open_report):
    slow_drawing_script = """(selector) => new Promise((resolve) => {
      const prototype = CanvasRenderingContext2D.prototype;
      const originalDrawImage = prototype.drawImage;
      prototype.drawImage = function (...args) {
        originalDrawImage.apply(this, args);
        for (const deadlineMs = performance.now() + 150; performance.now() < deadlineMs; );
      };
      const readGrayLevel = (canvas) => canvas.getContext("2d").getImageData(20, 10, 1, 1).data[1];
      const canvases = document.querySelectorAll(selector);
      const records = [];
      new MutationObserver(() => {
        if (records.push([...canvases].map(readGrayLevel)) < 3) return;
        prototype.drawImage = originalDrawImage;
        resolve(records);
      }).observe(canvases[0], { attributeFilter: ["data-frame"] });
      setTimeout(resolve, 20000, records);
    })"""
    with open_report("cases", is_strict=False) as page:  # Chromium logs a warning for getImageData
        page.wait_for_selector(f"{GROUND_TRUTH_CANVAS_SELECTOR}[data-frame]")
        page.wait_for_function("!getElement('preview-video').paused")
        gray_level_records = page.evaluate(slow_drawing_script, VIDEO_CANVAS_SELECTOR)
        assert len(gray_level_records) == 3
        for gray_levels in gray_level_records:
            frame_indices = list(map(decode_frame_index, gray_levels))
            assert frame_indices == [frame_indices[0]] * 3


def test_runs_can_be_selected_and_two_runs_are_enlarged(open_report):
    with open_report("cases?frame=4") as page:
        run_titles = page.locator("#tiles .run b")
        expect(run_titles).to_have_text([UNSAFE_TEXT, "ours, seed 0"])
        assert page.locator("canvas").last.bounding_box()["width"] > 416
        page.click("#scores >> text=plain")
        expect(run_titles).to_have_text(["plain"])
        page.click("#runs >> text=rival, seed 1")
        page.click("#runs >> text=memory")
        expected_titles = ["plain", "rival, seed 1", "memory"]
        expect(run_titles).to_have_text(expected_titles)
        expect(page.locator("#by-frame .chart-legend b")).to_have_text(expected_titles)
        expect(page.locator("#tiles .placeholder")).to_contain_text("scored in memory")
        page.keyboard.press("ArrowRight")  # a run button still has the focus
        page.evaluate("scrollTo(0, 0)")
        assert_paused_at_frame(page, 5)
        page.click("#all-runs")
        expect(run_titles).to_have_count(10)


def test_charts_show_misses_and_tolerances_and_are_scaled_without_baselines(open_report, report):
    with open_report("cases?show=o1&show=copy&show=r0&chart=rotation_error_deg&frame=3") as page:
        chart, score_key = page.locator("#by-frame"), ("o1", page.inner_text("#case-name"))
        scores = report.document["scores"]
        (score,) = (score for score in scores if (score["run"], score["case_id"]) == score_key)
        error_deg = score["samples"]["rotation_error_deg"][3]
        expect(chart.locator("output").first).to_have_text(f"{error_deg:.2f}")
        expect(chart.locator("output").nth(1)).to_have_text("170.00")
        expected_count_by_selector = {".miss": 3, ".out-of-range": 8, ".tolerance": 1, "circle": 16}
        for selector, expected_count in expected_count_by_selector.items():
            expect(chart.locator(selector)).to_have_count(expected_count)
        axis_labels = chart.locator("text").all_text_contents()
        assert max(int(label) for label in axis_labels if label.isdigit()) <= 30
        marker_x_coordinates = page.eval_on_selector_all(
            "#scene-time circle", "circles => circles.map(circle => circle.cx.baseVal.value)"
        )
        assert (
            np.diff(sorted(marker_x_coordinates)).min() > 5
        )  # markers of equal estimates are offset
        expect(page.locator("#scene-time .tolerance")).to_have_count(1)
        expect(page.locator("#metric")).to_contain_text("Time error")  # this series is derived
        expect(page.locator("#cameras")).to_contain_text("estimated positions")
        page.locator("#scrubber").fill("0")
        expect(chart.locator("output")).to_have_text(["miss"] * 3)


def test_failed_object_is_listed_and_gets_a_bounding_box(open_report):
    with open_report("cases?show=o0&map=failures") as page:
        rows = page.locator("#correctness tbody tr")
        expect(rows.locator("th")).to_have_text(["Camera", "Consistency", "Time", "Object 2"])
        expect(rows.nth(1).locator("td")).to_have_text([*"✓✓✓✓✓✓✓⅔⅓", "1/9"])
        expect(rows.last.locator("td")).to_have_text([*"✓✓⅔⅔⅓⅓⅓⅓✕", "5/9"])
        expect(rows.first.locator("td").first).to_have_text("?")
        expect(page.locator("#correctness")).to_contain_text("1 of 2 objects failed")
        for legend_text in ("flicker, 0–0.5", "incorrect object"):
            expect(page.locator(".legend")).to_contain_text(legend_text)
        page.get_by_role("button", name="Object 2").click()
        expect(page.locator(GROUND_TRUTH_CANVAS_SELECTOR)).to_be_in_viewport(ratio=0.99)
        assert_paused_at_frame(page, 4)
        image = Image.open(io.BytesIO(page.locator("canvas[aria-label=failures]").screenshot()))
        has_box_color = np.abs(np.array(image)[..., :3] - [255, 214, 10]).max(-1) < 70
        assert has_box_color.sum() > 30


def test_url_restores_the_complete_view_state(open_report):
    def read_view_state(page):
        expect(page.locator("#by-frame svg")).to_be_visible()
        control_values = page.eval_on_selector_all(
            "select, input", "controls => controls.map(control => control.checked || control.value)"
        )
        return control_values, list_case_ids(page), page.inner_text("#case")

    with open_report("cases?frame=2") as page:
        assert_paused_at_frame(page, 2)
        initial_state = read_view_state(page)
        page.select_option("[name=pattern]", "backward")
        page.select_option("[name=run]", "rival")
        page.select_option("[name=sort]", "lpips")
        page.select_option("[name=order]", label="Best first")
        page.click(f"#runs button:has-text('{UNSAFE_TEXT[-2:]}')")
        page.select_option("#metric", "flicker")
        page.fill("[name=search]", "SCENE_001")
        page.click("#case-list li:nth-child(2) a")
        page.locator("#scrubber").fill("6")
        page.wait_for_function("location.hash.includes('frame=6')")
        expect(page.locator("#position")).to_contain_text("frame 6")
        modified_state = read_view_state(page)
        assert len(list_case_ids(page)) == 3
        page.reload()
        expect(page.locator("#position")).to_contain_text("frame 6 ·")
        assert read_view_state(page) == modified_state
        page.click("nav >> text=Guide")
        page.click("nav >> text=Cases")
        assert read_view_state(page) == modified_state
        for _ in range(9):
            page.go_back()
        assert_paused_at_frame(page, 2)
        assert read_view_state(page) == initial_state


def test_unknown_url_values_are_reported_and_select_no_other_case(open_report):
    with open_report("cases/scene_9?pattern=sideways&show=absent") as page:
        expect(page.locator("#filter-error")).to_have_text(
            "This report has no case “scene_9” and no pattern “sideways” and no run “absent”."
        )
        expect(page.locator("#case")).to_be_hidden()
        page.click("#case-list a")
        expect(page.locator("#case")).to_be_visible()
        page.evaluate("location.hash = 'leaderboard?group=pattern.sideways'")
        expect(page.locator("#route-error")).to_contain_text("no group “pattern.sideways”")
        page.locator("[data-table=seeds] tr", has_text="ours, seed 1").locator("a").first.click()
        expect(page.locator("[name=run]")).to_have_value("ours, seed 1")
        expect(page.locator("#runs [aria-pressed=true]")).to_have_text(["ours, seed 1"])


def test_leaderboard_group_and_sort_order_survive_a_reload(open_report):
    with open_report() as page:
        table = page.locator("[data-table=leaderboard]:visible")
        expect(table.locator("b")).to_have_text(LEADERBOARD_ROW_NAMES)
        expect(table.locator(".tag")).to_have_text(
            ["3 seeds", "step 2,000", "2 seeds", "baseline", "uses true depth", "baseline"]
        )
        expect(table.locator("tbody td:last-child")).to_have_text(list("0001000"))
        page.get_by_role("button", name="backward").click()
        table.get_by_text("Success").dblclick()
        page.reload()
        expect(table.locator("b")).to_have_text(LEADERBOARD_ROW_NAMES[::-1])
        expect(page.locator("h2:visible").first).to_contain_text("backward · 6 cases, 2 scenes")
        expect(page.locator(".intro:visible").last).to_contain_text("Time runs backward")
        page.go_back()
        expect(table.locator("b")).to_have_text(LEADERBOARD_ROW_NAMES)


def test_table_cells_link_to_their_cases_worst_first(open_report, report):
    with open_report("groups?column=lpips") as page:
        row = page.locator(".heatmap:visible tr", has_text="View angle").first
        angle_range = row.locator("th").inner_text().split()[0]
        rival_link = row.locator("a").nth(2)
        displayed_mean = rival_link.inner_text()
        rival_link.click()
        expect(page.locator("[name=view_angle]")).to_have_value(angle_range)
        lpips_by_case = report.compute_case_means("lpips", "r0", "r1")
        case_ids = list_case_ids(page)
        assert 0 < len(case_ids) < 11
        assert case_ids == sorted(case_ids, key=lambda case_id: -lpips_by_case[case_id])
        assert f"{np.mean([lpips_by_case[case_id] for case_id in case_ids]):.3f}" == displayed_mean
        assert page.evaluate("scrollY") == 0

        page.click("nav >> text=Pairs")
        rival_rows = page.locator("[data-table=pairs]:visible tr", has_text="rival")
        rival_rows.filter(has_text="plain").locator("a").nth(5).click()
        rival_psnr_by_case = report.compute_case_means("psnr", "r0", "r1")
        plain_psnr_by_case = report.compute_case_means("psnr", "plain")
        psnr_difference_by_case = {
            case_id: rival_psnr_by_case[case_id] - plain_psnr_by_case[case_id]
            for case_id in rival_psnr_by_case
        }
        expect(page.locator("[name=minus]")).to_have_value("plain")
        assert list_case_ids(page) == sorted(
            psnr_difference_by_case, key=psnr_difference_by_case.get
        )
        expect(page.locator("#runs [aria-pressed=true]")).to_have_text(["rival, seed 0", "plain"])


def test_displayed_commands_run_and_contain_no_absolute_path(browser, report, cli, monkeypatch):
    monkeypatch.chdir(report.project_directory)
    with open_page(browser, report.site_directory.as_uri(), "cases?order=reversed&frame=2") as page:
        expect(page.locator("#tiles")).to_contain_text("3 of its 11 cases have a video")
        page.select_option("[name=order]", "")
        page.select_option("#map", "error")
        page.click("#case-list li:not(:has-text('video')) a")
        command_lines = page.locator(".command code").all_inner_texts()
    report_command, figure_command = map(shlex.split, command_lines)
    assert figure_command[-8:-2] == ["--runs", UNSAFE_TEXT, "o0", "--frames", "2", "--errors"]
    assert "4 with video" in cli(*report_command[1:], "--workers", 1).out
    cli(*figure_command[1:])
    assert (report.project_directory / "figure.pdf").exists()
    for path in report.site_directory.rglob("*.*[ls]"):  # the pattern matches .html, .css and .js
        assert str(report.project_directory).encode() not in path.read_bytes()


@pytest.mark.parametrize("has_clipboard_api", [True, False])
def test_copy_button_copies_the_latex_of_a_table(open_report, report, has_clipboard_api):
    with open_report("paper") as page:
        if not has_clipboard_api:  # an insecure context (remote HTTP) has no Clipboard API
            page.evaluate("Object.defineProperty(navigator, 'clipboard', {value: undefined})")
        copy_button = page.locator(".latex-source .copy").first
        copy_button.click()
        expect(copy_button).to_have_text("Copied")
        page.evaluate("document.body.appendChild(createElement('textarea')).focus()")
        page.keyboard.press("ControlOrMeta+v")
        expected_latex = (report.site_directory / "tables/leaderboard.tex").read_text()
        assert page.input_value("textarea").strip() == expected_latex.strip()
        expect(page.locator("[data-view=paper]")).to_contain_text("XeLaTeX or LuaLaTeX")


def test_guide_defines_every_term_and_page_shows_no_exception_text(open_report):
    with open_report("guide") as page:
        first_panel = page.locator("[data-view=leaderboard] .panel").first
        headings = first_panel.locator("th[data-key] button").all_text_contents()
        column_titles = {heading.strip().split("\xa0")[0] for heading in headings}
        assert len(column_titles) > 20
        other_terms = {"warp", "copy", "backward", "view_only", "mini", "± standard deviation"}
        defined_terms = page.locator("[data-view=guide] dt").all_inner_texts()
        for expected_term in column_titles | other_terms:
            assert any(term.startswith(expected_term) for term in defined_terms), expected_term
        assert "ModuleNotFound" not in page.content() and page.content().count("Not scored") == 1


def test_guide_explains_the_estimators_and_the_inputs_of_warp(browser, report):
    with open_page(browser, report.site_directory.as_uri(), "guide") as page:
        guide = page.locator("[data-view=guide]")
        for method_name in ("direct image alignment", "silhouette matching", "segmented"):
            expect(guide).to_contain_text(method_name)
        expect(guide.locator("dt:text-is('warp') + dd")).to_contain_text("given the requested time")
        expect(guide.locator("dt:text-is('copy') + dd")).not_to_contain_text("given the requested")


def test_viewer_is_keyboard_accessible(open_report):
    with open_report("cases?frame=0") as page:
        focused_ids = []
        for _ in range(22):
            page.keyboard.press("Tab")
            focused_ids.append(page.evaluate("document.activeElement.id"))
        assert "play" in focused_ids and focused_ids[6] == "skip"
        page.press("#skip", "Enter")
        expect(page.locator("#play")).to_be_focused()
        page.focus("#case-list a[aria-current]")
        page.keyboard.press("ArrowDown")
        expect(page.locator("#case-name")).to_have_text(list_case_ids(page)[1])
        assert page.evaluate("document.activeElement.title") == list_case_ids(page)[1]
        page.focus("#case .scroll")
        page.keyboard.press("ArrowRight")
        page.wait_for_function("document.activeElement.scrollLeft > 0")


def test_narrow_viewport_keeps_run_names_visible_and_scrolls_to_the_video(open_report):
    with open_report(viewport_width=390) as page:
        page.locator(".scroll:visible").first.evaluate("table => table.scrollLeft = 9999")
        assert 0 < page.locator("tbody b:visible").nth(1).bounding_box()["x"] < 100
        page.set_viewport_size({"width": 390, "height": 600})
        page.click("nav >> text=Cases")
        page.click("#case-list li:has-text('video') a")
        expect(page.locator("canvas").last).to_be_in_viewport(ratio=0.99)


@pytest.mark.parametrize("viewport_width", [390, 1280])
def test_every_view_fits_the_viewport_and_escapes_text(browser, report, viewport_width):
    with open_page(browser, report.site_directory.as_uri(), viewport_width=viewport_width) as page:
        for view_name in VIEW_NAMES:
            page.click(f"#tab-{view_name}")
            expect(page.locator(f"[data-view={view_name}]")).to_be_visible()
            if view_name != "guide":
                expect(page.locator(f"[data-view={view_name}]")).to_contain_text(UNSAFE_TEXT)
            assert page.evaluate("document.documentElement.scrollWidth") <= viewport_width
        expect(page.locator("#caption")).to_have_text(UNSAFE_TEXT)
        file_paths = page.eval_on_selector_all(
            "a.button", "links => links.map(link => link.getAttribute('href'))"
        )
        assert len(file_paths) > 25
        assert all((report.site_directory / path).stat().st_size for path in file_paths)


@pytest.mark.parametrize("is_served", [False, True])
def test_missing_file_is_named_in_an_error(browser, report, tmp_path, is_served):
    ignore_videos_and_first_chunk = shutil.ignore_patterns("*.mp4", "chunk_0.js")
    site_directory = shutil.copytree(
        report.site_directory, tmp_path / "site", ignore=ignore_videos_and_first_chunk
    )
    (site_directory / "data/chunk_1.js").write_text("")
    with serve_directory(site_directory) as server_url:
        base_url = server_url if is_served else site_directory.as_uri()
        with open_page(browser, base_url, "cases", is_strict=False) as page:
            expect(page.locator("#tiles")).to_contain_text(".mp4 is missing")
            for scene_index in (0, 1):
                page.select_option("[name=scene]", f"scene_00{scene_index}")
                expected_message = f"data/chunk_{scene_index}.js is missing"
                expect(page.locator("#chunk-error:visible")).to_contain_text(expected_message)
        (site_directory / "data/index.js").unlink()
        with open_page(browser, base_url, "cases", is_strict=False) as page:
            expect(page.locator("#index-error")).to_be_visible()
            page.click("#tab-pairs")
            expect(page.locator("[data-table=pairs]").first).to_be_visible()


@pytest.mark.slow
def test_figures_render_run_names_literally(report):
    for figure_name in ("by_pattern", "accuracy", "steps"):
        assert (
            (report.site_directory / f"figures/{figure_name}.pdf").read_bytes().startswith(b"%PDF")
        )
    assert r"$\frac$" in (report.site_directory / "figures/by_pattern.svg").read_text()
    has_font_notice = "missing glyphs" in (report.site_directory / "index.html").read_text()
    has_all_glyphs = find_font(convert_to_single_line(UNSAFE_TEXT))[1]
    assert has_font_notice != has_all_glyphs


def test_dataset_without_results_is_browsable(browser, dataset_root, tmp_path):
    write_report([dataset_root], tmp_path / "site", SINGLE_WORKER_CONFIG, previews=2)
    with open_page(browser, (tmp_path / "site").as_uri()) as page:
        for expected_text in ("bullettime_4", "traj000 → traj001", "Three balls in scene 1."):
            expect(page.locator("[data-view=dataset]")).to_contain_text(expected_text)
        page.set_viewport_size({"width": 1280, "height": 500})
        page.click(".gallery >> text=scene_001")
        expect(page.locator("#match-count")).to_have_text("21 of 42")
        expect(page.locator("#case-name")).to_contain_text("scene_001")
        expect(page.locator("canvas").first).to_be_in_viewport(ratio=0.9)
        page.wait_for_function("getElement('scrubber').value > 2")


@pytest.mark.usefixtures("disabled_plots")
def test_results_without_their_dataset_are_browsable(browser, tmp_path):
    document = create_document(["model"], settings={"psnr": {}})
    write_report(
        [write_document(document, tmp_path / "results")], tmp_path / "site", SINGLE_WORKER_CONFIG
    )
    with open_page(browser, (tmp_path / "site").as_uri(), "cases") as page:
        expect(page.locator("#tiles")).to_contain_text("dataset has moved")
        expect(page.locator("#by-frame svg")).to_be_visible()
        page.locator("#scrubber").fill("5")
        expect(page.locator("#position")).to_have_text("frame 5")

        case_list = page.locator("#case-list")
        case_list.evaluate("list => { timer = setInterval(() => list.scrollBy(0, 2000), 20) }")
        expect(case_list.locator("a")).to_have_count(210)  # items are appended while scrolling
        case_list.evaluate("list => { clearInterval(timer); list.scrollTop = 3000 }")
        page.click("#no-runs")  # run selection preserves the list's scroll position
        expect(case_list.locator("a").last).to_have_attribute("href", re.compile(r"\?show=$"))
        assert case_list.evaluate("list => list.scrollTop") == 3000
        page.click("#tab-guide")
        page.go_back()
        expect(case_list.locator("[aria-current]")).to_be_in_viewport(ratio=0.99)
        for _ in range(15):  # a notice has pushed the end of the list below the viewport
            page.keyboard.press("ArrowDown")
        expect(case_list.locator("[aria-current]")).to_be_in_viewport(ratio=0.98)
        page.set_viewport_size({"width": 2160, "height": 3840})
        page.reload()
        page.wait_for_function(
            "getElement('case-list').scrollHeight > getElement('case-list').clientHeight"
        )
