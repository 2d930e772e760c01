"""The commands of the README and the guides run, and the manual's links lead somewhere."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from roofcast.cli.app import main
from roofcast.roofline.api import read_routes, read_scenarios

CHECKOUT = Path(__file__).parents[1]
PAGES = [
    *(CHECKOUT / f"{name}.md" for name in ("README", "CHANGELOG", "CONTRIBUTING")),
    *sorted(CHECKOUT.glob("docs/*.md")),
]
# What the commands that measure need on a machine without a card.
ON_A_CPU = {"probe": ["--device", "cpu", "--only", "launch"], "validate": ["--device", "cpu"]}


def blocks(page):
    return re.findall(r"```(\w+)\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def commands(block, program):
    lines = [shlex.split(line, comments=True) for line in block.replace("\\\n", "").splitlines()]
    return [words[1:] for words in lines if words[:1] == [program]]


@pytest.mark.parametrize("name", ["README.md", "docs/purchase.md", "docs/cost.md", "docs/techniques.md"])
def test_every_command_succeeds_and_prints_what_is_shown(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    printed = []
    for language, block in blocks(CHECKOUT / name):
        for arguments in commands(block, "roofcast") if language == "sh" else ():
            if arguments[0] == "bench":  # which needs a server, and has tests of its own
                continue
            assert main([*arguments, *ON_A_CPU.get(arguments[0], [])]) == 0, arguments
            printed = [line.split() for line in capsys.readouterr().out.splitlines()]
            if arguments[0] == "probe":  # the commands that follow expect a card's profile
                shutil.copy(CHECKOUT / "catalog/profiles/h100-sxm.json", arguments[arguments.index("-o") + 1])
        if language == "toml":
            Path("day.toml").write_text(block)
            assert read_scenarios("day.toml")
            assert len(read_routes("day.toml")) == block.count("[routes.")
        if language == "text":
            assert [line for line in block.splitlines() if line.split() not in printed] == []
    assert printed


@pytest.mark.parametrize(("target", "runs"), [("run", "roofcast.cli.tour"), ("test", "pytest")])
def test_the_make_targets_install_first(target, runs):
    assert [target] in commands(blocks(PAGES[0])[0][1], "make")
    recipe = subprocess.check_output(["make", "--dry-run", "--always-make", target], cwd=CHECKOUT, text=True)
    assert recipe.index("pip install") < recipe.index(runs)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)$", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
