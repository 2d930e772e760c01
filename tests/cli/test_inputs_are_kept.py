"""No command writes over a file that it reads."""

import subprocess
import sys

import pytest
from made_up import gemms, profile_of

from roofcast.cli.app import main
from roofcast.roofline.profiles.store import save_profile

LOG = "timestamp,prompt_tokens,completion_tokens\n" + "".join(f"{1.8e9 + 2 * i},{500 + i},100\n" for i in range(60))


@pytest.mark.parametrize(
    ("command", "kept"),
    [
        ("traffic --trace mine.csv -o mine.csv", "mine.csv"),
        ("traffic --trace mine.csv -o link.csv", "mine.csv"),
        ("traffic --workload load.toml -o mine.csv", "mine.csv"),
        ("compare h100-sxm l40s --model Qwen3-8B --trace mine.csv -o ./mine.csv", "mine.csv"),
        ("compare card.json l40s -o card.json", "card.json"),
        ("calibrate card.json -o card.json", "card.json"),
    ],
)
def test_an_output_that_is_an_input_is_refused(tmp_path, monkeypatch, capsys, command, kept):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.csv").write_text(LOG)
    (tmp_path / "link.csv").symlink_to("mine.csv")
    (tmp_path / "load.toml").write_text('trace = "mine.csv"\n')
    save_profile(profile_of(gemms()), tmp_path / "card.json")
    before = (tmp_path / kept).read_bytes()
    assert main(command.split()) == 2
    assert "one of this command's inputs" in " ".join(capsys.readouterr().err.split())
    assert (tmp_path / kept).read_bytes() == before


def test_a_log_that_the_shell_redirects_is_an_input_too(tmp_path):
    (log := tmp_path / "mine.csv").write_text(LOG)
    with log.open() as redirected:
        command = [sys.executable, "-m", "roofcast.cli", "traffic", "--trace", "-", "-o", log]
        assert subprocess.run(command, stdin=redirected, capture_output=True).returncode == 2
    assert log.read_text() == LOG
