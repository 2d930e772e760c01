"""Lists every option of a Job with its value, from the Job's own fields so that none can be left out."""

from collections.abc import Iterator

import msgspec

from ..arguments import checked
from ..frames import Rows
from ..options import Options, options_of
from .job import Job

_GROUPS = {
    "scenarios": "Traffic",
    "routes": "Route",
    "targets": "Targets",
    "batch": "Batch job",
    "prices": "Prices",
    "setup": "Server",
    "sizing": "Sizing",
    "split": "Prefill workers",
}
_NOT_ASSUMPTIONS = "sweep", "ranges"  # they only add to the answer


class Assumption(msgspec.Struct, frozen=True, kw_only=True):
    group: str
    option: str
    value: str
    is_default: bool
    meaning: str


@checked
def assumptions(job: Job) -> Rows[Assumption]:
    found: Rows[Assumption] = Rows()
    for name in sorted(job.__struct_fields__, key=lambda name: [*_GROUPS, name].index(name)):
        value, group = getattr(job, name), _GROUPS.get(name, name)
        parts = [part for part in (value if isinstance(value, list | tuple) else [value]) if isinstance(part, Options)]
        for part in parts:
            is_named = len(parts) > 1 or name == "routes"
            found += _of(part, f"{group}: {getattr(part, 'name', '')}" if is_named else group)
    return Rows([*found, *_of(job, "Search")])


def _of(part: Options, group: str) -> Iterator[Assumption]:
    defaults = {field.name: field.default for field in msgspec.structs.fields(part)}
    for name, option in options_of(type(part)).items():
        if name not in _NOT_ASSUMPTIONS:
            value = getattr(part, name)
            yield Assumption(
                group=group,
                option=option.flags[0],
                value="not set" if value in (None, ()) else option.show(value),
                is_default=value == defaults[name],
                meaning=option.help,
            )
