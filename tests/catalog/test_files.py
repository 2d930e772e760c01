import math
import os

import pytest

from roofcast.catalog import files
from roofcast.catalog.errors import InputError


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_encodings_and_line_endings_read_alike(tmp_path, encoding, ending):
    path = tmp_path / "a.toml"
    path.write_bytes(f'name = "Zoë"{ending}rate = 2{ending}'.encode(encoding))
    assert files.read_toml(path) == {"name": "Zoë", "rate": 2}


def test_json_may_hold_infinity(tmp_path):
    (tmp_path / "a.json").write_text('{"rate": Infinity}')
    assert files.read_json(tmp_path / "a.json") == {"rate": math.inf}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b'{"a": [1, 2', "truncated"),
        (b'{"a": "unfinis', "truncated"),
        (b'{"a": 1,\n,}', "line 2"),
        (b"PK\x03\x04\x00\x00", "not a text file"),
        (b"[" * 100_000, "nests too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_json_names_its_cause(tmp_path, content, cause):
    (tmp_path / "a.json").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        files.read_json(tmp_path / "a.json")


def test_missing_and_oversized_files_are_refused(tmp_path):
    with pytest.raises(InputError, match="no such file"):
        files.read_text(tmp_path / "absent")
    (tmp_path / "big").write_text("x" * 2000)
    with pytest.raises(InputError, match="too large"):
        files.read_text(tmp_path / "big", limit=1000)


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def disk_full(descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "kept.json"
    files.write_atomic(path, "old")
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(InputError, match="no space"):
        files.write_atomic(path, "new")
    assert [(found.name, found.read_text()) for found in tmp_path.iterdir()] == [("kept.json", "old")]


def test_writing_through_a_link_keeps_the_link(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "real")
    files.write_atomic(tmp_path / "link", "text")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "real").read_text() == "text"


def test_check_writable_refuses_early_and_leaves_nothing(tmp_path):
    files.check_writable(tmp_path / "out.json")
    assert list(tmp_path.iterdir()) == []
    (tmp_path / "file").touch()
    for path in (tmp_path, tmp_path / "file" / "out.json"):
        with pytest.raises(InputError, match="Cannot write"):
            files.check_writable(path)
