"""Pages and charts, the pages in a real browser."""

import shutil
from base64 import b64decode
from itertools import combinations, pairwise
from xml.etree import ElementTree

import pytest
from made_up import gemms, profile_of, stored, timed
from matplotlib.image import imread
from playwright.sync_api import sync_playwright

from roofcast.cli.app import main
from roofcast.cli.report.output import CHARTS
from roofcast.cli.report.reports import comparison_charts
from roofcast.roofline.api import Workload
from roofcast.roofline.cards.by_name import card_named
from roofcast.roofline.cards.compare import compare_figures
from roofcast.roofline.compare.gpus import Offer, SideBySide, outcome_of
from roofcast.roofline.operations import Read
from roofcast.roofline.profiles.profile import Device
from roofcast.roofline.schema.job import Job

JOB = ["--weights", "fp8", "--concurrency", "8", "--input-len", "256", "--output-len", "16", "--max-num-seqs", "16"]
ODD_NAME = "_$\\x$ </title><script>document.title='run'</script><img src=x> & \x07显卡" + "W" * 60
TEXT_BOXES = """() => [...document.querySelectorAll('text')].map(text => {
    const box = text.getBoundingClientRect();
    return [text.textContent, box.left, box.top + 0.15 * box.height, box.right, box.bottom - 0.15 * box.height];
})"""


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        pytest.skip("needs Chromium or Chrome on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def opened(browser, tmp_path):
    """Runs a command and opens its page, which must load whole, offline and without error, and fit any screen."""

    def opened(*arguments):
        path = tmp_path / "report.html"
        assert main([*map(str, arguments), "-o", str(path)]) == 0
        page, events = browser.new_page(offline=True), []
        page.on("request", lambda request: events.append(request.url))
        page.on("console", lambda message: events.append(message.text))
        page.on("pageerror", events.append)
        page.goto(path.as_uri())
        assert events == [path.as_uri()]
        assert page.evaluate("document.documentElement.scrollHeight") < 4500
        page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        for width in (360, 800, 1280):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        return page

    return opened


def charts_of(page):
    return {section.get_attribute("id") for section in page.locator("details[id]").all()}


def assert_labels_are_clear(page):
    for source in [image.get_attribute("src") for image in page.locator("img").all()]:
        svg = b64decode(source.partition(",")[2]).decode()
        page.set_content(f"<body style='margin: 0'>{svg[svg.index('<svg') :]}")
        frame, boxes = page.locator("svg").bounding_box(), page.evaluate(TEXT_BOXES)
        for text, left, top, right, bottom in boxes:
            assert 0 <= left <= right <= frame["width"], text
            assert 0 <= top <= bottom <= frame["height"], text
        for one, other in combinations(boxes, 2):
            apart = one[3] <= other[1] or other[3] <= one[1] or one[4] <= other[2] or other[4] <= one[2]
            assert apart, (one[0], other[0])


def test_a_comparison_leads_with_the_answer_and_has_every_chart(opened):
    page = opened("compare", "h100-sxm", "2xl40s", "rtx-4090", "--model", "Qwen3-32B", "--price", "1,2,3", *JOB)
    assert page.inner_text("h1") == "1 × H100 SXM serves Qwen/Qwen3-32B at the lowest cost"
    best = page.locator(".tile.best")
    assert "H100 SXM" in best.inner_text()
    assert best.bounding_box()["y"] < 500
    assert charts_of(page) == set(CHARTS) - {"load", "frontier"}
    assert page.locator("td .mark.borrowed").count() > 0
    assert_labels_are_clear(page)


def test_a_plan_has_its_launch_command_and_the_charts_of_the_card_that_won(opened):
    page = opened("plan", "Qwen3-30B-A3B", "--gpu", "l40s,b200", "--price", "9,1", "--tpot-slo", 50, "--optimize", *JOB)
    assert page.inner_text("h1") == "Qwen/Qwen3-30B-A3B on 1 × B200"
    assert page.locator("pre").first.inner_text().startswith("vllm serve")
    assert page.locator("#roofline img").get_attribute("alt") == "Rooflines: Qwen3-30B-A3B on B200"
    assert charts_of(page) == set(CHARTS) - {"load"}
    page.set_viewport_size({"width": 360, "height": 800})
    flags = page.locator("pre span", has_text="--")
    assert flags.evaluate_all("spans => spans.length > 5 && spans.every(span => span.getClientRects().length == 1)")
    assert_labels_are_clear(page)


def test_a_narrow_lead_is_a_tie_and_the_page_states_what_it_rests_on(opened):
    traffic = "--rate 9 --peak-rate 12 --growth 0.1 --cache-hit 0.25 --spare 1 --input-len 300 --output-len 100"
    cards = "h100-sxm h100-nvl t4 --model Qwen3-32B --weights int4 --tp 1 --pp 1 --price 2.5,2.4,0.3"
    page = opened("compare", *cards.split(), *traffic.split())
    assert " tie for " in page.inner_text("h1")
    assert page.locator(".tile.tied").count() == 2
    assert "GiB short" in page.inner_text(".tile.fails")
    assert "borrowed timings" in page.locator(".tile", has_text="NVL").inner_text()
    assert "This is a forecast" in page.inner_text("header")
    assumed = page.locator("details", has_text="What was assumed").inner_text()
    assert all(
        f"{flag} \t{value} " in assumed.replace("\n", " ") for flag, value in pairwise(traffic.split()) if "--" in flag
    )
    assert "your load" in page.inner_text("#load")
    brightness = "getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]"
    page.emulate_media(color_scheme="dark")
    assert int(page.evaluate(brightness)) < 50
    page.emulate_media(media="print")
    assert int(page.evaluate(brightness)) == 255


def test_eight_cards_fit_a_printed_page(opened):
    page = opened("compare", "h100-sxm", "l40s", "rtx-pro-6000-server", "b200", "h200-sxm", "a100-sxm-80", "l4", "t4")
    page.emulate_media(media="print")
    page.set_viewport_size({"width": 700, "height": 1000})
    assert page.evaluate(
        "[...document.querySelectorAll('.scrolls, td')].every(box => box.scrollWidth <= box.clientWidth + 1)"
    )


def test_a_name_stays_text_in_a_page_and_its_charts(opened):
    device = Device(name=ODD_NAME, memory_bytes=2**36, versions={"<b>": "<i>"})
    page = opened("show", stored(profile_of(gemms(), device)))
    assert ODD_NAME.replace("\x07", "\ufffd") in page.inner_text("h1")
    assert page.locator("script, b, i, img:not([alt])").count() == 0
    assert_labels_are_clear(page)


def test_a_partial_profile_has_only_the_charts_that_it_can_fill(opened):
    page = opened("show", stored(profile_of([timed(Read("fp32", 2**30))], Device(name="Z9000", kind="cpu"))))
    assert page.inner_text("h1") == "Z9000 reaches 1,675 GB/s"
    assert charts_of(page) == {"bandwidth"}


def test_charts_export_as_png_and_svg(tmp_path):
    assert main(["show", "l4", "-o", str(tmp_path / "roof.PNG")]) == 0
    assert imread(tmp_path / "roof.PNG").shape[1] > 1000
    assert main(["show", str(stored(profile_of(gemms()))), "--chart", "all", "-o", str(tmp_path / "x.svg")]) == 0
    assert {path.stem for path in tmp_path.glob("x-*.svg")} == {f"x-{name}" for name in CHARTS[:5]}
    assert "H100 SXM (probed: library)" in ElementTree.parse(tmp_path / "x-matmul.svg").getroot().itertext()


def test_one_page_is_refused_for_many_cases(tmp_path, capsys):
    assert main(["plan", "--cases", "cases.csv", "-o", str(tmp_path / "plan.html")]) == 2
    assert "one question" in capsys.readouterr().err


def test_the_charts_plot_what_was_measured():
    card = card_named(str(stored(profile_of([timed(Read("fp32", 2**32), 0.8), *gemms(0.5)]))))
    job = Job("Qwen3-8B", [Workload(input_len=2048, output_len=8)], sweep=True)
    outcome = outcome_of(job, Offer(card))
    charts = {
        chart.name: chart.plots
        for chart in comparison_charts(SideBySide([card], compare_figures([card]), job, [outcome]))
    }
    lines = {line.label: line for line in charts["roofline"][0].lines}
    roof = lines["measured"]
    assert (roof.stroke, roof.points[-1][1]) == ("solid", pytest.approx(494.5, rel=1e-3))
    assert roof.points[0][1] / roof.points[0][0] == pytest.approx(0.8 * 3.35)
    # One user does two FLOPs with each two-byte weight, and the made-up kernels run at half of the peak.
    assert lines["decode linear layers"].points == [pytest.approx((1, 3.35 / 2), rel=0.05)]
    assert lines["prefill linear layers"].points[0][1] == pytest.approx(494.5, rel=0.05)
    assert sum(charts["memory"][0].bars[0].parts.values()) == pytest.approx(card.gpu.memory_bytes / 2**30)
    for name, peak in (("bandwidth", 3350), ("matmul", 989), ("attention", 3350)):
        rated = next(line for line in charts[name][0].lines if line.label == "H100 SXM, datasheet")
        assert rated.points[0][1] == pytest.approx(peak, rel=1e-3)
    assert "bf16 datasheet, 989" in lines
