"""What a log's rows add up to: the tokens that a server would see, and the rows that are not requests to it."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

Counts = NDArray[np.int64]
Mask = NDArray[np.bool_]

_ANTHROPIC_NAME = re.compile(r"(?!.*(genai|cached)).*inputtoken(s|count)")
_HITS = "true", "1", "yes", "hit", "semantic hit"
_FEWEST_UNDER_A_TOTAL, _MOST_SUMMARIES = 3, 5
_DISTINCT_IDS = 0.1  # with fewer, the column names something else than requests


def whole_lengths(counts: dict[str, Counts], columns: dict[str, str]) -> tuple[Counts, Counts]:
    """Each row's prompt and reply, with the cached and the thinking tokens that some logs count apart from them.

    A row's total settles it. Without one, the columns' names do, or a part that exceeds its whole. `columns` is changed
    to say what was added.
    """
    prompts, replies = counts["input"], counts["output"]
    cached, written, thinking, total = (
        counts.get(role, np.zeros_like(prompts)) for role in ("cached", "cache_written", "thinking", "total")
    )
    from_cache, beyond, served = cached + written, total - prompts - replies, prompts > 0
    names = [columns[role].replace("_", "") for role in ("input", "cached", "cache_written") if role in columns]
    in_anthropics_words = bool(names[1:]) and all(map(_ANTHROPIC_NAME.fullmatch, names))
    total_adds_cache = (beyond > 0) & ((beyond == from_cache) | (beyond == from_cache + thinking))
    cache_is_apart = total_adds_cache | (in_anthropics_words or (from_cache > prompts)[served & (replies > 0)].any())
    is_geminis = "thoughts" in columns.get("thinking", "")
    thinking_is_apart = np.where(total > 0, beyond >= thinking, is_geminis or (thinking > replies)[served].any())
    added = {"input": cache_is_apart * from_cache, "output": thinking_is_apart * thinking}
    for role, parts in (("input", ("cached", "cache_written")), ("output", ("thinking",))):
        if added[role].any():
            columns[role] = " + ".join(columns[each] for each in (role, *parts) if each in columns)
    columns.pop("cache_written", None)
    # What a total holds beyond every known part is thinking, which some providers bill without naming it.
    unnamed = np.maximum(beyond - added["input"] - added["output"], 0) * served
    if unnamed.any():
        columns["output"] += f" + the rest of {columns['total']}"
    return prompts + added["input"], replies + added["output"] + unnamed


def summary_rows(prompts: Counts, replies: Counts) -> Mask:
    """Marks a row that is the sum of all the others, or the last few rows if one is the sum of all before them."""
    is_summary: Mask = (2 * prompts == prompts.sum()) & (2 * replies == replies.sum())
    for end in range(max(len(prompts) - _MOST_SUMMARIES, _FEWEST_UNDER_A_TOTAL), len(prompts)):
        if ((prompts[end:] == prompts[:end].sum()) & (replies[end:] == replies[:end].sum())).any():
            is_summary[end:] = True
    return is_summary & (np.count_nonzero(prompts) > _FEWEST_UNDER_A_TOTAL)


def gateway_hits(cells: NDArray[Any], prompts: Counts, cached: Counts) -> Mask:
    """Marks the rows that a gateway answered from its own cache. A partly cached prompt did reach a server."""
    codes, names = labels(cells)
    is_hit: Mask = np.array([name.casefold() in _HITS for name in names])[codes]
    is_hit &= (cached == 0) | (cached >= prompts)
    return is_hit


def repeats(ids: NDArray[Any], prompts: Counts, replies: Counts) -> tuple[Mask, int]:
    """Marks the rows that an earlier one has logged already, and counts those that repeat only its id."""
    import pandas as pd

    rows = pd.DataFrame({"id": ids.astype(str), "prompt": prompts, "reply": replies})
    same_id = rows["id"].duplicated() & ~rows["id"].isin(["", "None", "null"])
    if not same_id.any() or rows["id"].nunique() < _DISTINCT_IDS * len(rows):
        return np.zeros(len(ids), bool), 0
    same_row = same_id & rows.duplicated()
    return same_row.to_numpy(), int(same_id.sum() - same_row.sum())


def labels(cells: NDArray[Any]) -> tuple[NDArray[np.intp], list[str]]:
    """The distinct texts of a column, and for each row the place of its own among them."""
    places: dict[str, int] = {}
    codes = np.fromiter((places.setdefault(str(cell).strip(), len(places)) for cell in cells), np.intp, len(cells))
    return codes, list(places)
