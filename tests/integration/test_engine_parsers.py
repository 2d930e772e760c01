"""The printed commands, given to the engines' own argument parsers. No GPU is needed.

Install an engine in an environment of its own, and name that Python in VLLM_PYTHON or SGLANG_PYTHON.
"""

import json
import os
import shlex
import subprocess
from pathlib import Path

import pytest

from roofcast.roofline import api

QUESTIONS = [
    ("Qwen3-8B", "l40s", {"weights": "fp8", "kv_dtype": "fp8", "memory_fraction": 0.8, "kv_offload": 64}),
    ("Qwen3-8B", "t4", {"tp": 2, "pp": 2}),
    ("Qwen3-8B", "l40s", {"rate": 2, "input_len": 600, "input_p95": 1500, "shared_prefix": 200, "burstiness": 0.5}),
    ("Qwen3.5-35B-A3B", "rtx-pro-6000-server", {}),
    ("gemma-3-27b-it", "h100-sxm", {}),
    ("gpt-oss-120b", "h100-sxm", {"tp": 2, "expert_parallel": True}),
    ("DeepSeek-V3", "h100-sxm", {"tp": 8, "pp": 2}),
    ("DeepSeek-V3", "h200-sxm", {"tp": 8, "speculative": "mtp", "draft_tokens": 2}),
    ("DeepSeek-V3", "h200-sxm", {"tp": 1, "dp_attention": 16, "expert_parallel": True}),
    ("Qwen3-30B-A3B", "h100-sxm", {"tp": 2, "dp_attention": 2}),
    ("Qwen3-8B", "h100-sxm", {"speculative": "ngram"}),
    ("Qwen3-8B", "h100-sxm", {"speculative": "eagle3", "draft_model": "someone/head"}),
    ("Qwen3-8B", "h100-sxm", {"speculative": "draft", "draft_model": "Qwen3-0.6B"}),
    ("Qwen3-8B", "h100-sxm", {"prefill_replicas": 1, "prefill_tp": 2, "replicas": 2, "concurrency": 8}),
]


def commands(engine):
    for model, gpu, options in QUESTIONS:
        launch = api.solve(api.Job.of(model, engine=engine, **options), gpu).plan.launch
        yield from filter(None, (launch.command, launch.prefill_command))
        benchmarks = (line.rpartition(" && ")[2] for line in launch.benchmarks.values() if not line.startswith("for "))
        yield from benchmarks if engine == "vllm" else ()
    yield from (each.command for each in api.fits(["Qwen3-8B", "Qwen3-4B"], "l40s", together=True, engine=engine))


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_the_engine_accepts_every_command(engine):
    if not (python := os.environ.get(f"{engine.upper()}_PYTHON")):
        pytest.skip(f"set {engine.upper()}_PYTHON to a Python that has {engine}")
    lines = list(map(shlex.split, commands(engine)))
    wrong = [*lines[0], "--no-such-flag"]
    script = Path(__file__).with_name("parse_with_engine.py")
    printed = subprocess.check_output([python, script], input=json.dumps([*lines, wrong]), text=True)
    refused = json.loads(printed.splitlines()[-1])
    assert [words for words, _ in refused] == [wrong], refused
