import json
import os
from itertools import pairwise
from pathlib import Path

import pytest

from roofcast.catalog.errors import InputError
from roofcast.roofline.traces import formats
from roofcast.roofline.traces.read import read_trace
from roofcast.roofline.workload.arrivals import ReplicaGroup, TrafficGenerator
from roofcast.roofline.workload.workload import Workload


@pytest.fixture
def read(tmp_path):
    def read(text, columns=None, name="log.txt", **how):
        (path := tmp_path / name).write_bytes(text.encode())
        return read_trace(path, columns, **how)

    return read


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.mark.parametrize(
    "text",
    [
        "TIMESTAMP,ContextTokens,GeneratedTokens\n2024-03-01 10:00:00.5000000,1200,30\n2024-03-01 10:00:02.5,50,7\n",
        "\ufeffGateway export\r\n\r\nTime (s);Prompt Tokens;Completion Tokens\r\n2,5;50;7\r\n\r\n0,5;1.200;30\r\n",
        'time_ms,isl,osl\n"1,500",1200,30\n"3,500",50,7\n',
        "created_at,tokens_in,tokens_out\n1709287200000,1200,30\n1709287202000,50,7\n",
        "time,isl,osl\n01/02/2024 10:00:00,1200,30\n01/02/2024 10:00:02,50,7\n",
        "time,isl,osl\n2024-03-01T10:00:00Z,1200,30\n2024-03-01T11:00:02+01:00,50,7\n",
        lines(
            {"timestamp": 0, "input_length": 1200, "output_length": 30},
            {"timestamp": 2000, "input_length": 50, "output_length": 7},
        ),
        lines(
            {"created": 1709287199, "error": "timeout"},
            {"created": 1709287200, "usage": {"prompt_tokens": 1200, "completion_tokens": 30}},
            {"created": 1709287202, "usage": {"prompt_tokens": 50, "completion_tokens": 7}},
        ),
        '[\n {"ts_ms": 0, "isl": 1200, "osl": 30},\n {"ts_ms": 2000, "isl": 50, "osl": 7}\n]',
    ],
)
def test_the_same_log_in_many_forms(read, text):
    trace = read(text)
    assert (trace.prompts.tolist(), trace.replies.tolist(), trace.arrivals.tolist()) == ([1200, 50], [30, 7], [0, 2])


def test_a_gateway_names_its_own_columns(read):
    text = "When,Sent,Got\n0,10,5\n4,0,0\n8,20,5\n"
    with pytest.raises(InputError, match=r"no input column among when, sent, got.*--trace-columns"):
        read(text)
    trace = read(text, {"input": "Sent", "output": "Got", "time": "When"})
    assert (trace.mean_prompt, trace.rate) == (15, 1 / 8)
    assert "left out 1 row " in trace.notes[0]
    assert "read as seconds" in trace.notes[1]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("isl,osl\n", "holds no request"),
        ("isl,osl\n10,5\n-3,5\n", "line 3: '-3' is not a count"),
        ("isl,osl\n10,many\n", "line 2.*not a number"),
        ("time,isl,osl\n1,10,5\n2,10", "truncated"),
        ("time,isl,osl\n1,10,5\n,10,5\n,10,5\n", "have no time"),
        ("time,isl,osl\nsoon,10,5\n", "'soon' is not a time"),
        ("time,isl,osl\n01/02/2024 10:00,10,5\n02/02/2024 10:00,10,5\n", "day first or month first"),
        ('{"isl": 10, "osl": 5}\n{"isl": 10, "o', "line 2: the file is truncated"),
        ('{"isl": Infinity, "osl": 5}\n', "not a count"),
        ('{"time": Infinity, "isl": 10, "osl": 5}\n', "inf is not a time"),
        ('{"isl": 10, "osl": 5, "hash_ids": [[1]]}\n', "list of numbers or strings"),
        ('{"a": 1}\n', "no input column"),
        ('{"isl": 10, "osl": 5}\n[1]\n', "line 2.*JSON object"),
    ],
)
def test_a_bad_log_names_its_fault(read, text, cause):
    with pytest.raises(InputError, match=cause):
        read(text)


def test_failed_requests_are_left_out_and_counted(read):
    trace = read("prompt_tokens,completion_tokens\n10,NULL\n-,-\n20,5\n30,N/A\n")
    assert (trace.prompts.tolist(), trace.replies.tolist()) == ([20], [5])
    assert "left out 3 rows" in trace.notes[0]


def test_a_pipe_is_read_from_its_start():
    reading, writing = os.pipe()
    with os.fdopen(writing, "w") as pipe:
        print("prompt_tokens,completion_tokens\n20,5", file=pipe)
    with os.fdopen(reading):
        assert read_trace(Path(f"/dev/fd/{reading}")).prompts.tolist() == [20]


def test_too_many_rows_are_refused(read, monkeypatch):
    monkeypatch.setattr("roofcast.roofline.traces.read.MAX_ROWS", 2)
    with pytest.raises(InputError, match="Keep its busiest day"):
        read("isl,osl\n1,1\n1,1\n1,1\n")


def test_a_log_without_times_needs_a_load(read):
    with pytest.raises(InputError, match="--rate or --concurrency"):
        Workload(trace=read("isl,osl\n10,5\n"))


def shared_tokens(trace, one, other):
    spans = dict(trace.prefixes.content(one, 0))
    return max((min(end, spans[key]) for key, end in trace.prefixes.content(other, 0) if key in spans), default=0)


def test_only_equal_leading_ids_are_equal_tokens(read):
    prompts = [(1100, [1, 2, 3]), (2000, [4, 2, 3, 7]), (1500, [1, 2, 8]), (600, [1, 9]), (1100, [1, 2, 3])]
    trace = read(lines(*({"input_length": n, "output_length": 5, "hash_ids": ids} for n, ids in prompts)))
    assert [shared_tokens(trace, 0, row) for row in (1, 2, 3, 4)] == [0, 1024, 512, 1100]
    assert trace.reusable_share == (1024 + 512 + 1100) / 6300


def test_a_turn_keeps_as_much_of_its_session_as_its_length_allows(read):
    trace = read("session_id,isl,osl\na,100,50\nb,500,9\na,160,40\n,700,1\n,800,1\na,170,10\na,30,10\n")
    assert trace.reusable_share == (150 + 160) / trace.prompts.sum()
    assert [shared_tokens(trace, *rows) for rows in ((0, 1), (2, 5), (3, 4), (5, 6))] == [0, 160, 0, 0]


def test_the_busiest_minute_sets_the_design_rate_and_is_what_is_replayed(read):
    times = [*range(0, 30_000, 10), *(30_000 + n / 10 for n in range(600)), *range(30_100, 60_000, 10)]
    workload = Workload(trace=read("time_s,isl,osl\n" + "".join(f"{time},10,5\n" for time in times)))
    assert workload.design_rate == pytest.approx(10)
    sent = [
        request.sent
        for request in TrafficGenerator(workload, 4096, ReplicaGroup(share=0.5)).open_loop(5, in_flight=1).requests
    ]
    assert sum(later - earlier == pytest.approx(0.2) for earlier, later in pairwise(sent)) >= 299


@pytest.mark.parametrize("batch_rows", [2, 1000])
def test_a_table_skips_its_filler_and_counts_its_lines_in_any_batches(read, monkeypatch, batch_rows):
    monkeypatch.setattr("roofcast.catalog.tables._BATCH", batch_rows)
    monkeypatch.setattr(formats, "_BATCHES_IN_A_FRAME", 1)
    text = 'Title\nid,isl,osl\na,10,5,,\n\n,,\n#b,99,9\nid,isl,osl\n"c\n# d",20 , 6\n,30,7\n'
    trace = read(text)
    assert (trace.prompts.tolist(), trace.replies.tolist(), trace.notes) == ([10, 20, 30], [5, 6, 7], ())
    for row, cause in [
        ("e,1,200,3\n", "line 8: 4 cells under 3"),
        ("e,1.5,2\n", "line 8.*whole"),
        ("e,1", "truncated"),
    ]:
        with pytest.raises(InputError, match=cause):
            read(text.partition('"c')[0] + row)


def test_json_lines_keep_their_numbers_and_may_hold_pythons_nan_elsewhere(read, monkeypatch):
    monkeypatch.setattr(formats, "_BATCH_BYTES", 40)
    text = lines({"isl": 10, "osl": 5, "latency": float("nan")}, {"isl": "20", "osl": 6}) + "\n"
    assert read(text).prompts.tolist() == [10, 20]
    with pytest.raises(InputError, match=r"line 4: '\[1\]' is not a count"):
        read(text + lines({"isl": [1], "osl": 5}))
