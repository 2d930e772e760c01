import json
import os
from pathlib import Path

import numpy as np
import pytest

from roofcast.catalog.errors import InputError
from roofcast.cli.app import main
from roofcast.roofline.api import Job, read_scrapes

BOUNDS = [first * 10**power for power in range(6) for first in (1, 2, 5)]
NAMES = {
    "vllm": (
        "request_success_total",
        "request_prompt_tokens",
        "request_generation_tokens",
        "prefix_cache_hits_total",
        "prefix_cache_queries_total",
    ),
    "sglang": (
        "num_requests_total",
        "prompt_tokens_histogram",
        "generation_tokens_histogram",
        "cached_tokens_total",
        "prompt_tokens_total",
    ),
}
_random = np.random.default_rng(0)
# The first 1,000 are short, and are over before the first scrape.
PROMPTS = np.concatenate([np.full(1000, 10), _random.lognormal(6.5, 0.8, 3000).astype(int)])
REPLIES = np.concatenate([np.full(1000, 10), _random.lognormal(5, 0.5, 3000).astype(int)])


@pytest.fixture
def scrape(tmp_path):
    def scrape(served, at, engine="vllm", stamped=False, model="m"):
        requests, prompts, replies, hits, queries = (f"{engine}:{name}" for name in NAMES[engine])
        label = f'model_name="{model}"'
        lines = [
            f"# TYPE {requests} counter",
            f'{requests}{{{label},kind="a"}} {served - 10}',
            f'{requests}{{{label},kind="b"}} 10.0',
        ]
        for name, lengths in ((prompts, PROMPTS[:served]), (replies, REPLIES[:served])):
            lines.append(f"# TYPE {name} histogram")
            lines += [f'{name}_bucket{{le="{bound:.1f}",{label}}} {(lengths <= bound).sum()}' for bound in BOUNDS]
            lines += [f'{name}_bucket{{le="+Inf",{label}}} {served}', f"{name}_count{{{label}}} {served}"]
            lines += [f"{name}_sum{{{label}}} {lengths.sum():e}", f"{name}_created{{{label}}} 1.7e9"]
        lines += [
            f"{hits}{{{label}}} {PROMPTS[1000:served].sum() / 4}",
            f"{queries}{{{label}}} {PROMPTS[:served].sum()}",
        ]
        suffix = f" {1000 * (1_790_000_000 + at)}" if stamped else ""
        (path := tmp_path / f"{served}-{Path(model).name}.txt").write_text(
            "".join(f"{line}{suffix * (line[0] != '#')}\r\n" for line in lines)
        )
        os.utime(path, (0, 1_790_000_000 + at * (not stamped)))
        return path

    return scrape


@pytest.mark.parametrize("engine", NAMES)
@pytest.mark.parametrize("stamped", [False, True])
def test_two_scrapes_in_any_order_give_what_happened_between_them(scrape, engine, stamped):
    fields = read_scrapes([scrape(4000, 600, engine, stamped), scrape(1000, 0, engine, stamped)])
    assert (fields["rate"], fields["cache_hit"]) == pytest.approx((5, 0.25))
    assert (fields["input_len"], fields["output_len"]) == (round(PROMPTS[1000:].mean()), round(REPLIES[1000:].mean()))
    assert fields["input_p95"] == pytest.approx(np.percentile(PROMPTS[1000:], 95), rel=0.25)


def test_the_busiest_interval_is_the_peak(scrape):
    fields = read_scrapes([scrape(1000, 0), scrape(1500, 100), scrape(4000, 200)])
    assert (fields["rate"], fields["peak_rate"]) == (15, 25)


def test_copied_files_need_the_interval_and_one_scrape_needs_a_load(scrape):
    paths = [scrape(1000, 0), scrape(4000, 0)]
    with pytest.raises(InputError, match="--metrics-interval"):
        read_scrapes(paths)
    assert read_scrapes(paths, interval=300)["rate"] == 10
    with pytest.raises(InputError, match="--rate or --concurrency"):
        Job.of("8b", metrics=paths[1:])
    (workload,) = Job.of("8b", metrics=paths[1:], rate=3, output_len=9000).scenarios
    assert (workload.rate, workload.input_len, workload.output_p95) == (3, round(PROMPTS.mean()), None)


def test_what_is_no_record_of_one_busy_server_is_refused(scrape, tmp_path):
    (both := tmp_path / "both.txt").write_text(scrape(1000, 0).read_text() + scrape(1000, 0, model="n").read_text())
    (page := tmp_path / "page.html").write_text("<html>404 not found</html>")
    (other := tmp_path / "node.txt").write_text("node_load1 0.5\n")
    for paths, cause in [
        ([scrape(4000, 0), scrape(2000, 60)], "restarted"),
        ([scrape(3000, 0)] * 2, "No request ended"),
        ([both], "several models"),
        ([page], "not a Prometheus scrape"),
        ([other], "--enable-metrics"),
    ]:
        with pytest.raises(InputError, match=cause):
            read_scrapes(paths)


def test_one_flag_takes_all_the_files_that_follow_it(scrape, capsys):
    paths = map(str, (scrape(1000, 0), scrape(2500, 300), scrape(4000, 600)))
    assert main(["plan", "--metrics", *paths, "Qwen3-8B", "--gpu", "h100-sxm", "--replicas", "1", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert (plan["load"]["rate"], plan["cache_hit_share"]) == (5, pytest.approx(0.25, abs=0.05))
    assert "3,000 requests over 10 minutes" in plan["notes"][0]


def test_openmetrics_stamps_are_seconds(scrape):
    paths = [scrape(1000, 0, stamped=True), scrape(4000, 600, stamped=True)]
    for path in paths:
        path.write_text(path.read_text().replace("000\n", ".0\n"))
    assert read_scrapes(paths)["rate"] == pytest.approx(5)


@pytest.mark.parametrize(("served", "is_forecast"), [("Qwen/Qwen3-8B", True), ("/models/Qwen3-32B", False)])
def test_a_plan_sets_what_was_measured_beside_the_forecast_of_that_model(scrape, capsys, served, is_forecast):
    paths = [scrape(count, at, model=served) for count, at in ((1000, 0), (4000, 600))]
    for reads, path in enumerate(paths, start=1):
        lines = {
            "time_to_first_token_seconds_sum": 18_000 * reads,
            "time_to_first_token_seconds_count": 3000 * reads,
            "num_preemptions_total": 360 * reads,
            "kv_cache_usage_perc": 0.99,
            'cache_config_info{kv_cache_size_tokens="None",num_gpu_blocks="4000",block_size="16"}': 1,
        }
        with Path(path).open("a") as file:
            file.writelines(f"\nvllm:{name} {value}" for name, value in lines.items())
    options = ["--gpu", "l40s", "--replicas", "4", "--metrics-interval", "600s", "--json"]
    assert main(["plan", "Qwen3-8B", *options, "--metrics", *map(str, paths)]) == 0
    plan = json.loads(capsys.readouterr().out)
    seen = [plan["measured"]["observed"][name] for name in ("ttft_ms", "preemptions", "pool_use", "kv_pool_tokens")]
    assert (seen, bool(plan["measured"]["forecast"])) == ([6000, 360, 0.99, 64_000], is_forecast)
    assert any("no check on this plan" in warning for warning in plan["warnings"]) != is_forecast
