"""How much longer an engine's kernels take than the best that were timed."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...catalog.overheads import Overheads
from ..calibration import Calibration
from ..operations import Collective, Moe, PrefillAttention
from ..step.forward import Work

if TYPE_CHECKING:
    from .setup import Deployment

_FUSES_CASTS = (9, 10)  # major compute capabilities
_FUSES_EXPERTS = 10


def has_fused_experts(deployment: Deployment) -> bool:
    """Whether engines run NVIDIA's self-tuning MoE kernels, which include the routing, as on data-centre Blackwell."""
    return (deployment.gpu.compute_capability or (0, 0))[0] == _FUSES_EXPERTS


class KernelFactors:
    def __init__(self, deployment: Deployment, calibration: Calibration, overheads: Overheads) -> None:
        weights, gpu, self._overheads = deployment.model.weights, deployment.gpu, overheads
        self._has_dp_attention = deployment.parallelism.dp_attention > 1
        self._experts = 1.0 if has_fused_experts(deployment) else overheads.moe_prefill_factor
        fuses = weights == "fp8" and (gpu.compute_capability or (0, 0))[0] in _FUSES_CASTS
        self._base = overheads.kernel_factor * (overheads.fp8_factor if fuses else 1)

    def decoding(self, work: Work) -> float:
        overheads = self._overheads
        if isinstance(work.op, Moe):
            return self._base * (overheads.int4_experts_factor if work.op.dtype == "int4" else overheads.experts_factor)
        return 1.0 if isinstance(work.op, Collective) else self._base

    def prefilling(self, work: Work) -> float:
        """The factor in a step that holds a prompt."""
        overheads = self._overheads
        uneven = overheads.ranks_prefill_factor if self._has_dp_attention else 1
        if isinstance(work.op, PrefillAttention):
            return uneven * self._base * overheads.attention_prefill_factor
        experts = self._experts if isinstance(work.op, Moe) else 1
        return uneven * self.decoding(work) * overheads.prefill_factor * experts
