"""What layers are made of: mixers, which carry information between tokens, and MLPs.

A block lists its linear layers for a given hidden size. Its `small_params` are the rest: norms, sinks, convolutions.
"""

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

    @property
    def window(self) -> None:
        """Every token stays cached, even where the indexer reads few of them."""

    @property
    def cached_per_token(self) -> int:
        return self.kv_rank + self.rope_dim + self.index_dim

    @property
    def small_params(self) -> int:
        return (self.q_rank or 0) + self.kv_rank + 2 * self.index_dim

    def linears(self, hidden: int) -> tuple[Linear, ...]:
        query_source = self.q_rank or hidden
        compressed = (self.q_rank or 0) + self.kv_rank + self.rope_dim
        attention = (
            Linear("latent.down", compressed, hidden, modules=2 if self.q_rank else 1),
            Linear("latent.q_up", self.heads * (self.nope_dim + self.rope_dim), query_source),
            Linear("latent.kv_up", self.heads * (self.nope_dim + self.v_head_dim), self.kv_rank),
            Linear("attention.out", hidden, self.heads * self.v_head_dim),
        )
        if not self.index_heads:
            return attention
        return (
            *attention,
            Linear("indexer.q", self.index_heads * self.index_dim, query_source),
            Linear("indexer.k", self.index_dim, hidden),
            Linear("indexer.weights", self.index_heads, hidden, quantizable=False),
        )


class Recurrent(_Block, frozen=True):
    """Mamba, gated delta nets, linear attention and short convolutions: a fixed state in place of a growing cache."""

    heads: Size
    in_width: Size
    out_width: Size
    state: Count = 0  # elements for each sequence, kept at 32 bits
    conv_width: Count = 0
    conv_taps: Count = 0
    other_params: Count = 0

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
    ranks: Size = 1  # GPUs that they are spread over, under expert parallelism

    def __post_init__(self) -> None:
        if self.top_k > self.experts:
            raise ValueError(f"a token cannot pick {self.top_k} of {self.experts} experts")

    @property
    def held(self) -> int:
        return self.experts // self.ranks

    def linears(self, hidden: int) -> tuple[Linear, ...]:
        """Those that every token passes through."""
        router = Linear("router", self.experts, hidden, self.bias, quantizable=False)
        if self.latent is None:
            return (router,)
        return router, Linear("experts.enter", self.latent, hidden), Linear("experts.leave", hidden, self.latent)

    def one_expert(self, hidden: int) -> tuple[Linear, ...]:
        return _up_and_down("experts", self.latent or hidden, self.ffn, self.gated, self.bias)


def _up_and_down(role: str, hidden: int, ffn: int, gated: bool, bias: bool) -> tuple[Linear, ...]:
    return (
        Linear(f"{role}.up", ffn * (1 + gated), hidden, bias, modules=1 + gated),
        Linear(f"{role}.down", hidden, ffn, bias),
    )


Mixer = Attention | LatentAttention | Recurrent
Mlp = DenseMlp | Experts
Block = Mixer | Mlp
