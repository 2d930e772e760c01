"""Build a model, check its logits, time its steps, and set the planner's predictions beside them."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Literal

import msgspec
import torch
from torch import Tensor

from ...catalog.errors import InfeasibleError
from ...catalog.models import Model
from ...kernels.prefill import BACKENDS
from ...kernels.providers import TRITON
from ...roofline.calibration import Calibration
from ...roofline.operations import Gemm
from ...roofline.profiles.profile import Measurement
from ...roofline.step.stepper import Batch, Chunk, ForwardPassModel
from ..harness.answers import relative_error
from ..harness.bench import Bench
from ..harness.case import TORCH
from ..harness.measure import Rig
from ..harness.paging import scattered_pages
from ..suite.decode import PAGE
from ..suite.moe import typical_logits
from .decoder import Decoder
from .fit import layers_that_fit, require_replayable, tiny
from .kernel_sets import KernelSet, card_kernels, cpu_kernels
from .plain import plain_logits
from .weights import MULTIPLIERS, ModelWeights, random_model

Phase = Literal["decode", "prefill"]
Load = tuple[Phase, int, int]  # and the batch, and each sequence's length

_CARD_LOADS: tuple[Load, ...] = (
    ("decode", 1, 1024), ("decode", 4, 8192), ("decode", 16, 2048), ("decode", 64, 1024), ("decode", 128, 512),
    ("prefill", 1, 512), ("prefill", 1, 2048), ("prefill", 4, 1024), ("prefill", 1, 8192),
)  # fmt: skip
_CPU_LOADS: tuple[Load, ...] = (("decode", 1, 256), ("decode", 8, 256), ("prefill", 1, 64), ("prefill", 1, 256))
_TINY_LOAD: Load = ("decode", 3, 64)
_SECONDS_A_LOAD = 0.6
# Rounding grows with depth until it would hide a fault, so the check runs only the first layers.
_CHECKED_LAYERS, _CHECKED_TOKENS = 2, 33
_TOLERANCE, _FP8_TOLERANCE = 0.03, 0.15


class ReplayedStep(msgspec.Struct, frozen=True):
    phase: Phase
    batch: int
    context: int
    measured_ms: float
    calibrated_ms: float
    datasheet_ms: float

    @property
    def error(self) -> float:
        return self.calibrated_ms / self.measured_ms - 1


def mean_error(rows: list[ReplayedStep], phase: Phase) -> float | None:
    errors = [abs(row.error) for row in rows if row.phase == phase]
    return statistics.fmean(errors) if errors else None


class Replay:
    """`model` is what runs: the asked model cut to fit the card, or on a CPU a tiny one of its kind."""

    def __init__(self, asked: Model, rig: Rig, calibration: Calibration) -> None:
        self._rig, bench = rig, rig.bench
        require_replayable(asked, bench)
        on_cpu = bench.device.type == "cpu"
        self._loads = [
            load for load in (_CPU_LOADS if on_cpu else _CARD_LOADS) if not _prefills_past_window(asked, load)
        ]
        tokens = max(batch * length for _, batch, length in self._loads)
        self.model = tiny(asked) if on_cpu else layers_that_fit(asked, tokens, bench)
        self.calibration = _of_replayed_kernels(calibration)
        kernels = cpu_kernels() if on_cpu else card_kernels(bench.device, _best_prefill(self.calibration))
        weights = random_model(self.model, bench)
        self.logit_error = logit_error(weights, kernels, bench)
        if self.logit_error > (_FP8_TOLERANCE if self.model.weights == "fp8" else _TOLERANCE):
            raise InfeasibleError(
                f"The logits are {self.logit_error:.1%} off a plain forward pass, so nothing was timed."
            )
        self._decoder = Decoder(weights, kernels, tokens // PAGE, bench)

    def rows(self) -> Iterator[ReplayedStep]:
        steppers = [
            ForwardPassModel(self.model, basis, kv_dtype="bf16")
            for basis in (self.calibration, self.calibration.datasheet())
        ]
        for phase, batch, length in self._loads:
            work = Batch(batch, length) if phase == "decode" else Batch(chunks=(Chunk(length, count=batch),))
            seconds = (
                _step_seconds(self._decoder, (phase, batch, length), self._rig, _SECONDS_A_LOAD),
                *(stepper.seconds(work) for stepper in steppers),
            )
            yield ReplayedStep(phase, batch, length, *(1e3 * value for value in seconds))


def tiny_replay(model: Model, rig: Rig) -> tuple[float, float | None]:
    """The error in the logits of a tiny model of this kind, and if they are right, the seconds of a decode step."""
    bench, (_, batch, length) = rig.bench, _TINY_LOAD
    kernels = cpu_kernels() if bench.device.type == "cpu" else card_kernels(bench.device, "sdpa flash")
    weights = random_model(tiny(model), bench)
    if (error := logit_error(weights, kernels, bench)) > _TOLERANCE:
        return error, None
    decoder = Decoder(weights, kernels, batch * length // PAGE, bench)
    return error, _step_seconds(decoder, _TINY_LOAD, rig, _SECONDS_A_LOAD / 10)


def _step_seconds(decoder: Decoder, load: Load, rig: Rig, seconds: float) -> float:
    (phase, batch, length), bench = load, rig.bench
    new = 1 if phase == "decode" else length
    tables, _ = scattered_pages(bench, batch, length, PAGE)
    routings = _routings(decoder.weights, batch * new, bench)
    step = decoder.step(bench.randn(batch, new, len(decoder.weights.final_gain)), length - new, tables, routings)
    return rig.timer.loop([partial(decoder.logits, step)]).sustained(seconds).seconds


def logit_error(weights: ModelWeights, kernels: KernelSet, bench: Bench) -> float:
    """Of a prefill, and of a decode step on the cache that it left, against the plain forward pass."""
    weights = replace(weights, layers=weights.layers[:_CHECKED_LAYERS])
    decoder = Decoder(weights, kernels, math.ceil(_CHECKED_TOKENS / PAGE), bench)
    tables, _ = scattered_pages(bench, 1, _CHECKED_TOKENS, PAGE)
    embeddings, routings = (
        bench.randn(_CHECKED_TOKENS, len(weights.final_gain)),
        _routings(weights, _CHECKED_TOKENS, bench),
    )

    def logits(tokens: slice) -> Tensor:
        routed = [None if routing is None else routing[tokens].clone() for routing in routings]
        return decoder.logits(decoder.step(embeddings[None, tokens], tokens.start, tables, routed))

    actual = torch.cat([logits(slice(0, -1)), logits(slice(_CHECKED_TOKENS - 1, None))])
    return relative_error(actual, plain_logits(weights, embeddings, routings)[-2:])


def _routings(weights: ModelWeights, tokens: int, bench: Bench) -> list[Tensor | None]:
    shapes = (layer.experts and msgspec.structs.replace(layer.experts.shape, tokens=tokens) for layer in weights.layers)
    return [typical_logits(shape).to(bench.device) if shape else None for shape in shapes]


def _prefills_past_window(model: Model, load: Load) -> bool:
    """torch's fused attention has no window."""
    phase, _, length = load
    windows = (getattr(mixer, "window", None) for layer, _ in model.kinds for mixer in layer.mixers)
    return phase == "prefill" and any(window and window < length for window in windows)


def _of_replayed_kernels(calibration: Calibration) -> Calibration:
    """Without the probed providers that the replay does not run, whose speed it could neither confirm nor refute."""

    def is_replayed(row: Measurement) -> bool:
        if isinstance(row.op, Gemm):
            return row.op.dtype in MULTIPLIERS and row.impl == MULTIPLIERS[row.op.dtype].impl
        return row.impl in (TRITON, TORCH, *BACKENDS)

    profile = calibration.profile
    rows = [row for row in profile.measurements if row.source == "probed" and is_replayed(row)] if profile else []
    if not (profile and rows):
        return calibration
    return Calibration(calibration.gpu, [msgspec.structs.replace(profile, measurements=rows)])


def _best_prefill(calibration: Calibration) -> str:
    rows = [row for row in calibration.profile.measurements if row.impl in BACKENDS] if calibration.profile else []
    return min(rows, key=lambda row: row.seconds / row.op.flops).impl if rows else "sdpa flash"
