"""Starts vLLM's real server on 127.0.0.1 with no GPU. docs/bench.md says how to install it for that."""

import json
import os
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The shape of Llama 3.1 8B, which sets the size of the KV cache. No weights are read.
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}


class Running(NamedTuple):
    url: str
    process: psutil.Process
    folder: Path
    env: dict | None

    @property
    def model(self):
        return self.folder / "model"

    @property
    def log(self):
        return self.folder / "server.log"

    def set_law(self, **law):
        """The arguments of `timed_worker.step_ms`, for requests from now on."""
        (self.folder / "law.json").write_text(json.dumps(law))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


@contextmanager
def serving(command, folder, seconds, **options):
    """The server that `command` starts on a free port, once it is healthy. It is stopped with all its children."""
    port = free_port()
    with (folder / "server.log").open("w") as log:
        words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
        process = psutil.Popen(words, stdout=log, stderr=subprocess.STDOUT, cwd=folder, **options)
    server, deadline = (
        Running(f"http://127.0.0.1:{port}", process, folder, options.get("env")),
        time.monotonic() + seconds,
    )
    try:
        while not _is_healthy(server.url):
            assert process.poll() is None, server.log.read_text()[-3000:]
            assert time.monotonic() < deadline, "the server did not start in time"
            time.sleep(0.2)
        yield server
    finally:
        for each in (*process.children(recursive=True), process) if process.poll() is None else ():
            with suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()


def vllm_serving(python, folder, *flags, pool_gib=24):
    """vLLM with a worker that takes a known time in place of running a model. `python` has vLLM 0.36 installed."""
    model, plugin = folder / "model", folder / "timed-0.dist-info"
    online = {name: value for name, value in os.environ.items() if name != "HF_HUB_OFFLINE"}
    fetch = f"import transformers as t; t.AutoTokenizer.from_pretrained({TOKENIZER!r}).save_pretrained('model')"
    subprocess.run([python, "-c", fetch], cwd=folder, env=online, check=True)
    (model / "config.json").write_text(json.dumps(CONFIG))
    plugin.mkdir(exist_ok=True)
    (plugin / "METADATA").write_text("Metadata-Version: 2.1\nName: timed\nVersion: 0\n")
    (plugin / "entry_points.txt").write_text("[vllm.platform_plugins]\ntimed = timed_entry:platform\n")
    return serving([Path(python).with_name("vllm"), "serve", model, *flags], folder, 300, env=_env(folder, pool_gib))


def _env(folder, pool_gib):
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, (folder, Path(__file__).with_name("vllm_plugin")))),
        "STEP_LAW": str(folder / "law.json"),
        "POOL_GIB": str(pool_gib),
        "HF_HUB_OFFLINE": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "OMP_NUM_THREADS": "1",
    }


def _is_healthy(url):
    try:
        with urllib.request.urlopen(f"{url}/health", timeout=2):
            return True
    except OSError:
        return False
