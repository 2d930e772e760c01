import math
from collections import Counter, defaultdict

import numpy as np
import pytest
from hypothesis import given, strategies as st

from roofcast.catalog.errors import InputError
from roofcast.roofline.traces.workload_file import read_scenarios
from roofcast.roofline.workload.arrivals import ReplicaGroup, TrafficGenerator
from roofcast.roofline.workload.workload import Workload


def scored(workload, rate=None, max_length=10**6):
    source = TrafficGenerator(workload, max_length, ReplicaGroup())
    traffic = source.open_loop(rate, in_flight=10) if rate else source.closed_loop(workload.clients)
    return traffic.requests[traffic.scored]


@pytest.mark.parametrize(
    "tail", [{"input_p95": 2800}, {"input_p95": 900}, {"input_p95": 2000, "input_p99": 6000}, {"input_p99": 4000}]
)
def test_drawn_lengths_have_the_mean_and_percentiles_given(tail):
    prompts = [request.input_len for request in scored(Workload(input_len=700, shared_prefix=100, **tail))]
    assert np.mean(prompts) == pytest.approx(700, rel=0.01)
    for name, length in tail.items():
        assert np.percentile(prompts, int(name[-2:])) == pytest.approx(length, rel=0.04)


def test_a_spread_is_even_about_the_mean():
    prompts = sorted(
        r.input_len for r in scored(Workload(input_len=1000, length_spread=0.1, concurrency=2, requests=4))
    )
    assert prompts == [925, 975, 1025, 1075]


def test_arrivals_are_poisson_and_follow_the_seed():
    def gaps(seed):
        return np.diff([request.sent for request in scored(Workload(rate=5, seed=seed), rate=5)])

    assert gaps(0).mean() == pytest.approx(0.2, rel=0.03)
    assert gaps(0).std() == pytest.approx(0.2, rel=0.12)
    assert gaps(0).tolist() == gaps(0).tolist() != gaps(1).tolist()


def test_bursts_are_scored_even_where_traffic_is_thin():
    times = np.array([request.sent for request in scored(Workload(rate=0.1, burst=40), rate=0.1)])
    within_20_seconds = np.searchsorted(times, times + 20) - np.arange(len(times))
    assert 40 <= within_20_seconds.max() < 55
    assert len(times) - 800 > 0.1 * len(times)


def test_cancelled_replies_are_half_as_long_on_average():
    replies = [request.output_len for request in scored(Workload(output_len=400, cancellations=0.5))]
    assert np.mean(replies) == pytest.approx(300, rel=0.01)


def test_peak_growth_and_retries_multiply():
    workload = Workload(rate=10, peak_rate=20, growth=0.5, retries=0.1)
    assert (workload.usual_rate, workload.design_rate) == pytest.approx((16.5, 33))


@given(st.integers(2, 5000))
def test_no_request_exceeds_the_context(max_length):
    requests = scored(Workload(input_p95=3000, output_p95=900, concurrency=2, requests=50), max_length=max_length)
    assert all(r.output_len >= 1 and 0 < r.input_len <= max_length - r.output_len for r in requests)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"rate": 0}, "rate must be between"),
        ({"rate": math.nan}, "rate must be between"),
        ({"concurrency": -1}, "concurrency must be between"),
        ({"requests": 10**9}, "200,000"),
        ({"rate": 1, "concurrency": 2}, "not both"),
        ({"rate": 5, "peak_rate": 2}, "below the average"),
        ({"burst": 40}, "--rate"),
        ({"input_len": 700, "input_p95": 500}, "must rise"),
        ({"input_len": 100, "input_p95": 50_000}, "longest 5%"),
        ({"turns": 3, "cache_hit": 0.5}, "--turns"),
        ({"turns": 10**6}, "turns must be between"),
        ({"input_len": 100, "shared_prefix": 100}, "part of the prompt"),
    ],
)
def test_impossible_workloads_are_refused(fields, cause):
    with pytest.raises(InputError, match=cause):
        Workload(**fields)


@pytest.mark.parametrize(
    "text",
    [
        'input_len = 700\n[scenarios.normal]\nrate = 2\n[scenarios."bad day"]\nrate = 5\nretries = 0.1\n',
        '\ufeffInput-Len = 700.0\r\n[normal]\r\nRATE = "2"\r\n["bad day"]\r\nrate = 5\r\nretries = 0.1\r\n',
        'input_len = 700\n[[scenario]]\nname = "normal"\nrate = 2\n'
        '[[scenario]]\nname = "bad day"\nrate = 5\nretries = 0.1',
    ],
)
def test_scenarios_share_the_top_level_keys(tmp_path, text):
    (path := tmp_path / "load.toml").write_bytes(text.encode())
    assert read_scenarios(path, {"output_len": 50}) == [
        Workload(name="normal", input_len=700, output_len=50, rate=2),
        Workload(name="bad day", input_len=700, output_len=50, rate=5, retries=0.1),
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[normal]\nraet = 2", "scenario 'normal'.*Did you mean 'rate'"),
        ("[normal]\nrate = nan", "scenario 'normal'.*rate must be"),
        ('rate = "many"', "rate cannot be 'many'"),
        ("rate = [1, 2]", "not a scenario"),
        ("format_version = 2", "Upgrade"),
        ("[normal", "not valid TOML"),
        ('trace = "gone.csv"', "Cannot read .*gone.csv"),
    ],
)
def test_a_bad_workload_file_names_its_fault(tmp_path, text, cause):
    (path := tmp_path / "load.toml").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_scenarios(path)


def test_an_option_that_every_scenario_overrides_is_refused(tmp_path):
    (path := tmp_path / "day.toml").write_text("[quiet]\nrate = 1\n[busy]\nrate = 9\n")
    with pytest.raises(InputError, match=r"Every scenario .* sets rate"):
        read_scenarios(path, {"rate": 100})


@pytest.mark.parametrize("load", [{"concurrency": 6}, {"rate": 5}])
def test_a_chat_s_prompt_is_all_that_came_before_and_its_new_tokens(load):
    workload = Workload(turns=4, think_time=3, input_len=100, shared_prefix=50, output_len=20, **load)
    requests = scored(workload, rate=load.get("rate"))
    counts = Counter(request.input_len for request in requests)
    assert sorted(counts) == [150, 270, 390, 510]
    assert np.mean([request.input_len for request in requests]) == pytest.approx(workload.mean_input, rel=0.03)
    assert workload.longest == 530
    chats = defaultdict(list)
    for request in requests:
        chats[request.content].append(request.input_len)
    assert all(set(np.diff(prompts)) <= {120} for prompts in chats.values())


def test_a_chat_goes_on_after_its_reply_and_about_the_think_time():
    requests = (
        TrafficGenerator(Workload(turns=5, think_time=10, rate=20), 10**6, ReplicaGroup(), size=8)
        .open_loop(20, 40)
        .requests
    )
    chats = defaultdict(list)
    for request in requests:
        chats[request.content].append(request.sent)
    gaps = np.concatenate([np.diff(times) for times in chats.values()])
    assert gaps.min() >= 40 / 20
    assert gaps.mean() == pytest.approx(10 + 40 / 20, rel=0.3)
