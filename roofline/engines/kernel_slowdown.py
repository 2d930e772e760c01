"""How much longer an engine's kernels take than the best that were timed."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...catalog.overheads import Overheads
from ..calibration import Calibration
from ..operations import Collective, DecodeAttention, Gemm, MlaDecode, Moe, Operation, PrefillAttention
from ..profiles.datasheet import ideal_times
from ..step.forward import Work

if TYPE_CHECKING:
    from .setup import Deployment

_FUSES_CASTS = (9, 10)  # major compute capabilities
_FUSES_EXPERTS = 10
_CORNER = 3  # the sharpness of the roofline's corner, as in a calibration's law


def unfused_router_layers(deployment: Deployment) -> int:
    """The MoE layers whose routing takes kernels of its own. On data-centre Blackwell, the MoE kernels include it."""
    if (deployment.gpu.compute_capability or (0, 0))[0] == _FUSES_EXPERTS:
        return 0
    return sum(count for layer, count in deployment.model.kinds if layer.experts and layer.experts.biased)


class KernelFactors:
    """The factor on each operation's time. It depends on the operation alone, and not on what shares its step."""

    def __init__(self, deployment: Deployment, calibration: Calibration, overheads: Overheads) -> None:
        self._gpu, self._overheads = deployment.gpu, overheads
        fuses = deployment.model.weights == "fp8" and (self._gpu.compute_capability or (0, 0))[0] in _FUSES_CASTS
        self._fused = overheads.fp8_factor if fuses else 1

    def __call__(self, work: Work) -> float:
        return self._of_the_engine(work) * self._of_the_server(work.op)

    def _of_the_engine(self, work: Work) -> float:
        op, overheads = work.op, self._overheads
        match op:
            case Collective():
                return 1.0
            case PrefillAttention():
                return self._fused * overheads.attention_prefill_factor
            case Moe() if self._gpu.dequantises(op.dtype):
                return self._fused * self._where_compute_bound(op, overheads.marlin_prefill_factor)
            case Gemm(dtype="fp8"):
                return self._fused * self._where_compute_bound(op, overheads.fp8_prefill_factor)
        return self._fused

    def _of_the_server(self, op: Operation) -> float:
        """The part that only a fit to the user's own server sets."""
        overheads = self._overheads
        match op:
            case Collective():
                return overheads.link_factor
            case DecodeAttention() | MlaDecode():
                return overheads.kernel_factor * overheads.attention_factor
            case Gemm() | Moe() | PrefillAttention():
                return overheads.kernel_factor * self._where_compute_bound(op, overheads.prefill_factor)
        return overheads.kernel_factor

    def _where_compute_bound(self, op: Operation, factor: float) -> float:
        """A prefill factor, in the measure that arithmetic and not the reading of weights sets the matmul's time."""
        if factor == 1:
            return 1.0
        memory, compute = ideal_times(op, self._gpu)
        return 1 + (factor - 1) / (1 + (memory / compute) ** _CORNER)
