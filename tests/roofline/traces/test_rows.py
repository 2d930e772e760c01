"""A log counts each request that reached a server once, with all of its tokens, in whatever file it comes."""

import gzip
import io
import json
import sys
from datetime import UTC, datetime, timedelta

import pandas as pd
import pytest

from roofcast.roofline.api import InputError, read_trace

START = datetime(2026, 3, 9, 12, tzinfo=UTC)
ROWS = [(START + timedelta(seconds=n), 500 + 7 * n, 100 + n) for n in range(101)]
PLAIN = [{"timestamp": at.isoformat(), "prompt_tokens": sent, "completion_tokens": got} for at, sent, got in ROWS]


def assert_is_the_log(trace):
    assert (trace.prompts.tolist(), trace.replies.tolist()) == ([row[1] for row in ROWS], [row[2] for row in ROWS])
    assert trace.rate == pytest.approx(1, rel=0.03)


@pytest.fixture
def read(tmp_path):
    def read(records, **options):
        (path := tmp_path / "log.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        return read_trace(path, **options)

    return read


USAGES = {
    "Gemini, which counts thoughts apart": lambda sent, got: {
        "usageMetadata": {"promptTokenCount": sent, "candidatesTokenCount": got - 60, "thoughtsTokenCount": 60}
    },
    "OpenAI, which counts them in": lambda sent, got: {
        "usage": {
            "prompt_tokens": sent,
            "completion_tokens": got,
            "total_tokens": sent + got,
            "completion_tokens_details": {"reasoning_tokens": 60},
        }
    },
    "OpenAI's names, with a total that shows them to be apart": lambda sent, got: {
        "prompt_tokens": sent,
        "completion_tokens": got - 30,
        "reasoning_tokens": 30,
        "total_tokens": sent + got,
    },
    "Langfuse": lambda sent, got: {"input": "Hello", "output": "Hi", "usageDetails": {"input": sent, "output": got}},
    "aiperf": lambda sent, got: {
        "metrics": {"input_sequence_length": {"value": sent}, "output_sequence_length": {"value": got}}
    },
}


@pytest.mark.parametrize("form", USAGES)
def test_every_generated_token_is_output(read, form):
    assert_is_the_log(read({"timestamp": at.isoformat(), **USAGES[form](sent, got)} for at, sent, got in ROWS))


@pytest.mark.parametrize(
    ("extra", "said"),
    [
        (PLAIN[5] | {"request_id": "new", "cache_hit": True}, "gateway"),
        (PLAIN[5] | {"request_id": "r5"}, "earlier row"),
        (
            {
                "timestamp": "Total",
                "prompt_tokens": sum(row[1] for row in ROWS),
                "completion_tokens": sum(row[2] for row in ROWS),
            },
            "totals",
        ),
    ],
)
def test_rows_that_are_no_requests_are_left_out_aloud(read, extra, said):
    trace = read([*(row | {"request_id": f"r{n}", "cache_hit": False} for n, row in enumerate(PLAIN)), extra])
    assert_is_the_log(trace)
    assert said in " ".join(trace.notes)


def test_several_models_are_named_and_can_be_told_apart(read):
    rows = [row | {"model": "big"} for row in PLAIN] + [row | {"model": "titles"} for row in PLAIN[:9]]
    assert "big (101 rows), titles (9 rows)" in " ".join(read(rows).notes)
    assert_is_the_log(read(rows, model="big"))
    with pytest.raises(InputError, match=r"no rows of 'bog'.*big"):
        read(rows, model="bog")


WRITERS = {
    "log.csv.gz": lambda path: pd.DataFrame(PLAIN).to_csv(path, index=False),
    "log.jsonl.gz": lambda path: pd.DataFrame(PLAIN).to_json(path, orient="records", lines=True),
    "log.parquet": lambda path: pd.DataFrame(ROWS, columns=list(PLAIN[0])).to_parquet(path),
    "log.xlsx": lambda path: pd.DataFrame(PLAIN).to_excel(path, index=False, startrow=2),
    "page.json": lambda path: path.write_text(json.dumps({"data": PLAIN, "meta": {"page": 1}})),
    "indented.json": lambda path: path.write_text(json.dumps({"data": PLAIN}, indent=2)),
    "nginx.csv": lambda path: pd.DataFrame(
        [(f"[{at:%d/%b/%Y:%H:%M:%S %z}]", sent, got) for at, sent, got in ROWS],
        columns=["time_local", "prompt_tokens", "completion_tokens"],
    ).to_csv(path, index=False),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_container_reads_like_plain_text(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert_is_the_log(read_trace(tmp_path / name))


def test_a_dash_is_standard_input(monkeypatch):
    text = pd.DataFrame(PLAIN).to_csv(index=False)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    assert_is_the_log(read_trace("-"))


@pytest.mark.parametrize("name", ["log.csv.gz", "log.parquet", "log.xlsx"])
def test_a_truncated_container_is_named(tmp_path, name):
    WRITERS[name](path := tmp_path / name)
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(InputError, match=f"{name} is (truncated|damaged)"):
        read_trace(path)


def test_an_error_inside_an_archive_names_the_archive(tmp_path):
    (path := tmp_path / "log.csv.gz").write_bytes(gzip.compress(b"prompt_tokens,completion_tokens\n5,many\n"))
    with pytest.raises(InputError, match=f"{path}, line 2"):
        read_trace(path)


def test_tokens_that_only_the_total_shows_are_output(read):
    trace = read(
        row | {"completion_tokens": 10, "total_tokens": row["prompt_tokens"] + row["completion_tokens"]}
        for row in PLAIN
    )
    assert_is_the_log(trace)
    assert "the rest of total_tokens" in trace.summary


def test_a_nested_model_and_cache_hit_are_seen(read):
    rows = [row | {"gen_ai": {"request": {"model": "a"}}, "metadata": {"cache_hit": False}} for row in PLAIN]
    others = [rows[0] | {"gen_ai": {"request": {"model": "b"}}}, rows[1] | {"metadata": {"cache_hit": True}}]
    assert_is_the_log(read(rows + others, model="a"))


def test_a_hit_on_part_of_a_prompt_did_reach_the_server(read):
    assert_is_the_log(read(row | {"cached_tokens": 400, "cache_hit": True} for row in PLAIN))


def test_a_total_is_found_beside_an_average(read):
    sums = {name: sum(row[name] for row in PLAIN) for name in ("prompt_tokens", "completion_tokens")}
    means = {name: total // len(PLAIN) for name, total in sums.items()}
    assert_is_the_log(read([*PLAIN, {"timestamp": "Average"} | means, {"timestamp": "Total"} | sums]))


def test_sheets_with_one_header_are_one_log_and_others_are_refused(tmp_path):
    for name, second in (("days.xlsx", PLAIN[40:]), ("notes.xlsx", [{"owner": "ops"}])):
        with pd.ExcelWriter(tmp_path / name) as book:
            pd.DataFrame(PLAIN[:40]).to_excel(book, sheet_name="one", index=False)
            pd.DataFrame(second).to_excel(book, sheet_name="two", index=False)
    assert_is_the_log(read_trace(tmp_path / "days.xlsx"))
    with pytest.raises(InputError, match="different headers: one, two"):
        read_trace(tmp_path / "notes.xlsx")


def test_a_cell_may_hold_a_whole_prompt_but_not_an_open_quote(tmp_path):
    (path := tmp_path / "log.csv").write_text(f'isl,osl,text\n5,6,"{"x" * 200_000}\ny"\n7,8,z\n')
    assert read_trace(path).prompts.tolist() == [5, 7]
    path.write_text('isl,osl,text\n5,6,"x\n7,8,z\n')
    with pytest.raises(InputError, match="line 2: a quote is never closed"):
        read_trace(path)
