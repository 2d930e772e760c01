"""What layers are made of: mixers, which carry information between tokens, and MLPs.

A block lists its linear layers for a given hidden size. Its `small_params` are the rest: norms, sinks, convolutions.
"""

from math import ceil
from typing import Annotated, Literal

import msgspec

from .formats import Linear

Size = Annotated[int, msgspec.Meta(gt=0, le=2**31)]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**48)]


class _Block(msgspec.Struct, frozen=True, forbid_unknown_fields=True, tag=True):
    @property
    def small_params(self) -> int:
        return 0


class Attention(_Block, frozen=True):
    """Multi-head, grouped-query or multi-query attention."""

    heads: Size
    kv_heads: Size
    head_dim: Size
    v_head_dim: Size | None = None  # where values are narrower than keys
    window: Size | None = None
    chunked: bool = False  # the window restarts at each multiple of its length, rather than sliding
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False
    qk_norm_spans_heads: bool = False
    gated: bool = False  # a gate on the output, as wide as the queries
    sinks: bool = False
    keys_are_values: bool = False  # one projection makes both, though both are cached
    borrows_kv: bool = False  # reads an earlier layer's cache, and has none of its own

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.kv_heads} KV heads do not divide {self.heads} query heads")

    @property
    def value_dim(self) -> int:
        return self.v_head_dim or self.head_dim

    @property
    def cached_per_token(self) -> int:
        return 0 if self.borrows_kv else self.kv_heads * (self.head_dim + self.value_dim)

    @property
    def small_params(self) -> int:
        normed_heads = self.heads + self.kv_heads if self.qk_norm_spans_heads else 2 - self.borrows_kv
        return self.qk_norm * normed_heads * self.head_dim + self.sinks * self.heads

    def linears(self, hidden: int) -> tuple[Linear, ...]:
        queries = self.heads * self.head_dim * (1 + self.gated)
        keys_and_values = self.cached_per_token // (1 + self.keys_are_values)
        return (
            Linear("attention.qkv", queries + keys_and_values, hidden, self.qkv_bias, modules=3),
            Linear("attention.out", hidden, self.heads * self.value_dim, self.out_bias),
        )


class LatentAttention(_Block, frozen=True):
    """MLA: a token caches one latent vector for all heads. A sparse indexer may pick the tokens to attend to."""

    heads: Size
    kv_rank: Size
    rope_dim: Count
    nope_dim: Size
    v_head_dim: Size
    q_rank: Size | None = None
    index_heads: Count = 0
    index_dim: Count = 0
    index_top_k: Size | None = None
    index_pool: Size = 1  # tokens that share one of the indexer's keys
    gated: bool = False  # a gate on the output, as wide as the values

    @property
    def window(self) -> None:
        """None, since every token stays cached, even where the indexer reads few of them."""

    @property
    def cached_per_token(self) -> int:
        return self.kv_rank + self.rope_dim + ceil(self.index_dim / self.index_pool)

    @property
    def small_params(self) -> int:
        positions = self.index_pool if self.index_pool > 1 else 0
        return (self.q_rank or 0) + self.kv_rank + (2 + positions) * self.index_dim

    def linears(self, hidden: int) -> tuple[Linear, ...]:
        query_source = self.q_rank or hidden
        compressed = (self.q_rank or 0) + self.kv_rank + self.rope_dim
        gate = [Linear("latent.gate", self.heads * self.v_head_dim, hidden)] if self.gated else []
        attention = (
            Linear("latent.down", compressed, hidden, modules=2 if self.q_rank else 1),
            Linear("latent.q_up", self.heads * (self.nope_dim + self.rope_dim), query_source),
            Linear("latent.kv_up", self.heads * (self.nope_dim + self.v_head_dim), self.kv_rank),
            *gate,
            Linear("attention.out", hidden, self.heads * self.v_head_dim),
        )
        if not self.index_heads:
            return attention
        pool = [Linear("indexer.pool", self.index_dim, hidden, quantizable=False)] if self.index_pool > 1 else []
        return (
            *attention,
            Linear("indexer.q", self.index_heads * self.index_dim, query_source),
            Linear("indexer.k", self.index_dim, hidden),
            *pool,
            Linear("indexer.weights", self.index_heads, hidden, quantizable=False),
        )


class CompressedAttention(_Block, frozen=True):
    """Attention whose heads share one vector as key and value. Older tokens' vectors are pooled in runs.

    An indexer, with pooled keys of its own, may pick the runs to attend to.
    """

    heads: Size
    head_dim: Size
    q_rank: Size
    out_groups: Size  # of heads, each projected to `out_rank` on the way out
    out_rank: Size
    recent: Size  # tokens
    pool: Size | None = None  # tokens in a run; None where only the recent ones are kept
    overlaps: bool = False  # a run also draws on the one before it
    index_heads: Count = 0
    index_dim: Count = 0
    index_top_k: Size | None = None  # runs

    @property
    def window(self) -> None:
        """None, since every run stays cached. The recent tokens count as state, since their number is fixed."""

    @property
    def cached_per_token(self) -> int:
        return ceil((self.head_dim + self.index_dim) / self.pool) if self.pool else 0

    @property
    def state_bytes(self) -> int:
        """The bytes of the recent tokens at 16 bits, and of the unpooled tokens' values and scores at 32."""
        waiting = (self.pool or 0) * (1 + self.overlaps)
        return 2 * self.recent * self.head_dim + 4 * waiting * 2 * self.pooled_width

    @property
    def pooled_width(self) -> int:
        """The number of elements that each token contributes to the runs that it is part of."""
        return (1 + self.overlaps) * (self.head_dim + self.index_dim) if self.pool else 0

    @property
    def small_params(self) -> int:
        pooling = self.pool * self.pooled_width + self.head_dim + self.index_dim if self.pool else 0
        return self.q_rank + self.head_dim + self.heads + pooling

    def linears(self, hidden: int) -> tuple[Linear, ...]:
        narrowed = self.out_groups * self.out_rank
        linears = [
            Linear("compressed.down", self.q_rank + self.head_dim, hidden, modules=2),
            Linear("compressed.q_up", self.heads * self.head_dim, self.q_rank),
            Linear("compressed.narrow", narrowed, ceil(self.heads * self.head_dim / self.out_groups)),
            Linear("compressed.out", hidden, narrowed),
        ]
        if self.pool:
            linears.append(Linear("compressed.pool", 2 * self.pooled_width, hidden, quantizable=False))
        if self.index_heads:
            linears.append(Linear("indexer.q", self.index_heads * self.index_dim, self.q_rank))
            linears.append(Linear("indexer.weights", self.index_heads, hidden, quantizable=False))
        return tuple(linears)


class Recurrent(_Block, frozen=True):
    """Mamba, gated delta nets, linear attention and short convolutions: a fixed state in place of a growing cache."""

    heads: Size
    in_width: Size
    out_width: Size
    state: Count = 0  # elements for each sequence, kept at 32 bits
    conv_width: Count = 0
    conv_taps: Count = 0
    other_params: Count = 0
    delta_dim: Count = 0  # the size of a head's keys, in a gated delta net. Its `heads` are the key heads

    @property
    def state_bytes(self) -> int:
        return 4 * self.state + 2 * self.conv_width * self.conv_taps

    @property
    def small_params(self) -> int:
        return self.conv_width * self.conv_taps + self.other_params

    def linears(self, hidden: int) -> tuple[Linear, ...]:
        return Linear("recurrent.in", self.in_width, hidden), Linear("recurrent.out", hidden, self.out_width)


class DenseMlp(_Block, frozen=True):
    """An MLP that every token passes through. Shared experts are one of these, beside the routed ones."""

    ffn: Size
    gated: bool = True
    bias: bool = False
    role: Literal["dense", "shared"] = "dense"

    def linears(self, hidden: int) -> tuple[Linear, ...]:
        return _up_and_down(self.role, hidden, self.ffn, self.gated, self.bias)


class Experts(_Block, frozen=True):
    """Routed experts, of which a token uses `top_k`."""

    experts: Size
    top_k: Size
    ffn: Size
    gated: bool = True
    bias: bool = False
    biased: bool = False  # picked by a sigmoid and a balancing bias, not by a softmax
    latent: Size | None = None  # the experts' input width, where it is projected down from the hidden size
    plain_latent: bool = False  # the projections to and from that width are never quantised
    ranks: Size = 1  # GPUs that they are spread over, under expert parallelism

    def __post_init__(self) -> None:
        if self.top_k > self.experts:
            raise ValueError(f"a token cannot pick {self.top_k} of {self.experts} experts")

    @property
    def held(self) -> int:
        return self.experts // self.ranks

    def linears(self, hidden: int) -> tuple[Linear, ...]:
        """The linear layers that every token passes through: the router and any latent projections."""
        router = Linear("router", self.experts, hidden, self.bias, quantizable=False)
        if self.latent is None:
            return (router,)
        return (
            router,
            Linear("experts.enter", self.latent, hidden, quantizable=not self.plain_latent),
            Linear("experts.leave", hidden, self.latent, quantizable=not self.plain_latent),
        )

    def one_expert(self, hidden: int) -> tuple[Linear, ...]:
        return _up_and_down("experts", self.latent or hidden, self.ffn, self.gated, self.bias)


def _up_and_down(role: str, hidden: int, ffn: int, gated: bool, bias: bool) -> tuple[Linear, ...]:
    return (
        Linear(f"{role}.up", ffn * (1 + gated), hidden, bias, modules=1 + gated),
        Linear(f"{role}.down", hidden, ffn, bias),
    )


Mixer = Attention | LatentAttention | CompressedAttention | Recurrent
Mlp = DenseMlp | Experts
Block = Mixer | Mlp
