"""The report page in headless Chromium."""

import shutil

import pytest
from report_records import HOSTILE, balanced, hostile, huge, record, skewed, task

from minimr.report.rendering import write_report
from minimr.report.verdict import judge_all

playwright = pytest.importorskip("playwright.sync_api", reason="the browser tests need playwright")
expect = playwright.expect

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="the browser tests need chromium on PATH")


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens the page of some records. Any console message, dialog or request for another file fails the test."""
    path, troubles = tmp_path / "report.html", []
    page = browser.new_page(viewport={"width": 1200, "height": 1400})
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda trouble: troubles.append(trouble))
    page.on("request", lambda request: request.url == path.as_uri() or troubles.append(request.url))

    def open_page(*records):
        write_report(judge_all(records), str(path))
        page.goto(path.as_uri())
        return page

    yield open_page
    page.close()
    assert troubles == []


def point_at(page, label, share):
    """Moves to the lane with this label, `share` of the way across the timeline."""
    timeline = page.locator(".timeline").first
    timeline.get_by_text(label, exact=True).scroll_into_view_if_needed()
    lane, whole = timeline.get_by_text(label, exact=True).bounding_box(), timeline.bounding_box()
    page.mouse.move(whole["x"] + share * whole["width"], lane["y"] + lane["height"] / 2, steps=2)


def drag(page, label, start, end):
    point_at(page, label, start)
    page.mouse.down()
    point_at(page, label, end)
    page.mouse.up()


def test_hover_and_zoom(visit):
    page = visit(skewed())
    ticks = page.locator(".timeline .tick")
    expect(page.locator(".callout")).to_contain_text("slowest: key 'guest'")
    point_at(page, "reducer 2", 0.5)
    expect(page.locator("#tip")).to_contain_text("Reducer 2")
    expect(page.locator("#tip")).to_contain_text("70,000 in")
    point_at(page, "reducer 0", 0.5)
    expect(page.locator("#tip")).to_be_hidden()

    drag(page, "reducer 0", 0.21, 0.26)
    expect(ticks.first).to_contain_text("1.")
    expect(ticks.last).to_contain_text("1.")
    point_at(page, "reducer 0", 0.5)
    expect(page.locator("#tip")).to_contain_text("Reducer 0")
    page.get_by_role("button", name="Reset").click()
    expect(ticks.last).to_have_text("8 s")
    page.get_by_role("button", name="Zoom in").click()
    expect(ticks.first).to_have_text("2 s")

    page.get_by_role("button", name="By worker").click()
    expect(page.locator(".timeline .lane")).to_have_text([f"worker {n}" for n in range(4)])


def test_retries_spills_and_takeovers_are_marked(visit):
    tasks = [
        task("reduce", 0, 0, 1, state="lost", error="killed"),
        task("reduce", 0, 1, 4, attempt=2, spills=[2]),
        task("reduce", 0, 3, 4, 1, takeover=1, taken_from=0),
    ]
    page = visit(record(tasks))
    for mark in ("failed", "retry", "spilled", "takeover"):
        expect(page.locator(f".timeline .{mark}")).to_be_visible()


def test_compared_runs_zoom_together(visit):
    page = visit(skewed(), balanced())
    page.get_by_role("button", name="Zoom in").click()
    for timeline in range(2):
        expect(page.locator(".timeline").nth(timeline).locator(".tick").first).to_have_text("2 s")


def test_users_text_stays_text(visit):
    page = visit(hostile())
    point_at(page, "map, worker 0", 0.15)
    expect(page.locator("#tip")).to_contain_text(HOSTILE[:37])
    assert page.locator("img").count() == 0


@pytest.mark.parametrize("made", [skewed(), hostile("failed"), record([])])
def test_a_narrow_page_does_not_scroll_sideways(visit, made):
    page = visit(made)
    page.set_viewport_size({"width": 360, "height": 700})
    page.reload()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_no_words_of_a_chart_are_cut_off_at_400_pixels(visit):
    made = skewed(key="'a key that has a rather long name'", name="the step with the long name")
    made["steps"].append(made["steps"][0] | {"tasks": []})
    page = visit(made)
    page.set_viewport_size({"width": 400, "height": 700})
    page.reload()
    outside = """texts => texts.filter(text => {
        const [own, chart] = [text, text.ownerSVGElement].map(node => node.getBoundingClientRect());
        return own.left < chart.left - 1 || own.right > chart.right + 1;
    }).map(text => text.textContent)"""
    expect(page.locator(".timeline").get_by_text("load", exact=True)).to_be_visible()
    assert page.locator("svg text").evaluate_all(outside) == []


def test_the_keyboard_does_all_that_the_pointer_does(visit):
    page = visit(skewed())
    tip, ticks, reset = (
        page.locator("#tip"),
        page.locator(".timeline .tick"),
        page.get_by_text("Reset", exact=True),
    )
    reset.focus()
    for key, words in [
        ("Tab", ""),
        ("ArrowDown", "Reducer 2"),
        ("ArrowDown", "Reducer 3"),
        ("PageUp", "map task 0"),
    ]:
        page.keyboard.press(key)
        expect(tip).to_contain_text(words)
    page.keyboard.press("Escape")
    page.keyboard.press("+")
    expect(ticks.first).to_have_text("2 s")
    page.keyboard.press("Shift+ArrowRight")
    expect(ticks.first).to_have_text("3 s")
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("Enter")
    expect(ticks.first).to_have_text("0 s")
    expect(reset).to_be_focused()
    for key in ("Tab", "Tab", "ArrowRight", "ArrowRight"):
        page.keyboard.press(key)
    expect(tip).to_contain_text("reducer 2records in and out70,100")


def test_the_fullest_of_200_reducers_is_one_click_away(visit):
    tasks = [
        task("reduce", n, n / 50, (n + 1) / 50, 0, records_in=9000 if n == 137 else 100) for n in range(200)
    ]
    page = visit(record(tasks))
    expect(page.locator(".timeline .lane.blamed")).to_have_text("reducer 137")
    page.get_by_role("button", name="reducer 137 is fullest").click()
    expect(page.locator("#tip")).to_contain_text("Reducer 137")
    expect(page.locator(".timeline .chosen")).to_be_in_viewport()


def test_all_of_a_long_failure_can_be_opened(visit):
    message = f"ValueError: `types` {'x' * 30_000} the end\n  in rows.csv, line 7, on the record {{'a': …"
    error = (
        f"{message}\n  in the step 'count'\n\nTraceback (most recent call last):\n  File \"own.py\", line 3"
    )
    failed = task("map", 0, 0, 1, state="failed", error=message, failed_on="{'a': 1, 'last column': 36}")
    header = visit(record([failed]) | {"state": "failed", "error": error}).locator("header")
    for summary in header.get_by_text("The whole").all():
        summary.click()
    shown = header.inner_text()
    assert all(
        words in shown for words in ("the end", "rows.csv, line 7", '"own.py", line 3', "'last column': 36")
    )
    assert "ValueError: types x" in shown and "\\n" not in shown


def test_a_page_that_opens_with_no_room_is_drawn_later(visit):
    page = visit(skewed())
    page.set_viewport_size({"width": 1, "height": 1})
    page.reload()
    page.set_viewport_size({"width": 800, "height": 700})
    expect(page.locator(".callout")).to_be_visible()


def test_ten_thousand_tasks_stay_usable(visit):
    page = visit(huge())
    assert page.locator("*").count() < 1000
    point_at(page, "map, worker 3", 0.3)
    expect(page.locator("#tip")).to_contain_text("map task")
    drag(page, "map, worker 3", 0.3, 0.32)
    expect(page.locator(".timeline .tick").first).not_to_have_text("0 s")


def test_a_tooltip_goes_when_the_page_scrolls(visit):
    page = visit(skewed())
    page.set_viewport_size({"width": 1200, "height": 400})
    page.get_by_role("button", name="is fullest").click()
    expect(page.locator("#tip")).to_be_visible()
    page.evaluate("scrollTo(0, 0)")
    expect(page.locator("#tip")).to_be_hidden()


def test_every_cell_and_bad_record_can_be_read_at_400_pixels(visit):
    made = skewed(name="a step with a long name, at a_long_file.py:120", records_in=10**9, records_out=10**8)
    note = {"file": "/data/" * 12, "line": 7, "cause": "KeyError: 'price'", "text": '{"name":"value"},' * 20}
    page = visit(made | {"bad_records": 1, "bad_record_samples": [note]})
    page.set_viewport_size({"width": 400, "height": 700})
    page.reload()
    cut_off = """nodes => nodes.filter(node => node.textContent.trim() &&
        (node.scrollWidth > node.clientWidth || node.getBoundingClientRect().right > 400)
    ).map(node => node.textContent)"""
    assert page.locator("td, .bad > *").evaluate_all(cut_off) == []
    assert page.locator(".bad pre").bounding_box()["width"] > 300


def test_a_run_without_tasks_has_no_timeline(visit):
    assert visit(record([])).locator(".timeline").count() == 0
    expect(visit(record([]), skewed()).locator(".timeline svg")).to_have_count(1)
