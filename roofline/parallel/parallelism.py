"""How one replica is spread over GPUs, and which ways a model allows."""

import msgspec
from msgspec.structs import replace

from ...catalog.errors import InputError
from ...catalog.models import Attention, CompressedAttention, Experts, Model, Recurrent

MAX_TP = 64
MOST_STAGES = 16  # that are tried unasked
GPUS_PER_HOST = 8

_DP_ATTENTION_GPUS = 2, 4, 8, 16, 32
_DP_ATTENTION_TPS = 1, 2, 4, 8


class Parallelism(msgspec.Struct, frozen=True):
    tp: int = 1
    pp: int = 1
    expert_parallel: bool = False  # each GPU of a stage holds whole experts, rather than a slice of each
    dp_attention: int = 1  # ranks of `tp` GPUs, each with its own requests and all but the routed experts

    @property
    def width(self) -> int:
        """The GPUs of one stage, which hold the routed experts once between them."""
        return self.tp * self.dp_attention

    @property
    def gpus(self) -> int:
        return self.width * self.pp

    def check(self, model: Model) -> None:
        if not 1 <= self.tp <= MAX_TP:
            raise InputError(f"--tp must be from 1 to {MAX_TP}, not {self.tp}.")
        if not 1 <= self.pp <= len(model.layers):
            raise InputError(f"--pp must be from 1 to the model's {len(model.layers)} layers, not {self.pp}.")
        if self.expert_parallel and not model.is_moe:
            raise InputError(f"{model.name} has no experts to spread. Leave out expert parallelism.")
        ranks, obstacle = self.dp_attention, self.obstacle(model)
        if ranks > 1 and not model.is_moe:
            raise InputError(f"{model.name} has no experts for data-parallel ranks to share. Give --replicas instead.")
        if obstacle and ranks > 1 and not replace(self, dp_attention=1).obstacle(model):
            raise InputError(f"--dp-attention {ranks} at TP {self.tp} {obstacle} of {model.name}. Use a power of two.")
        if obstacle:
            choices = ", ".join(str(way.tp) for way in parallelisms(model, MAX_TP, None, 1, self.expert_parallel))
            raise InputError(
                f"TP {self.tp} {obstacle} of {model.name}. Use --tp {choices}, or --pp for other GPU counts."
            )

    def obstacle(self, model: Model) -> str | None:
        """A phrase for what in the model's shapes rules out this parallelism, if anything does."""
        for layer, _ in model.kinds:
            for mixer in layer.mixers:
                if mixer.heads % self.tp:
                    kind = "recurrent" if isinstance(mixer, Recurrent) else "query"
                    return f"does not divide the {mixer.heads} {kind} heads"
                if isinstance(mixer, Attention) and mixer.kv_heads % self.tp and self.tp % mixer.kv_heads:
                    return f"can neither split nor replicate the {mixer.kv_heads} KV heads"
                if isinstance(mixer, CompressedAttention) and mixer.out_groups % self.tp:
                    return f"does not divide the {mixer.out_groups} groups of heads"
            for mlp in layer.mlps:
                if isinstance(mlp, Experts) and self.expert_parallel:
                    if mlp.experts % self.width:
                        return f"does not divide the {mlp.experts} experts"
                elif mlp.ffn % (self.width if isinstance(mlp, Experts) else self.tp):
                    return f"does not divide the MLP width, {mlp.ffn},"
        return None


def parallelisms(
    model: Model,
    widest_tp: int = GPUS_PER_HOST,
    tp: int | None = None,
    pp: int | None = None,
    expert_parallel: bool = False,
    dp_attention: int = 1,
) -> list[Parallelism]:
    """Every parallelism that the model allows, by TP and then by PP. A given `tp` or `pp` is kept, or else refused."""
    Parallelism(tp or 1, pp or 1, expert_parallel, dp_attention).check(model)
    widths = [tp] if tp else range(1, min(widest_tp, MAX_TP) + 1)
    depths = [pp] if pp else range(1, min(MOST_STAGES, len(model.layers)) + 1)
    allowed = (width for width in widths if not Parallelism(width, 1, expert_parallel, dp_attention).obstacle(model))
    return [Parallelism(width, depth, expert_parallel, dp_attention) for width in allowed for depth in depths]


def data_parallelisms(model: Model, widest_tp: int) -> list[Parallelism]:
    """The parallelisms with data-parallel attention and expert parallelism, by their GPUs and then by TP."""
    sizes = ((gpus, tp) for gpus in _DP_ATTENTION_GPUS for tp in _DP_ATTENTION_TPS if tp < min(gpus, 2 * widest_tp))
    ways = (Parallelism(tp, expert_parallel=True, dp_attention=gpus // tp) for gpus, tp in sizes)
    return [way for way in ways if model.is_moe and not way.obstacle(model)]


ONE_GPU = Parallelism()
