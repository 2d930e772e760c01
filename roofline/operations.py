"""The vocabulary shared by probes and planner. An operation knows its shape, FLOPs and bytes, once.

`traffic` is the least that must cross the memory pins (or the link, for transfers): read plus written.
`cold_bytes` is the part of it that cannot be in the L2 cache. The rest is activations, which the kernel before has just
written or the kernel after will read.
"""

from functools import cache
from typing import Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from ..catalog.dtypes import BYTES_PER_ELEMENT, Dtype

ACTIVATION_BYTES = 2
STATE_BYTES = 4  # a recurrent state is kept in FP32
# Zipf exponent of expert popularity in the MoE probe and in published MoE timings: mildly skewed.
PROBE_ROUTING_SKEW = 0.7


class _Operation(msgspec.Struct, frozen=True, tag_field="op", omit_defaults=True):
    dtype: Dtype

    @property
    def name(self) -> str:
        return str(self.__struct_config__.tag)

    @property
    def flops(self) -> float:
        return 0.0

    @property
    def traffic(self) -> float:
        return 0.0

    @property
    def cold_bytes(self) -> float:
        return self.traffic


class Gemm(_Operation, frozen=True, tag="gemm"):
    """Activations [m, k] times weights [n, k]. `dtype` is the weights'."""

    m: int
    n: int
    k: int

    @property
    def flops(self) -> float:
        return 2.0 * self.m * self.n * self.k

    @property
    def traffic(self) -> float:
        return self.cold_bytes + self.m * (self.k + self.n) * ACTIVATION_BYTES

    @property
    def cold_bytes(self) -> float:
        return self.n * self.k * BYTES_PER_ELEMENT[self.dtype]


class DecodeAttention(_Operation, frozen=True, tag="decode_attention"):
    """Attention of each sequence's last `queries` tokens to a paged cache of `dtype`, within an optional window."""

    batch: int
    context: int
    q_heads: int
    kv_heads: int
    head_dim: int
    window: int | None = None
    queries: int = 1  # more, where drafted tokens are checked

    @property
    def attended(self) -> int:
        return min(self.context, self.window or self.context)

    @property
    def flops(self) -> float:
        return 4.0 * self.batch * self.attended * self.queries * self.q_heads * self.head_dim

    @property
    def traffic(self) -> float:
        return self.cold_bytes + 2 * self.batch * self.queries * self.q_heads * self.head_dim * ACTIVATION_BYTES

    @property
    def cold_bytes(self) -> float:
        return 2 * self.batch * self.attended * self.kv_heads * self.head_dim * BYTES_PER_ELEMENT[self.dtype]


class MlaDecode(_Operation, frozen=True, tag="mla_decode"):
    """Decode with latent attention: all heads share one cached vector a token, which is both key and value."""

    batch: int
    context: int
    q_heads: int
    latent_dim: int
    rope_dim: int

    @property
    def flops(self) -> float:
        return 2.0 * self.batch * self.context * self.q_heads * (2 * self.latent_dim + self.rope_dim)

    @property
    def traffic(self) -> float:
        return self.cold_bytes + self.batch * self.q_heads * (2 * self.latent_dim + self.rope_dim) * ACTIVATION_BYTES

    @property
    def cold_bytes(self) -> float:
        return self.batch * self.context * (self.latent_dim + self.rope_dim) * BYTES_PER_ELEMENT[self.dtype]


class PrefillAttention(_Operation, frozen=True, tag="prefill_attention"):
    """Causal attention of `tokens` new tokens a sequence, which follow `context` tokens already cached."""

    batch: int
    tokens: int
    q_heads: int
    kv_heads: int
    head_dim: int
    context: int = 0
    window: int | None = None

    @property
    def flops(self) -> float:
        pairs = self._pairs_up_to(self.context + self.tokens) - self._pairs_up_to(self.context)
        return 4.0 * self.batch * pairs * self.q_heads * self.head_dim

    @property
    def traffic(self) -> float:
        return self.cold_bytes + 2 * self.batch * self.tokens * self.q_heads * self.head_dim * ACTIVATION_BYTES

    @property
    def cold_bytes(self) -> float:
        keys = self.tokens + min(self.context, self.window or self.context)
        return 2 * self.batch * keys * self.kv_heads * self.head_dim * BYTES_PER_ELEMENT[self.dtype]

    def _pairs_up_to(self, length: int) -> float:
        """Query-key pairs in the first `length` positions: a triangle, then a band as wide as the window."""
        band = min(length, self.window or length)
        return band * (band + 1) / 2 + (length - band) * band


class GatedDelta(_Operation, frozen=True):
    """The gated delta rule of a recurrent layer, over `tokens` new tokens of each sequence.

    Each value head keeps a state of head_dim x head_dim. Groups of value heads share a key head's queries and keys.
    """

    batch: int
    tokens: int
    key_heads: int
    value_heads: int
    head_dim: int

    @property
    def state_bytes(self) -> int:
        return self.batch * self.value_heads * self.head_dim**2 * STATE_BYTES

    @property
    def flops(self) -> float:
        """The FLOPs of three passes for each token: a read with its key, an update, and a read with its query."""
        return 6.0 * self.batch * self.tokens * self.value_heads * self.head_dim**2

    @property
    def traffic(self) -> float:
        heads = 2 * (self.key_heads + self.value_heads)  # queries and keys, values and outputs
        return self.cold_bytes + self.batch * self.tokens * heads * self.head_dim * ACTIVATION_BYTES


class GatedDeltaDecode(GatedDelta, frozen=True, tag="gated_delta_decode"):
    """The gated delta rule, token by token. When drafted tokens are checked, the state is saved after each."""

    @property
    def cold_bytes(self) -> float:
        return (1 + self.tokens) * self.state_bytes


class GatedDeltaPrefill(GatedDelta, frozen=True, tag="gated_delta_prefill"):
    """The gated delta rule in chunks, as matrix products. The state is read at the start and saved at the end."""

    @property
    def cold_bytes(self) -> float:
        return 2 * self.state_bytes


class Moe(_Operation, frozen=True, tag="moe"):
    """The routed experts of one layer, from routing to the weighted sum. `dtype` is the experts'."""

    tokens: int
    hidden: int
    expert_ffn: int
    experts: int
    top_k: int
    gated: bool = True
    skew: float = PROBE_ROUTING_SKEW

    @property
    def params_per_expert(self) -> int:
        return (3 if self.gated else 2) * self.hidden * self.expert_ffn

    @property
    def experts_touched(self) -> float:
        """The expected number of experts that at least one token picks."""
        return float(-np.expm1(-self.tokens * expert_rates(self.experts, self.top_k, self.skew)).sum())

    @property
    def flops(self) -> float:
        return 2.0 * self.tokens * self.top_k * self.params_per_expert

    @property
    def traffic(self) -> float:
        return self.cold_bytes + 2 * self.tokens * self.hidden * ACTIVATION_BYTES

    @property
    def cold_bytes(self) -> float:
        return self.experts_touched * self.params_per_expert * BYTES_PER_ELEMENT[self.dtype]


@cache
def expert_rates(experts: int, top_k: int, skew: float) -> NDArray[np.float64]:
    """Zipf rates r such that a token picks expert i with probability 1 - exp(-r[i]), and `top_k` experts in all."""
    popularity = np.arange(1, experts + 1, dtype=np.float64) ** -skew
    if top_k >= experts:
        return np.full(experts, np.inf)
    scale = 0.0
    for _ in range(40):  # Newton's method, which rises steadily to the root of a concave function
        missed = np.exp(-scale * popularity)
        scale += (top_k - (1 - missed).sum()) / (popularity * missed).sum()
    return scale * popularity


class _Transfer(_Operation, frozen=True):
    bytes: int

    @property
    def traffic(self) -> float:
        return self.bytes


class Read(_Transfer, frozen=True, tag="read"):
    pass


class Write(_Transfer, frozen=True, tag="write"):
    pass


class Copy(_Transfer, frozen=True, tag="copy"):
    pass


class Triad(_Transfer, frozen=True, tag="triad"):
    pass


class L2Read(_Transfer, frozen=True, tag="l2_read"):
    """Reading a buffer that stays in the cache: the one operation allowed to exceed pin bandwidth."""

    @property
    def cold_bytes(self) -> float:
        return 0.0


class HostToDevice(_Transfer, frozen=True, tag="host_to_device"):
    pass


class DeviceToHost(_Transfer, frozen=True, tag="device_to_host"):
    pass


class PeerCopy(_Transfer, frozen=True, tag="peer_copy"):
    """A copy from one card of a host to another, each given by its index there."""

    sender: int
    receiver: int


class Collective(_Transfer, frozen=True):
    """A collective among `gpus` cards. `bytes` is the size of the tensor that each ends with."""

    gpus: int

    @property
    def link_bytes(self) -> float:
        """The bytes that each card sends, as in NCCL's bus bandwidth."""
        return (self.gpus - 1) / self.gpus * self.bytes


class AllGather(Collective, frozen=True, tag="all_gather"):
    pass


class AllToAll(Collective, frozen=True, tag="all_to_all"):
    pass


class AllReduce(Collective, frozen=True, tag="all_reduce"):
    @property
    def link_bytes(self) -> float:
        return 2 * (self.gpus - 1) / self.gpus * self.bytes


SmallKernel = Literal["add_rmsnorm", "rope_cache", "silu_mul", "quantize_fp8"]


class Elementwise(_Transfer, frozen=True, tag="elementwise"):
    """One of a layer's small kernels, on activations that the kernel before it may have left in the cache."""

    kernel: SmallKernel | None = None
    tokens: int | None = None

    @property
    def cold_bytes(self) -> float:
        return 0.0


class Launch(_Operation, frozen=True, tag="launch"):
    """An empty kernel, replayed in a CUDA graph or launched eagerly from Python."""

    mode: Literal["graph", "eager"] = "graph"


Joint = AllReduce | AllGather | AllToAll | PeerCopy  # what takes several cards

Operation = (
    Gemm
    | DecodeAttention
    | MlaDecode
    | PrefillAttention
    | GatedDeltaDecode
    | GatedDeltaPrefill
    | Moe
    | Read
    | Write
    | Copy
    | Triad
    | L2Read
    | HostToDevice
    | DeviceToHost
    | Joint
    | Elementwise
    | Launch
)


def add_rmsnorm(tokens: int, hidden: int) -> Elementwise:
    """Reads the branch and the residual; writes their sum and its norm."""
    return Elementwise("bf16", 4 * tokens * hidden * ACTIVATION_BYTES, "add_rmsnorm", tokens)


def rope_cache(tokens: int, q_heads: int, kv_heads: int, head_dim: int) -> Elementwise:
    """Reads queries, keys and values; writes the rotated queries, and keys and values to the cache."""
    width = (q_heads + 2 * kv_heads) * head_dim
    return Elementwise("bf16", 2 * tokens * width * ACTIVATION_BYTES, "rope_cache", tokens)


def silu_mul(tokens: int, width: int) -> Elementwise:
    """Reads gate and up; writes their product."""
    return Elementwise("bf16", 3 * tokens * width * ACTIVATION_BYTES, "silu_mul", tokens)


def quantize_fp8(tokens: int, width: int) -> Elementwise:
    """Reads 16 bits an element; writes 8."""
    return Elementwise("bf16", tokens * width * (ACTIVATION_BYTES + 1), "quantize_fp8", tokens)


def is_cache_hit(op: Operation, seconds: float, pin_bandwidth: float) -> bool:
    """Whether bytes that should have come from memory must have been served by the cache."""
    return op.cold_bytes / seconds > pin_bandwidth
