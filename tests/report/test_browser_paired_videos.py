"""Test the reports of plain directories and imported videos in Chromium."""

import io
import shlex
from urllib.parse import quote

import pytest
from PIL import Image

from blenderobj_eval.execution.executor import ExecutionConfig
from blenderobj_eval.report.site.writer import write_report
from tests.clip_files import create_frames, write_clip
from tests.report.browsing import (
    BROWSER_TIMEOUT_MS,
    GROUND_TRUTH_CANVAS_SELECTOR,
    list_case_ids,
    open_page,
)
from tests.report.paired_videos import (
    TARGET_SPECS,
    UNSAFE_COLUMN_NAME,
    UNSAFE_COLUMN_VALUE,
    get_gray_level,
)

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=BROWSER_TIMEOUT_MS)


@pytest.fixture(scope="module")
def site_urls(plain_project_directory, mixed_project_directory, tmp_path_factory):
    input_paths_by_site_name = {
        "plain": plain_project_directory / "results",
        "mixed": mixed_project_directory / "results",
        "plain dataset": plain_project_directory / "truth",
        "mixed dataset": mixed_project_directory / "dataset",
    }
    urls_by_name = {}
    for site_name, input_path in input_paths_by_site_name.items():
        site_directory = tmp_path_factory.mktemp("site")
        report = write_report([input_path], site_directory, ExecutionConfig(worker_count=1))
        urls_by_name[site_name] = report.index.parent.as_uri()
    return urls_by_name


def read_upper_gray_level(canvas):
    """Return the gray level of one pixel in the upper half of a screenshot of `canvas`."""
    image = Image.open(io.BytesIO(canvas.screenshot())).convert("L")
    return image.getpixel((image.width // 2, image.height // 5))


@pytest.mark.parametrize("viewport_width", [1280, 390])
@pytest.mark.parametrize("site_name", ["plain", "mixed", "plain dataset", "mixed dataset"])
def test_every_tab_fits_the_viewport_and_shows_no_missing_value(
    browser, site_urls, site_name, viewport_width
):
    with open_page(browser, site_urls[site_name], viewport_width=viewport_width) as page:
        for tab in page.locator("nav a").all():
            tab.click()
            expect(tab).to_have_attribute("aria-current", "page")
            assert page.evaluate("document.documentElement.scrollWidth") <= viewport_width
            body_text = page.locator("body").inner_text()
            assert not any(word in body_text for word in ("null", "undefined", "NaN", "None°"))


def test_player_uses_frame_count_and_frame_rate_of_each_case(browser, site_urls):
    with open_page(browser, site_urls["plain"], "cases") as page:
        canvas = page.locator(GROUND_TRUTH_CANVAS_SELECTOR)
        for case_id, spec in TARGET_SPECS.items():
            page.evaluate("hash => (location.hash = hash)", f"cases/{quote(case_id)}?frame=99")
            expect(page.locator("#case-name")).to_have_text(case_id)
            expect(canvas).to_have_attribute("data-frame", str(spec.frame_count - 1))
            assert abs(read_upper_gray_level(canvas) - get_gray_level(spec.frame_count - 1)) < 8
            has_frame_rate = spec.file_format in ("mp4", "mkv")
            assert (
                "rate is unknown" not in page.locator("#playback").text_content()
            ) == has_frame_rate
            expect(page.locator("#by-frame svg")).to_be_visible()
        for selector in (
            "canvas[aria-label=source]",
            "#tab-groups",
            "[name=scene]",
            "#cameras svg",
        ):
            expect(page.locator(selector)).to_have_count(0)
        expect(page.locator("#scene-time")).to_be_hidden()
        assert page.locator("#map option").all_inner_texts() == ["No maps", "Pixel errors"]
        assert "View angle" not in page.locator("#filters").inner_text()


def test_viewer_shows_the_optional_inputs(browser, site_urls):
    with open_page(browser, site_urls["mixed"], "cases/a%201.5?map=regions&frame=8") as page:
        expect(page.locator("canvas[aria-label=regions]")).to_have_attribute("data-frame", "8")
        expect(page.locator(".legend")).to_contain_text("the mask")
        expect(page.locator("#playback")).to_contain_text(
            "6 frames of 48×32. It is shown uncropped"
        )
        expect(page.locator("#caption")).to_have_text("A cup falls.")
        expect(page.locator("#position")).to_have_text("frame 8 · source frame 0")
        expect(page.locator("#cameras")).to_contain_text("in the cameras' unit")
        expect(page.locator("#case-metadata")).to_contain_text(
            f"{UNSAFE_COLUMN_NAME}: {UNSAFE_COLUMN_VALUE}"
        )


def test_user_columns_filter_the_cases(browser, site_urls):
    with open_page(browser, site_urls["mixed"], "groups") as page:
        page.locator(".heatmap:visible tr", has_text="onerror").locator("a").first.click()
        expect(page.locator("#match-count")).to_have_text("1 of 4")
        assert list_case_ids(page) == ["a 1.5"]
        page.locator("#filters").get_by_label(UNSAFE_COLUMN_NAME).select_option("easy")
        page.locator("select[name^=group_sort]").first.select_option("no")
        assert sorted(list_case_ids(page)) == ["b#&%", "d"]
        expect(page.locator("#filter-error")).to_be_empty()


def test_dataset_tab_links_to_its_cases(browser, site_urls):
    with open_page(browser, site_urls["plain dataset"]) as page:
        page.locator(".letterboxed a", has_text="b#&%").click()
        expect(page.locator("#case-name")).to_have_text("b#&%")
        expect(page.locator("#figure")).to_contain_text("--case 'b#&%'")
        expect(page.locator("#map")).to_be_hidden()


def test_displayed_commands_work_for_an_id_with_a_leading_hyphen(
    browser, cli, monkeypatch, tmp_path
):
    write_clip(tmp_path / "truth", "-abc", create_frames())
    monkeypatch.chdir(tmp_path)
    cli("report", "truth", "--out", "site", "--previews", 0)
    with open_page(browser, (tmp_path / "site").as_uri(), "cases") as page:
        expect(page.locator(".command code")).to_have_count(2)
        report_command, figure_command = map(
            shlex.split, page.locator(".command code").all_inner_texts()
        )
    assert "1 with video" in cli(*report_command[1:]).out
    assert "figure.pdf: 1 case" in cli(*figure_command[1:]).out
