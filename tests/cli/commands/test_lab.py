"""`compare` and `check`, as a user runs them."""

import csv
import io
import json
import subprocess
import sys

import pytest
from made_up import DEVICE, gemms, profile_of, stored, timed
from markdown_it import MarkdownIt
from msgspec.structs import replace

from roofcast.cli import terminal
from roofcast.cli.app import main
from roofcast.roofline.operations import Read
from roofcast.roofline.profiles.profile import Device
from roofcast.roofline.profiles.store import save_profile

CARDS = ("h100-sxm", "l40s", "rtx-pro-6000-server")
SMALL_JOB = ("--model", "Qwen3-32B", "--concurrency", 4, "--input-len", 128, "--output-len", 16)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def saved(tmp_path):
    def saved(name, share=0.6, device=DEVICE):
        save_profile(profile_of([timed(Read("fp32", 2**32), share), *gemms(share)], device), tmp_path / name)
        return name

    return saved


@pytest.fixture
def run(capsys):
    def run(*arguments, exit_code=0):
        code, printed = main(list(map(str, arguments))), capsys.readouterr()
        assert code == exit_code, printed.err
        return printed.err if exit_code == 2 else printed.out

    return run


def test_the_shipped_cards_compare_with_the_answer_first(run):
    printed = run("compare", *CARDS, "--price", "2.5,0.9,1.8", "--baseline", "NVIDIA L40S")
    assert printed.startswith("H100 SXM is the fastest\n")
    assert all(text in printed for text in ("Against L40S", "Ridge point fp8", "Per kilowatt", "Per dollar", "○"))


def test_every_format_gives_the_same_figure(run, saved, tmp_path):
    cards = saved("a.json", 0.9), saved("b.json", 0.6)
    data = json.loads(run("compare", *cards, "--baseline", "b", "--json"))
    value = data["rows"][0]["values"]["H100 SXM [a]"]
    assert (value["measured"], value["ratio"]) == pytest.approx((3015e9, 1.5))
    first = next(csv.DictReader(io.StringIO(run("compare", *cards, "--csv"))))
    assert (first["figure"], float(first["measured"]), first["source"]) == ("bandwidth", value["measured"], "probed")
    assert "3,015 ● 90% of 3,350" in run("compare", *cards, "-o", "table.md")
    assert (tmp_path / "table.md").read_text(encoding="utf-8") == run("compare", *cards, "--markdown")
    assert "**3,015** ● (90% of 3,350)" in run("compare", *cards, "--markdown")


def test_cards_within_the_spread_of_healthy_ones_are_level(run, saved):
    assert "are level" in run("compare", saved("a.json", 0.60), saved("b.json", 0.61)).splitlines()[0]


def test_a_narrow_terminal_loses_no_card_and_breaks_no_figure(run, monkeypatch):
    monkeypatch.setattr(terminal.console(), "_force_terminal", True)
    monkeypatch.setattr(terminal.console(), "_width", 60)
    printed = run("compare", *CARDS, "b200", "l4")
    assert all(f"% of {datasheet}" in printed for datasheet in ("3,350", "864", "1,597", "300"))


def test_one_large_card_against_two_small_ones(run):
    arguments = "compare", "h100-sxm", "2xl40s", "1xl40s", *SMALL_JOB, "--price", "3,1,1"
    data = json.loads(run(*arguments, "--json"))
    assert [card["gpu"] for card in data["cards"]] == ["h100-sxm", "l40s"]
    assert [entry["plan"] and entry["plan"]["cost"]["per_hour"] for entry in data["serving"]] == [3, 2, None]
    assert data["ranking"] == ["1 × H100 SXM", "2 × L40S"]
    rows = {
        (row["card"], row["figure"]): row["measured"] for row in csv.DictReader(io.StringIO(run(*arguments, "--csv")))
    }
    assert (rows["2 × L40S", "serving.gpus"], rows["1 × L40S", "serving.fits"]) == ("2", "0")
    assert "does not fit on 1 × L40S" in run(*arguments)


def test_an_assumed_workload_is_stated(run):
    assert "Assuming 1,024 tokens in and 256" in run("compare", "l40s", "l4", "--model", "Qwen3-0.6B")


def test_a_narrow_win_on_borrowed_figures_says_so(run):
    printed = run("compare", "h200-sxm", "h200-nvl", *SMALL_JOB)
    assert "cannot choose between them" in printed
    assert "1 × H200 NVL are borrowed" in printed


def test_when_no_card_will_do_the_answer_is_no(run):
    assert run("compare", "1xl4", "1xl40s", *SMALL_JOB, exit_code=1).startswith("None of these can serve")


def test_names_stay_text_in_csv_and_markdown(run, saved):
    name = "=1+1 | *x* <img src=x> [a](b) `c` &amp; \\|\n# d"
    card = saved("odd.json", device=Device(name=name, memory_bytes=2**36))
    assert next(csv.DictReader(io.StringIO(run("compare", card, "--csv"))))["card"] == f"'{name}"
    tokens = MarkdownIt().enable("table").parse(run("compare", card, "l40s", "--markdown"))
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {"text", "strong_open", "strong_close"}
    assert " ".join(name.split()) in [child.content for child in inline]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["l40z"], "Did you mean"),
        (["l40s", "--baseline", "b200"], "not among"),
        (["l40s", "l4", "--price", "1"], "one price for each card"),
        (["l40s", "--price", "nan"], "above 0"),
        (["l40s", "--rate", "3"], "add --model"),
        (["2xl40s"], "add --model"),
        (["0xl40s", *SMALL_JOB], "1 to 1,024"),
        (["l40s", "--json", "--csv"], "Choose one"),
        (["l40s", "-o", "report.pdf"], ".html"),
        (["l40s", "--chart", "matmul"], "-o FILE.png"),
        (["l40s", "--chart", "memory", "-o", "x.png"], "no memory chart"),
        (["l40s"] * 17, "at most 16"),
    ],
)
def test_bad_input_gets_one_line(run, arguments, message):
    [line] = run("compare", *arguments, exit_code=2).splitlines()
    assert message in line


def test_a_report_never_replaces_a_profile(run, saved, tmp_path):
    before = (tmp_path / saved("a.json")).read_text()
    assert "command's inputs" in run("compare", "a.json", "l40s", "-o", "./a.json", exit_code=2)
    assert (tmp_path / "a.json").read_text() == before


def test_tables_need_neither_matplotlib_nor_torch():
    script = "import sys; from roofcast.cli.app import main; main(['compare', 'l4', '--model', 'Qwen3-0.6B'])"
    loaded = "print({'matplotlib', 'jinja2', 'torch'} & set(sys.modules))"
    done = subprocess.run([sys.executable, "-c", f"{script}; {loaded}"], capture_output=True, encoding="utf-8")
    assert done.stdout.endswith("set()\n")


def test_check_gates_on_a_shortfall_and_names_its_cause(run, saved):
    before, after = saved("before.json"), saved("after.json", 0.45, replace(DEVICE, power_limit_w=400))
    assert run("check", before, "--against", after).startswith("PASS")
    printed = run("check", after, "--against", before, exit_code=1)
    assert printed.startswith("FAIL")
    assert all(text in printed for text in ("Likely cause: power cap", "-25.0%", "SHORT"))
    assert json.loads(run("check", after, "--against", before, "--tolerance", 0.3, "--json"))["healthy"]


def test_check_by_card_holds_the_newest_probe_against_what_ships(run):
    assert "roofcast probe" in run("check", "h100-sxm", exit_code=2)
    stored(profile_of(gemms(0.3)))
    assert "the shipped profile" in run("check", "h100-sxm", exit_code=1)
    assert run("check", "h100-sxm", "--against", "h100-sxm", exit_code=1).startswith("FAIL")


def test_check_of_many_names_the_outlier(run, saved):
    unknown = Device(name="Z9000", power_limit_w=700)
    fleet = [saved("a.json", 0.6, unknown), saved("b.json", 0.61, unknown), saved("c.json", 0.59, unknown)]
    assert run("check", *fleet).startswith("PASS: all 3")
    fleet.append(saved("slow.json", 0.45, replace(unknown, power_limit_w=400)))
    printed = run("check", *fleet, exit_code=1)
    assert all(text in printed for text in ("FAIL: 1 of 4", "Outlier: slow.json", "power cap", "-25.0%"))
    assert json.loads(run("check", *fleet, "--json", exit_code=1))["outliers"] == ["slow.json"]
    lone = saved("lone.json", device=Device(name="Y8000"))
    assert all(text in run("check", *fleet, lone, exit_code=1) for text in ("Outlier: slow", "Not judged: lone.json"))
    assert "1 of the profiles could not be judged" in run("check", *fleet[:3], lone, exit_code=2)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "one or more profiles"),
        (["a.json", "--soak", "1m"], "one after the other"),
        (["a.json", "--device", "cpu"], "Add --soak"),
        *((["--soak", time], "such as 90s, 10m or 2h") for time in ("0", "-1m", "nan", "10ms", "999h")),
    ],
)
def test_check_refuses_an_unclear_request(run, arguments, cause):
    assert cause in run("check", *arguments, exit_code=2)


def test_a_comparison_of_split_fleets_says_when_a_colocated_one_beats_them_all(run):
    printed = run(
        "compare", "h100-sxm", "--model", "Qwen3-8B", "--rate", "1", "--tp", "1", "--pp", "1", "--disaggregate"
    )
    assert "Without prefill workers, the best is 1 × H100 SXM: that beats every fleet ranked here." in printed
