"""The README's commands run, and the manual's links lead somewhere."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from roofcast.cli.app import main

CHECKOUT = Path(__file__).parents[1]
PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]
# What the commands that measure need on a machine without a card.
ON_A_CPU = {"probe": ["--device", "cpu", "--only", "launch"], "validate": ["--device", "cpu"]}


def readme_commands(program):
    blocks = re.findall(r"```sh\n(.*?)```", PAGES[0].read_text(), re.DOTALL)
    lines = [shlex.split(line, comments=True) for block in blocks for line in block.replace("\\\n", "").splitlines()]
    return [words[1:] for words in lines if words[:1] == [program]]


def test_every_roofcast_command_succeeds(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    commands = readme_commands("roofcast")
    assert len(commands) >= 5
    for arguments in commands:
        assert main([*arguments, *ON_A_CPU.get(arguments[0], []) * ("--dry-run" not in arguments)]) == 0, arguments
        if arguments[0] == "probe" and "-o" in arguments:  # the commands that follow expect a card's profile
            shutil.copy(CHECKOUT / "catalog/profiles/h100-sxm.json", arguments[arguments.index("-o") + 1])
    assert "data:image/svg+xml" in Path("report.html").read_text()


@pytest.mark.parametrize(("target", "runs"), [("run", "roofcast.cli.tour"), ("test", "pytest")])
def test_the_make_targets_install_first(target, runs):
    assert [target] in readme_commands("make")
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
