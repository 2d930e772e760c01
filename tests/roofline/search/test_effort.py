"""A search's cost is the simulations that it starts, so their number is held where a clock would be unreliable."""

import pytest

from roofcast.roofline import api
from roofcast.roofline.search import engine_tuning
from roofcast.roofline.simulation.event_loop import EventLoop

BOT = {"weights": "fp8", "input_len": 700, "output_len": 300}
TARGETS = {"ttft_ms": 1000, "tpot_ms": 50}


@pytest.fixture
def started(monkeypatch):
    loops, start = [], EventLoop.__init__
    monkeypatch.setattr(EventLoop, "__init__", lambda self, *arguments: loops.append(start(self, *arguments)))
    return loops


def test_three_cards_with_prices(started):
    api.compare(["h100-sxm", "l40s", "rtx-pro-6000-server"], "Qwen3-32B", **BOT, rate=14, price=[2.5, 0.9, 1.8])
    assert 10 < len(started) <= 43


def test_a_fleet_with_two_targets(started):
    api.solve(api.Job.of("Qwen3-32B", **BOT, **TARGETS, rate=12, input_p95=2800), "l40s")
    assert 5 < len(started) <= 26


def test_a_chat_fleet_with_a_price(started):
    chats = {"rate": 20, "input_p95": 2000, "turns": 6, "think_time": 20, "shared_prefix": 400, "router": "prefix"}
    api.solve(api.Job.of("Qwen3-32B", **BOT, **TARGETS, **chats, price=2.5), "h100-sxm")
    assert 10 < len(started) <= 54


def test_optimize_stops_by_the_work_that_it_has_done(monkeypatch):
    job = api.Job.of("Qwen3-8B", tp=1, pp=1, rate=30, input_len=2000, output_len=64, optimize=True)
    assert api.solve(job, "h100-sxm").plan.optimized.is_complete
    monkeypatch.setattr(engine_tuning, "_MOST_REQUESTS", 100)
    assert not api.solve(job, "h100-sxm").plan.optimized.is_complete
