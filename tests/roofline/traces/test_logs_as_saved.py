"""The same requests in the forms that people save them in. Each reads the same, or is refused with the way out."""

import json
import random
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import pytest

from roofcast.catalog.errors import InputError
from roofcast.roofline.api import Job, read_trace


class Row(NamedTuple):
    offset: float
    prompt: int
    reply: int

    @property
    def when(self):
        return datetime(2026, 3, 9, 23, 59, tzinfo=UTC) + timedelta(seconds=self.offset)

    @property
    def iso(self):
        return self.when.isoformat()

    @property
    def latency_ms(self):
        return 20 * self.reply


_random = random.Random(0)
_times = [0, *sorted(round(_random.uniform(0, 200), 1) for _ in range(148)), 200]
ROWS = [Row(time, _random.randint(400, 1500), _random.randint(50, 300)) for time in _times]


@pytest.fixture
def save(tmp_path):
    def save(cells_of, rows=ROWS, edit=lambda records: None):
        edit(records := [cells_of(row) for row in rows])
        if any(isinstance(cell, dict) for cell in records[0].values()):
            text = "".join(json.dumps(record) + "\n" for record in records)
        else:
            text = (
                "\n".join([",".join(records[0]), *(",".join(map(str, record.values())) for record in records)]) + "\n"
            )
        (path := tmp_path / "log.txt").write_text(text)
        return path

    return save


def plain(row, **more):
    return {**more, "prompt_tokens": row.prompt, "completion_tokens": row.reply}


FORMS = {
    "seconds under Mooncake's names": lambda r: {
        "timestamp": r.offset,
        "input_length": r.prompt,
        "output_length": r.reply,
    },
    "milliseconds under them": lambda r: {
        "timestamp": round(1e3 * r.offset),
        "input_length": r.prompt,
        "output_length": r.reply,
    },
    "whole seconds": lambda r: plain(r, timestamp=int(r.offset)),
    "seconds since midnight": lambda r: plain(r, timestamp=46_000 + r.offset),
    "a limit beside the reply": lambda r: {
        "created_at": r.when.timestamp(),
        "max_output_tokens": 4096,
        "usage": {"input_tokens": r.prompt, "output_tokens": r.reply},
    },
    "a limit in camel case": lambda r: {
        "ts": r.iso,
        "maxOutputTokens": 9,
        "request": {"max_completion_tokens": 9},
        "usage": {"promptTokens": r.prompt, "completionTokens": r.reply},
    },
    "dotted names": lambda r: {
        "@timestamp": r.iso,
        "gen_ai.request.max_output_tokens": 9,
        "gen_ai.usage.input_tokens": r.prompt,
        "gen_ai.usage.output_tokens": r.reply,
    },
    "a nested time": lambda r: {"meta": {"start_time": r.iso, "queue_time": 3}, "usage": plain(r)},
    "cached tokens apart": lambda r: {
        "timestamp": r.iso,
        "usage": {
            "input_tokens": r.prompt - 120,
            "cache_read_input_tokens": 100,
            "cache_creation_input_tokens": 20,
            "output_tokens": r.reply,
        },
    },
    "cached tokens within": lambda r: {
        "timestamp": r.iso,
        "usage": plain(r, cache_read_input_tokens=100, prompt_tokens_details={"cached_tokens": 100}),
    },
    "a date and a time": lambda r: plain(r, Date=f"{r.when:%Y-%m-%d}", Time=f"{r.when:%H:%M:%S}"),
    "an American date and time": lambda r: plain(
        r, Time=f"{r.when:%I:%M:%S %p}", Date=f"{r.when + timedelta(10):%m/%d/%Y}"
    ),
    "a time of day over midnight": lambda r: plain(r, time=f"{r.when:%H:%M:%S.%f}"),
    "a latency named time": lambda r: plain(r, time_ms=r.latency_ms, request_time=r.latency_ms / 1e3, date=r.iso),
    "a spreadsheet's serial date": lambda r: plain(r, timestamp=f"{r.when.timestamp() / 86_400 + 25_569:.7f}"),
    "a count that is not of requests": lambda r: plain(r, timestamp=r.iso, retry_count=3, requests=1),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("order", [1, -1])
def test_each_form_reads_the_same_whether_oldest_or_newest_is_first(save, form, order):
    trace = read_trace(save(FORMS[form], ROWS[::order]))
    assert sorted(zip(trace.prompts, trace.replies, strict=True)) == sorted(row[1:] for row in ROWS)
    assert trace.arrivals == pytest.approx([row.offset for row in ROWS], abs=1)


@pytest.mark.parametrize(
    ("form", "cause", "cure"),
    [
        (
            lambda r: plain(r, timestamp=round(1e3 * r.offset)),
            "seconds or milliseconds.*--time-unit",
            {"time_unit": "ms"},
        ),
        (
            lambda r: {"timestamp": int(r.offset), "input_length": 9, "output_length": 9},
            "no sense.*--time-unit",
            {"time_unit": "s"},
        ),
        (lambda r: plain(r, timestamp=r.offset / 86_400), "no sense.*--time-unit", {"time_unit": "days"}),
        (lambda r: plain(r, time_ms=r.latency_ms, at=r.iso), "latency.*--trace-columns", {"columns": {"time": "at"}}),
        (lambda r: plain(r, timestamp=f"{r.when:%M:%S}.0", at=r.iso), "cut to", {"columns": {"time": "at"}}),
        (lambda r: plain(r, date=f"{r.when:%Y-%m-%d}", at=r.iso), "only the day", {"columns": {"time": "at"}}),
        (
            lambda r: plain(r, start_time=r.iso, num_model_requests=10),
            "totals.*--input-len 9. ",
            {"columns": {"requests": "none"}},
        ),
        (
            lambda r: {"ts": r.iso, "a.isl": 5, "b.isl": 6, "osl": 7},
            "a_isl or b_isl.*--trace-columns",
            {"columns": {"input": "b.isl"}},
        ),
        (
            lambda r: {"ts": r.iso, "isl": 5, "max_output_tokens": 9},
            "no output column",
            {"columns": {"output": "max_output_tokens"}},
        ),
    ],
)
def test_what_is_in_doubt_is_refused_with_the_flag_that_settles_it(save, form, cause, cure):
    with pytest.raises(InputError, match=cause):
        read_trace(path := save(form))
    assert read_trace(path, **cure).rate == pytest.approx(149 / 200, rel=0.01)


def test_a_row_for_each_minute_is_taken_for_totals(save):
    rows = [Row(60 * minute, 90_000, 20_000) for minute in range(30)]
    with pytest.raises(InputError, match=r"totals.*rows come every 60 s"):
        read_trace(save(lambda r: plain(r, timestamp=r.iso), rows))


@pytest.mark.parametrize(
    ("stamp", "stray"),
    [
        (lambda r: r.when.timestamp(), 0),
        (lambda r: round(1e3 * r.when.timestamp()), 0),
        (lambda r: 500_000 + r.offset, 0),
        (lambda r: r.when.timestamp() / 86_400 + 25_569, 0),
        *((lambda r: r.iso, stray) for stray in (0, "1970-01-01T00:00:00Z", "2036-01-01T00:00:00Z", "", "NaN")),
    ],
)
@pytest.mark.parametrize("place", [1, 75])
def test_one_stray_time_is_left_out_and_counted(save, stamp, stray, place):
    trace = read_trace(
        save(lambda r: plain(r, timestamp=stamp(r)), edit=lambda rows: rows[place].update(timestamp=stray))
    )
    assert (trace.rate, trace.left_out) == (pytest.approx(148 / 200, rel=0.001), 1)
    assert "left out 1 row" in trace.notes[0]


@pytest.mark.parametrize("form", [lambda r: plain(r, ts=r.iso), lambda r: {"ts": r.iso, "x": {}, **plain(r)}])
def test_a_nan_length_costs_one_row(save, form):
    assert len(read_trace(save(form, edit=lambda rows: rows[9].update(prompt_tokens=float("nan")))).prompts) == 149


def test_times_cut_to_the_minute_are_spread_and_not_taken_for_bursts(save):
    rows = [Row(n / 2, 500, 50) for n in range(600)]
    path = save(lambda r: plain(r, timestamp=f"{r.when:%Y-%m-%d %H:%M}"), rows)
    trace = read_trace(path)
    assert (trace.tick, trace.rate) == (60, pytest.approx(2, rel=0.01))
    assert "no seconds" in trace.notes[0]


def test_clients_need_no_times_however_bad(save):
    (workload,) = Job.of("8b", trace=save(lambda r: plain(r, timestamp=f"{r.when:%M:%S}.0")), concurrency=4).scenarios
    assert len(workload.trace.prompts) == 150


def test_it_says_what_it_read(save):
    summary = read_trace(save(FORMS["cached tokens apart"])).summary
    mean = sum(row.prompt for row in ROWS) / 150
    for part in (
        "150 requests over 3.33 minutes, 0.745 a second",
        f"{mean:,.0f} tokens in",
        "0 rows left out",
        "time = timestamp",
        "usage_input_tokens + usage_cache_read_input_tokens + usage_cache_creation_input_tokens",
    ):
        assert part in summary


@pytest.mark.parametrize(
    "cells_of",
    [
        lambda r: {
            "input": {"inputTokenCount": 9, "cacheReadInputTokenCount": r.prompt - 9},
            "outputTokenCount": r.reply,
        },
        lambda r: {"input_tokens": r.prompt, "cached_input_tokens": r.prompt - 9, "output_tokens": r.reply},
        lambda r: plain(r, prompt_cache_hit_tokens=r.prompt - 9, session_id=r.offset // 2),
    ],
)
def test_cached_tokens_count_once_under_each_makers_names(save, cells_of):
    trace = read_trace(save(cells_of))
    assert trace.prompts.tolist() == [row.prompt for row in ROWS]
    assert trace.reusable_share > 0.98


@pytest.mark.parametrize("missing", ["", -1])
def test_one_missing_prompt_changes_no_other_row(save, missing):
    path = save(lambda r: plain(r, cached_tokens=300), edit=lambda records: records[5].update(prompt_tokens=missing))
    assert read_trace(path).prompts.tolist() == [row.prompt for row in ROWS[:5] + ROWS[6:]]


@pytest.mark.parametrize(
    ("cells_of", "cause"),
    [
        (lambda r: plain(r, timestamp=f"{1.76e12 + 1e7 * (r.offset // 50):.5E}"), "only the rough time"),
        (lambda r: plain(r, timestamp=f"{r.when:%Y%m%d%H%M%S}"), "clock's digits"),
        (lambda r: plain(r, timestamp=1_760_000_040 + 60 * (ROWS.index(r) // 3)), "totals for periods"),
        (lambda r: {"sum_input_tokens": r.prompt, "sum_output_tokens": r.reply}, "totals for periods"),
        (lambda r: {"context_tokens": 8192, "usage": plain(r)}, "context_tokens or usage_prompt_tokens"),
    ],
)
def test_what_only_looks_like_a_log_of_requests_is_refused(save, cells_of, cause):
    with pytest.raises(InputError, match=cause):
        read_trace(save(cells_of))


def test_the_busiest_minute_is_the_one_with_most_work(save):
    """A request a second throughout, of which a minute's are eleven times the work of the rest."""
    rows = [Row(second + second % 7 / 10, 10_500 if 300 <= second < 360 else 500, 100) for second in range(600)]
    trace = read_trace(save(lambda r: plain(r, timestamp=r.iso), rows))
    assert trace.peak_to_mean == pytest.approx(11 / 2, rel=0.02)
    assert trace.prompts[trace.busiest(50)].min() == 10_500
