"""A card as a report sees it: its headline figures, and the conditions that they were measured under."""

from collections.abc import Sequence
from functools import cached_property, lru_cache

from msgspec import Struct
from msgspec.structs import replace

from ...catalog.gpus import Gpu
from ..calibration import Calibration, Provenance
from ..calibration.evidence import Evidence, source_of_rows
from ..profiles.profile import Device, Profile
from .summary import Figure, as_planned, card_figures, summarize

_READERS = ("read", "decode_attention", "thin_matmul")
_WEIGHTS = "thin_matmul.bf16"


class Card(Struct, frozen=True, dict=True):
    name: str
    gpu: Gpu
    profile: Profile | None  # None where everything is borrowed
    calibration: Calibration | None  # None for a profile too thin to plan from
    reader: str | None = None  # the figure that stands for its bandwidth, if not a plain read

    @classmethod
    def calibrated(cls, calibration: Calibration) -> "Card":
        return cls(calibration.gpu.name, calibration.gpu, calibration.profile, calibration)

    @property
    def device(self) -> Device | None:
        return self.profile.device if self.profile else None

    @property
    def watts(self) -> float | None:
        """The power limit that was in force, or else the datasheet's."""
        return (self.device and self.device.power_limit_w) or self.gpu.tdp_w

    @property
    def source(self) -> Provenance:
        return source_of_rows(self.profile.measurements) if self.profile else "borrowed"

    @property
    def description(self) -> str:
        return self.calibration.description if self.calibration else "a profile too thin to plan from"

    @property
    def warnings(self) -> list[str]:
        origin = self.calibration or self.profile
        return origin.warnings if origin else []

    @cached_property
    def evidence(self) -> list[Evidence]:
        if self.calibration:
            return self.calibration.evidence
        return [Evidence(self.profile)] if self.profile else []

    @cached_property
    def figures(self) -> dict[str, Figure]:
        """The headline figures by key, starting with "bandwidth"."""
        figures = _as_planned(self.calibration) if self.calibration else summarize(self.profile) if self.profile else []
        has_read = any(each.key == "read" and each.source != "borrowed" for each in figures)
        readers = [
            each for each in figures if each.key == (self.reader or ("read" if has_read else _WEIGHTS))
        ] or figures
        return {figure.key: figure for figure in (*_bandwidth(readers), *figures)}


@lru_cache(maxsize=32)
def _as_planned(calibration: Calibration) -> list[Figure]:
    """The figures that plans use. One that was probed on another card of this kind counts as borrowed."""
    own = summarize(calibration.profile) if calibration.profile else []
    figures = (
        replace(figure, source="borrowed", provider="from another profile of this card")
        if figure.source == "probed" and figure not in own
        else figure
        for figure in card_figures(calibration)
    )
    return [as_planned(figure, calibration) for figure in figures]


def common_reader(cards: Sequence[Card]) -> str | None:
    """The figure that stands for these cards' bandwidth. None means a plain read, if every card was timed on one."""
    # A plain read is faster than any real kernel, so it would flatter the cards that have one.
    reads = (card.figures.get("read") for card in cards)
    return None if all(read and read.source != "borrowed" for read in reads) else _WEIGHTS


def _bandwidth(figures: Sequence[Figure]) -> list[Figure]:
    """The fastest that any kernel read memory. Published timings seldom include one that does nothing else."""
    readers = [figure for figure in figures if figure.key.partition(".")[0] in _READERS]
    readers.sort(key=lambda figure: (figure.source == "probed", figure.source == "published", figure.measured))
    labels = {"read": "Memory bandwidth", _WEIGHTS: "Weight bandwidth"}  # each of which means only that
    return [replace(best, key="bandwidth", label=labels.get(best.key, best.label)) for best in readers[-1:]]
