"""Reads the table that `vllm bench serve` and SGLang's benchmark print, under the names of their JSON fields."""

import re
from typing import Any

from ...catalog.files import read_data

HEADING = "Serving Benchmark Result"

_FIELDS = {label: field for field, labels in read_data("field_names.toml")["printed"].items() for label in labels}
# vLLM says these before a run, and its older versions do not repeat them in the table.
_LOAD = ("max_concurrency", "request_rate", "burstiness")
_LINE = re.compile(rf"({'|'.join(map(re.escape, _FIELDS))}):[ \t]*([\w.+-]+)")
# vLLM begins by printing its arguments, among them the --metadata that its table leaves out.
_METADATA = re.compile(r"metadata=\[([^]]*)]")
_PAIR = re.compile(r"'(\w+)=([^']*)'")
_END = re.compile(r"={20,}\s*$", re.MULTILINE)


def printed_results(text: str) -> list[dict[str, Any]]:
    """A result for each table in saved terminal output. `load_is_stated` says if it has a rate or a concurrency."""
    before, *tables = re.split(rf"{HEADING}.*", text)
    results = []
    for table in tables:
        body, *rest = _END.split(table, maxsplit=1)
        load = {name: value for name, value in _fields(before).items() if name in _LOAD}
        result = dict(_PAIR.findall("".join(_METADATA.findall(before)[-1:]))) | load | _fields(body)
        results.append(result | {"load_is_stated": "max_concurrency" in result or "request_rate" in result})
        before = "".join(rest)
    return results


def _fields(text: str) -> dict[str, Any]:
    return {_FIELDS[label]: value for label, value in _LINE.findall(text)}
