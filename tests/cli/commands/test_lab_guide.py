"""The lab of docs/lab.md: its commands run on profiles that are made from the shipped ones, with faults planted."""

import csv
import json
import re
import shlex
import shutil
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path

import pytest
from msgspec.structs import replace

from roofcast.cli.app import main
from roofcast.roofline import api

GUIDE = (Path(__file__).parents[3] / "docs/lab.md").read_text().partition("## Compare\n")[0]
KINDS = "h100-sxm", "l40s", "rtx-pro-6000-server"


def probe(folder, number, driver="570.86", slower=lambda row: 1, day=1, **device):
    shipped = api.shipped_profile(KINDS[number % 3])
    rows = [
        replace(
            row,
            source="probed",
            timing=row.timing or "burst",
            seconds=row.seconds * slower(row) * (1 + number % 5 / 250),
        )
        for row in shipped.measurements[::6]
    ]
    facts = {"host": f"node{number}", "uuid": f"GPU-{number}", "ecc": True, "versions": {"driver": driver}} | device
    profile = replace(
        shipped, created=datetime(2027, 1, day, tzinfo=UTC), device=replace(shipped.device, **facts), measurements=rows
    )
    api.save_profile(profile, path := Path(folder) / f"node{number}-{day}.json")
    return path


def slow_attention(row):
    return 1.25 if "attention" in row.op.name else 1


@pytest.fixture
def lab(tmp_path, monkeypatch):
    """Twenty cards before and after a driver that slows the RTX PROs' attention. One H100 was capped at 400 W."""
    monkeypatch.chdir(tmp_path)
    for number in range(20):
        probe("lab/before", number, **({"slower": lambda row: 1.3, "power_limit_w": 400} if number == 3 else {}))
        probe("lab/after", number, "580.65", slow_attention if number % 3 == 2 else lambda row: 1, day=9)


@pytest.fixture
def run(capsys):
    def run(*arguments):
        code = main(list(map(str, arguments)))
        return code, *capsys.readouterr()

    return run


@pytest.mark.usefixtures("lab")
def test_the_guides_commands_exit_and_print_as_it_says(run):
    ran = 0
    for language, block in re.findall(r"```(\w+)\n(.*?)```", GUIDE, re.DOTALL):
        for line in block.replace("\\\n", "").splitlines() if language == "sh" else ():
            if (words := shlex.split(line, comments=True))[0] == "roofcast" and words[1] != "probe":
                code, out, err = run(*words[1:])
                assert code == ("exits 1" in line), (line, err)
                ran += 1
        if language == "text":
            assert [line for line in block.splitlines() if " ".join(line.split()) not in " ".join(out.split())] == []
    assert ran >= 5


@pytest.mark.usefixtures("lab")
def test_the_table_has_a_row_for_each_cards_newest_profile(run):
    probe("lab/before", 1, "535.1", day=1).rename("lab/before/older.json")
    probe("lab/before", 1, day=2, host="=cmd()")
    Path("lab/before/._junk.json").write_bytes(b"\0\5")
    assert run("check", "lab/before", "-o", "lab.csv")[0] == 1
    rows = {row["uuid"]: row for row in csv.DictReader(Path("lab.csv").read_text(encoding="utf-8-sig").splitlines())}
    assert (len(rows), [uuid for uuid, row in rows.items() if row["health"] == "outlier"]) == (20, ["GPU-3"])
    assert [rows["GPU-1"][fact] for fact in ("host", "kind", "driver", "date")] == [
        "'=cmd()",
        "L40S",
        "570.86",
        "2027-01-02",
    ]
    assert float(rows["GPU-3"]["matmul.bf16.against_kind"]) == pytest.approx(1 / 1.3 - 1, abs=0.01)


@pytest.mark.usefixtures("lab")
def test_a_damaged_file_does_not_hide_the_others_or_pass(run):
    shutil.copytree("lab/after", "same")
    Path("lab/after/cut.json").write_text('{"format_version": 1, "dev')
    code, out, err = run("check", "lab/after", "--against", "same", "--json")
    assert (code, len(json.loads(out)["cards"]), "cut.json" in err) == (2, 20, True)


@pytest.mark.usefixtures("lab")
def test_in_one_folder_a_card_is_held_against_its_earlier_probe_and_never_itself(run):
    probe("lab/after", 20)
    cards = json.loads(run("check", "lab", "--against", "lab", "--json")[1])["cards"]
    assert Counter(each["previous"] and Path(each["previous"]).parent.name for each in cards) == {"before": 20, None: 1}


def test_cards_pair_by_uuid_and_else_by_host(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    for number in range(4):
        probe(old, number)
    probe(new, 0, host="moved")
    probe(new, 1, uuid="GPU-new", slower=lambda row: 1.2)
    probe(new, 2, uuid=None)
    probe(new, 5)
    verdicts = api.check_many(api.read_lab(new).profiles, api.read_lab(old).profiles)
    assert [each.previous and Path(each.previous).stem for each in verdicts] == ["node0-1", "node1-1", "node2-1", None]
    assert (verdicts[0].changes, verdicts[1].differences) == ([], ["another card in the same host"])
    assert [each.change for each in verdicts[1].changes] == pytest.approx([1 / 1.2 - 1] * len(verdicts[1].changes))


@pytest.mark.parametrize(
    ("number", "slower", "causes"),
    [
        (1, slow_attention, ["software"]),
        (1, lambda row: 1.16, ["ECC", "software"]),
        (2, lambda row: 1.16, ["software"]),  # GDDR7, on which ECC costs nothing
    ],
)
def test_a_cause_must_fit_what_slowed(tmp_path, number, slower, causes):
    before, after = probe(tmp_path, number, ecc=False), probe(tmp_path, number, "580.65", slower, day=2)
    assert [each.name for each in api.check(after, before).causes] == causes


@pytest.mark.usefixtures("lab")
def test_many_profiles_are_compared_by_kind(run):
    data = json.loads(run("compare", *sorted(Path("lab/before").iterdir()), "--price", "2.5,0.9,1.8", "--json")[1])
    assert [card["name"] for card in data["cards"]] == [
        "H100 SXM (median of 7)",
        "L40S (median of 7)",
        "RTX PRO 6000 Server (median of 6)",
    ]
    h100 = next(each for each in data["spreads"] if (each["kind"], each["key"]) == ("H100 SXM", "matmul.bf16"))
    assert (h100["cards"], h100["median"] / h100["least"]) == (7, pytest.approx(1.3, rel=0.01))


def test_the_list_of_profiles_gives_host_driver_and_health(run, home):
    probe(home / "profiles", 3, slower=lambda row: 1.3)
    first = json.loads(run("list", "profiles", "--json")[1])[0]
    assert [first[fact] for fact in ("host", "driver", "health")] == ["node3", "570.86", "fails"]


@pytest.mark.parametrize("card", KINDS)
def test_a_label_means_one_quantity_in_every_command(run, card):
    seen = [
        (each["label"], each["measured"], each["source"])
        for each in json.loads(run("show", card, "--json")[1])["figures"]
    ]
    for others in ([], ["a100-sxm-80"]):
        data = json.loads(run("compare", card, *others, "--json")[1])
        values = ((row["label"], row["values"].get(data["cards"][0]["name"])) for row in data["rows"])
        seen += [(label, value["measured"], value["source"]) for label, value in values if value]
    assert len(set(seen)) == len({label for label, *_ in seen})


def test_a_planned_rate_has_the_source_of_the_kernel_that_plans_use():
    figures = api.card_named("h100-sxm").figures
    assert [
        (figures[key].source, figures[key].adjusted) for key in ("matmul.int4", "decode_attention.bf16", "matmul.bf16")
    ] == [
        ("published", True),
        ("published", True),
        ("probed", True),
    ]
