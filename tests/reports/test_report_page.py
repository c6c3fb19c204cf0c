"""The page in a real browser."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from project import Project, wait_until
from stored_runs import UNSAFE_NAMES, run_command, store_run

from faultcage.model.outcomes import Cause, Outcome
from faultcage.model.records import Fault, FaultSource, Result

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
expect.set_options(timeout=30_000)

XID = "NVRM: Xid (PCI:0000:3b:00): 31, Ch 00000008, intr 00000000. MMU Fault: ENGINE GRAPHICS faulted @ 0x7f21"
ILLEGAL = "CUDA error: an illegal memory access was encountered"
# The first two tests wait for each other, so that both are running when the line with no pid is logged.
LIST = f"""
    left $ touch left; until test -s klog; do sleep 0.02; done; sleep 0.3
    right $ until test -e left; do sleep 0.02; done; test -s klog || echo '{XID}' >> klog; sleep 0.3
    retried $ test -e tried || {{ touch tried; echo 'lost a race'; exit 1; }}
    add_float32 $ true
    add_bfloat16 $ echo {"long_" * 60}; echo 'add_kernel not implemented for BFloat16'; exit 1
    exp_float32 $ true
    exp_bfloat16 $ echo 'exp_kernel not implemented for BFloat16'; exit 1
    neg_float32 $ true
    neg_bfloat16 $ true
    scan_float32 $ echo '{ILLEGAL}'; exit 1
    scan_bfloat16 $ echo '{ILLEGAL}'; exit 1
    wedge $ touch sick.$CUDA_VISIBLE_DEVICES; echo 'CUDA error: the launch timed out and was terminated'; exit 1
"""


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture(scope="module")
def real_report(tmp_path_factory):
    """A real run on two simulated devices, with a device quarantine, a retry and an unattributed fault."""
    project = Project(tmp_path_factory.mktemp("real"))
    project.write_file("klog", "")
    health = ["--health", "test ! -e sick.$FAULTCAGE_DEVICE", "--kernel-log", "klog"]
    completed = project.run_list(LIST, "--devices", "0,1", "--per-device", "1", "--retries", "1", *health)
    project.kill_processes()
    run_command("report", project.latest, "--html", project.path / "report.html")
    return (project.path / "report.html").as_uri(), completed.rows


@pytest.fixture(scope="module")
def large_report(tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("large")
    outcomes = {name: Result(Outcome.FAIL, message=name, kernel_log_lines=name, duration=0.01) for name in UNSAFE_NAMES}
    outcomes |= {f"plain{number}": Result(Outcome.PASS, duration=number / 1000) for number in range(1300)}
    run_command(
        "report", store_run(run_directory, outcomes, log=b"<b>output</b>"), "--html", run_directory / "report.html"
    )
    return (run_directory / "report.html").as_uri()


@pytest.fixture(scope="module")
def port_report(tmp_path_factory):
    """A run with faults that other attempts follow at once, and with many names that differ in a dtype."""
    directory = tmp_path_factory.mktemp("port")
    outcomes = {
        "faulted": Result(Outcome.GPU_FAULT, Cause.MEMORY_FAULT, ILLEGAL, duration=0.01),
        "logged": Result(Outcome.PASS, duration=0.01),
        "next_on_0": Result(Outcome.PASS, duration=1),
        "next_on_1": Result(Outcome.PASS, duration=1),
        "import_cuda": Result(Outcome.ERROR, message="ImportError: no module"),
        "testSubFloat16": "pass",
        "testAddBFloat16": "pass",
        "cast_uint8": "pass",
        "cast_int8": "pass",
        "fft": Result(Outcome.FAIL, message="plan 12 is too large"),
        "ifft": Result(Outcome.FAIL, message="plan 345 is too large"),
    }
    for number in range(120):
        outcomes |= {f"op{number}_float32": "pass", f"op{number}_float64": "skip"}
    outcomes |= {"last_float16": "pass", "last_bfloat16": "fail"}
    kernel_result = Result(Outcome.GPU_FAULT, Cause.MEMORY_FAULT, "MMU fault", kernel_log_lines=XID)
    fault = Fault(1, 0.5, "box", "1", FaultSource.KERNEL_LOG, kernel_result, [2, 4], attributed_attempt_id=2)
    run_command("report", store_run(directory, outcomes, events=[fault]), "--html", directory / "report.html")
    return (directory / "report.html").as_uri()


@pytest.fixture
def open_page(browser):
    """Return a function that opens a URL in a new window. Fail the test if the page's script raises."""
    pages, errors = [], []

    def open_page(url, **options):
        pages.append(browser.new_page(**{"viewport": {"width": 1200, "height": 800}} | options))
        pages[-1].on("pageerror", lambda error: errors.append(error))
        pages[-1].goto(url)
        return pages[-1]

    yield open_page
    for page in pages:
        page.close()
    assert not errors


def get_table_names(page):
    return page.locator("#tests td.column-test").all_text_contents()


def get_focused_element(page):
    return page.locator(":focus")


def tab_to(page, target):
    for _ in range(60):
        if target.evaluate("node => node === document.activeElement"):
            return
        page.keyboard.press("Tab")
    pytest.fail("Tab never reaches it")


def find_point_with_tooltip(page, text):
    """Return a point on the timeline whose tooltip contains `text`."""
    page.locator("canvas").scroll_into_view_if_needed()
    scan = """(canvas, text) => {
        const box = canvas.getBoundingClientRect(), found = [];
        for (let y = 1; y < box.height; y += 12) for (let x = 1; x < box.width; x += 1) {
            canvas.dispatchEvent(new MouseEvent("mousemove", { clientX: box.x + x, clientY: box.y + y }));
            if (document.getElementById("tip").textContent.includes(text)) found.push({ x, y });
        }
        return found[found.length >> 1];
    }"""
    point = page.locator("canvas").evaluate(scan, text)
    assert point, f"no tip says {text!r}"
    return point


def test_a_filter_a_sort_and_a_page_survive_a_reload_and_back(open_page, large_report):
    page = open_page(large_report)
    search, outcome, matches = page.locator("#tests input"), page.get_by_label("Outcome"), page.locator("#matches")
    expect(matches).to_have_text("1310 tests, 10 failing")
    search.press_sequentially("PLAIN 12")
    page.get_by_role("button", name="ran for").click()
    page.locator("#tests").get_by_role("button", name="Next").click()
    slowest_first = [f"plain{number}" for number in reversed(range(1300)) if "12" in str(number)]
    assert get_table_names(page) == slowest_first[100:]

    page.reload()
    assert get_table_names(page) == slowest_first[100:] == get_table_names(open_page(page.url))
    expect(matches).to_have_text(f"{len(slowest_first)} of 1310 tests, 0 failing")
    page.locator("#totals [value=fail]").click()
    assert (search.input_value(), outcome.input_value(), len(get_table_names(page))) == ("", "fail", 10)

    page.go_back()
    expect(search).to_have_value("PLAIN 12")
    assert (outcome.input_value(), get_table_names(page)) == ("", slowest_first[100:])
    page.go_back()
    page.go_back()
    expect(page.locator("th[aria-sort]")).to_have_count(0)
    assert get_table_names(page) == slowest_first[::-1][:100]
    page.go_back()
    expect(search).to_have_value("")
    expect(matches).to_have_text("1310 tests, 10 failing")


def test_unsafe_names_stay_text_and_have_working_links(open_page, large_report):
    page = open_page(f"{large_report}#outcome=failing")
    assert get_table_names(page)[:6] == UNSAFE_NAMES[:6]
    links = page.locator("#tests tbody a").evaluate_all("links => links.map(link => [link.href, link.textContent])")
    for url, name in links:
        page.goto(url)
        page.wait_for_selector("dialog[open]")
        expect(page.locator("dialog h2")).to_have_js_property("textContent", name)
        assert page.locator("dialog pre").last.text_content() == "<b>output</b>"
    assert (len(links), page.title()) == (len(UNSAFE_NAMES), "all: 99.2% passed")
    assert page.locator("img, link, iframe, script[src], a:not([href^='#'])").count() == 0


def test_stale_or_invalid_link_shows_a_message(open_page, large_report):
    page = open_page(f"{large_report}#test=gone&row=length&outcome=crash&group=g0&sort=x&page=99&zoom=a_b&causes=-1")
    expect(page.locator("dialog")).to_contain_text("This run has no such test.")
    expect(page.locator("#matches")).to_have_text("0 of 1310 tests with the cause g0, 0 failing")
    expect(page.get_by_label("Outcome")).to_have_value("crash")


def test_causes_come_first_and_stay_expanded_after_a_reload(open_page, real_report):
    page = open_page(real_report[0])
    assert page.locator("section").first.get_attribute("id") == "causes"
    first = page.locator("#causes details").first
    expect(first.locator("summary")).to_contain_text("2 testsfail: * not implemented for BFloat16")
    first.locator("summary").click()
    page.reload()
    expect(first.get_by_label("Reason")).to_have_text("exited with status 1: add_kernel not implemented for BFloat16")
    first.get_by_role("link", name="Show 2 tests in the table").click()
    assert get_table_names(page) == ["add_bfloat16", "exp_bfloat16"]


def test_a_search_selects_a_device_and_an_outcome(open_page, real_report):
    url, rows = real_report
    page = open_page(url)
    for search, column, value in [("cuda 1", "device", "1"), ("gpu_fault", "outcome", "gpu_fault")]:
        page.locator("#tests input").fill(search)
        ran = [name for name, row in rows.items() if column == "outcome" or row["attempts"] != "0"]
        assert get_table_names(page) == [name for name in ran if rows[name][column] == value] != []
    page.locator("#tests input").fill("error")
    assert get_table_names(page) == []
    page.locator("#tests input").fill('"error" illegal')
    assert get_table_names(page) == ["scan_float32", "scan_bfloat16"]


def test_bar_opens_its_test_and_device_quarantine_has_a_tooltip(open_page, real_report):
    page = open_page(real_report[0])
    find_point_with_tooltip(page, "retired")
    point = find_point_with_tooltip(page, "retried\nfail, held the device for")
    page.locator("canvas").click(position=point)
    dialog = page.locator("dialog")
    expect(dialog.locator("h2")).to_have_text("retried")
    expect(dialog).to_contain_text("flaky ran for")
    assert [text.split()[0] for text in dialog.locator("li").all_text_contents()][-2:] == ["fail", "pass"]
    page.go_back()
    expect(dialog).to_be_hidden()

    page.locator("canvas").drag_to(page.locator("canvas"), source_position=point, target_position={"x": 99, "y": 9})
    page.reload()
    page.get_by_role("button", name="Show the whole run").click()
    assert "zoom" not in page.url


def test_unattributed_fault_names_its_candidates_and_has_no_command(open_page, real_report):
    page = open_page(real_report[0])
    page.locator("#tests").get_by_role("link", name="(fault 1)").click()
    dialog = page.locator("dialog")
    assert {"left", "right"} <= set(re.findall(r"\w+", dialog.get_by_label("Reason").text_content()))
    expect(dialog.get_by_label("Kernel log")).to_contain_text("31, Ch 00000008")
    assert dialog.get_by_role("button", name="Copy").count() == 0
    dialog.get_by_role("link", name="memory_fault that no test is blamed for").click()
    expect(get_focused_element(page)).to_have_text("Tests")
    assert get_table_names(page) == ["(fault 1)"]


def test_the_matrix_has_totals_shows_a_test_that_always_faults_and_opens_a_cell(open_page, real_report):
    page = open_page(real_report[0])
    matrix = page.locator("#matrices")
    assert matrix.locator("td.name").all_text_contents() == ["add_*", "exp_*", "scan_*"]
    assert matrix.locator(".totals td").all_text_contents() == ["3 of 4", "1 of 4", "4 of 8"]
    assert matrix.locator("tbody .total").all_text_contents() == ["1 of 2", "1 of 2", "2 of 2"]
    matrix.get_by_role("checkbox").uncheck()
    matrix.get_by_role("link", name="scan_*, float32").click()
    page.reload()
    expect(page.locator("dialog h2")).to_have_text("scan_float32")
    assert matrix.locator("td.name").count() == 4


def test_the_keyboard_reaches_a_failure_and_copies_its_command(open_page, real_report):
    page = open_page(real_report[0])
    tab_to(page, page.locator("#totals [value=fail]"))
    page.keyboard.press("Enter")
    expect(get_focused_element(page)).to_have_text("Tests")
    tab_to(page, page.locator("#tests tbody a").first)
    page.keyboard.press("Enter")
    tab_to(page, page.get_by_role("button", name="Copy"))
    page.keyboard.press("Enter")
    expect(get_focused_element(page)).to_have_text("Copied")
    page.keyboard.press("Tab")
    command = get_focused_element(page).text_content()
    assert command.startswith("runtests --list list.txt") and command.endswith(" add_bfloat16")
    page.keyboard.press("Escape")
    expect(get_focused_element(page)).to_have_text("add_bfloat16")
    assert "test=" not in page.url
    page.locator("#tests input").press("Control+V")
    expect(page.locator("#tests input")).to_have_value(command)


def test_nothing_is_cut_off_on_a_phone(open_page, real_report):
    page = open_page(real_report[0], viewport={"width": 390, "height": 844}, has_touch=True, is_mobile=True)
    find_overflowing = """nodes => nodes.filter(node => node.scrollWidth > node.clientWidth + 1
        || node.getBoundingClientRect().right > 390).map(node => node.outerHTML.slice(0, 80))"""
    page.locator("#causes summary").first.tap()
    page.locator("#tests").get_by_role("link", name="add_bfloat16").tap()
    expect(page.locator("dialog pre").last).to_contain_text("long_" * 60)
    assert page.locator("html, dialog, pre, .copy, #causes .panel, #tests .panel").evaluate_all(find_overflowing) == []
    page.get_by_role("button", name="Close").tap()
    page.locator("canvas").tap(position=find_point_with_tooltip(page, "left\n"))
    expect(page.locator("dialog h2")).to_have_text("left")


def find_fault_marker_pixels(page):
    """Return, for each lane, the leftmost and rightmost pixel that a fault marker paints above the bars."""
    find_pixels = """canvas => {
        const colors = readOutcomeColors();
        const pixels = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data;
        const toHex = offset => "#" + [0, 1, 2].map(i => pixels[offset + i].toString(16).padStart(2, "0")).join("");
        return data.timeline.lanes.flatMap(lane => {
            const points = [];
            for (let x = 0; x < canvas.width; x++) for (let y = lane.top - 10; y < lane.top - 1; y++) {
                if (toHex(4 * (y * canvas.width + x)) === colors.gpu_fault) points.push({ x, y });
            }
            return [points[0], points.at(-1)];
        });
    }"""
    return page.locator("canvas").evaluate(find_pixels)


def test_fault_marker_opens_the_test_that_faulted_and_not_the_attempt_below_it(open_page, port_report):
    page = open_page(port_report)
    points = find_fault_marker_pixels(page)
    for point, expected_name in zip(points, ["faulted", "faulted", "logged", "logged"], strict=True):
        page.locator("canvas").click(position=point)
        expect(page.locator("dialog[open] h2")).to_have_text(expected_name)
        page.keyboard.press("Escape")


def test_marker_of_an_unattributed_fault_opens_its_own_row(open_page, real_report):
    page = open_page(real_report[0])
    page.locator("canvas").click(position=find_point_with_tooltip(page, "(fault 1)\n"))
    expect(page.locator("dialog[open] h2")).to_have_text("(fault 1)")


def test_search_matches_phrases_exact_dtypes_and_group_titles(open_page, port_report):
    page = open_page(port_report)
    group_title = page.locator("#causes .title", has_text="plan").text_content()
    assert "*" in group_title
    expected_names = {
        "CUDA error": ["faulted"],
        "error": ["import_cuda"],
        "gpu_fault illegal": ["faulted"],
        "float16": ["testSubFloat16", "last_float16"],
        "bfloat16": ["testAddBFloat16", "last_bfloat16"],
        "int8": ["cast_int8"],
        group_title: ["fft", "ifft"],
    }
    for search, expected in expected_names.items():
        page.locator("#tests input").fill(search)
        assert get_table_names(page) == expected, search


def test_next_page_starts_at_its_first_row(open_page, port_report):
    page = open_page(port_report)
    page.locator("#tests").get_by_role("button", name="Next").click()
    expect(page.locator("#tests .pager")).to_contain_text("101 to 200")
    expect(page.locator("#tests tbody tr").first).to_be_in_viewport(ratio=1)


def test_shared_link_scrolls_to_the_view_that_was_changed_last(open_page, port_report):
    options = {"viewport": {"width": 1200, "height": 300}}
    sender = open_page(port_report, **options)
    selectors_by_url = {}

    def record_next_url(selector):
        wait_until(lambda: sender.evaluate("location.href") not in (port_report, *selectors_by_url))
        selectors_by_url[sender.evaluate("location.href")] = selector

    sender.locator("#causes summary").last.click()
    record_next_url("#causes details[open] summary")
    sender.locator("#tests input").fill("op1")
    record_next_url("#tests input")
    sender.locator("#matrices input[type=search]").fill("op")
    record_next_url("#matrices h2")
    selectors_by_url[f"{port_report}#zoom=0_0.5"] = "#timeline h2"
    reused_tab = open_page(port_report, **options)
    for url, selector in selectors_by_url.items():
        expect(open_page(url, **options).locator(selector)).to_be_in_viewport()
        reused_tab.goto(url)
        expect(reused_tab.locator(selector)).to_be_in_viewport()


def test_matrix_puts_failing_rows_before_rows_that_only_differ(open_page, port_report):
    page = open_page(port_report)
    row_names = page.locator("#matrices td.name")
    assert row_names.all_text_contents()[:2] == ["last_*", "op0_*"]
    page.locator("#matrices").get_by_role("checkbox").uncheck()
    assert row_names.all_text_contents()[:2] == ["last_*", "op0_*"]


def test_operator_expands_to_links_that_open_its_tests(open_page, tmp_path):
    message = "NotImplementedError: Could not run 'aten::histc' with arguments from the 'NPU' backend"
    outcomes = {"add": "pass", "histc_small": Result(Outcome.ERROR, message=message)}
    run_command("report", store_run(tmp_path, outcomes), "--html", tmp_path / "report.html")
    page = open_page((tmp_path / "report.html").as_uri())
    expect(page.locator("#operators h2")).to_have_text("1 operator: 1 missing")
    page.locator("#operators summary", has_text="histc").click()
    page.locator("#operators a").click()
    expect(page.locator("#test-name")).to_contain_text("histc_small")
