"""The real Hub client, against a stand-in Hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from model_configs import TINY, TINY_PARAMS, safetensors

COMMIT = "a" * 40
REPOS = {
    "acme/tiny": {
        "config.json": json.dumps(TINY).encode(),
        "model.safetensors": safetensors({"everything": ("BF16", [TINY_PARAMS + 7])}),
    },
    "acme/packed": {"config.json": json.dumps(TINY).encode(), "quantize_config.json": b'{"bits": 4}'},
    "acme/laptop": {"model-q4.gguf": b"GGUF"},
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = self.path.split("?")[0].strip("/").removeprefix("api/models/").split("/")
        repo, file = "/".join(parts[:2]), parts[-1]
        if repo == "acme/gated":
            self.reply(403, error="GatedRepo")
        elif repo not in REPOS:
            self.reply(404, error="RepoNotFound")
        elif parts[2] == "tree":
            self.reply(
                200, json.dumps([{"type": "file", "path": n, "size": 1, "oid": n} for n in REPOS[repo]]).encode()
            )
        elif file in REPOS[repo]:
            self.reply(200, REPOS[repo][file])
        else:
            self.reply(404, error="EntryNotFound")

    do_HEAD = do_GET

    def reply(self, status, body=b"", error=""):
        self.send_response(status)
        headers = {"X-Error-Code": error, "X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest()}
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def ask(hub, tmp_path):
    """The client reads its settings when imported, so each question gets a process of its own."""

    def run(*names, offline=False):
        (cases := tmp_path / "cases.csv").write_text("\n".join(["model", *names]))
        settings = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path / "hf"),
            "HF_HUB_OFFLINE": str(int(offline)),
            "NO_PROXY": "127.0.0.1",
        }
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        command = [sys.executable, "-m", "roofcast.cli", "model", "--cases", cases, "--json"]
        done = subprocess.run(command, env=inherited | settings, cwd=tmp_path, capture_output=True, timeout=60)
        return json.loads(done.stdout)

    return run


def test_a_hub_model_is_sized_from_its_metadata_and_then_works_offline(ask):
    tiny, packed = online = ask("acme/tiny", "acme/packed")
    assert (tiny["weight_bytes"], tiny["weight_bytes_source"]) == (2 * TINY_PARAMS + 14, "checkpoint")
    assert (packed["weights"], packed["weight_bytes_source"]) == ("int4", "architecture")
    *cached, unseen = ask("acme/tiny", "acme/packed", "acme/unseen", offline=True)
    assert cached == online
    assert "HF_HUB_OFFLINE is set" in unseen["error"]


def test_each_refusal_of_the_hub_has_its_own_advice(ask):
    gated, missing, gguf = (row["error"] for row in ask("acme/gated", "Qwen/Qwen3-8BB", "acme/laptop"))
    assert "is gated" in gated
    assert "hf auth login" in gated
    assert "has no model" in missing
    assert "Did you mean 'Qwen/Qwen3-8B'" in missing
    assert "llama.cpp" in gguf


def test_a_name_is_taken_at_its_word_only_when_the_hub_cannot_be_asked(ask):
    (missing,), (guessed,) = (ask("acme/Qwen3-8B-FP8", offline=offline) for offline in (False, True))
    assert "has no model" in missing["error"]
    assert (guessed["weights"], guessed["estimated"]) == ("fp8", True)


def test_an_unreachable_hub_is_named_as_the_cause(ask, hub):
    hub.shutdown()
    hub.server_close()
    assert "cannot be reached" in ask("acme/tiny")[0]["error"]
