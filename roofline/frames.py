"""Answers as pandas tables."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, TypeVar

import msgspec

if TYPE_CHECKING:
    import pandas as pd

Row = TypeVar("Row")


def frame(records: Iterable[object]) -> "pd.DataFrame":
    """A row for each. Nested fields get dotted names, as in `--csv`."""
    import pandas as pd

    return pd.json_normalize(msgspec.to_builtins(list(records), enc_hook=plain_value))


def plain_value(value: object) -> object:
    """Numpy's scalars and arrays as numbers and lists, and paths as text."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


class Rows(list[Row]):
    def to_frame(self) -> "pd.DataFrame":
        return frame(self)


class Record(msgspec.Struct, frozen=True):
    def to_frame(self) -> "pd.DataFrame":
        """One row. Its lists of records have a `to_frame` of their own."""
        return frame([self])
