"""How the engine is to be run. Whatever is left as None is the engine's default, or is chosen by the planner."""

from typing import get_args

import msgspec

from ...catalog.dtypes import Dtype
from ...catalog.engines import find_engine
from ...catalog.errors import InputError
from ...catalog.gpus import Gpu
from ...catalog.models import KvDtype, Model
from ..engines.budget import Deployment
from ..options import MAX_CLIENTS, MAX_TOKENS, check_bounds
from .fitting import round_length


class Setup(msgspec.Struct, frozen=True, kw_only=True):
    tp: int | None = None
    pp: int | None = None
    expert_parallel: bool = False
    weights: Dtype | None = None
    kv_dtype: KvDtype | None = None
    engine: str = "vllm"
    engine_version: str | None = None
    memory_fraction: float | None = None
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None

    def __post_init__(self) -> None:
        lengths = dict.fromkeys(("max_model_len", "max_num_batched_tokens"), (2, MAX_TOKENS))
        gpus = dict.fromkeys(("tp", "pp"), (1, 256))
        check_bounds(self, {**lengths, **gpus, "memory_fraction": (0.01, 1), "max_num_seqs": (1, MAX_CLIENTS)})
        for dtype, known in ((self.weights, get_args(Dtype)), (self.kv_dtype, get_args(KvDtype))):
            if dtype not in (None, *known):
                raise InputError(f"{dtype!r} is not one of {', '.join(known)}.")

    def deploy(self, model: Model, gpu: Gpu, longest_request: int) -> Deployment:
        """On one GPU, unless `tp` or `pp` says otherwise."""
        longest_request = min(longest_request, model.max_context or longest_request)
        return Deployment(
            model=model,
            gpu=gpu,
            engine=find_engine(self.engine, self.engine_version),
            max_model_len=self.max_model_len or round_length(longest_request, model),
            tp=self.tp or 1,
            pp=self.pp or 1,
            expert_parallel=self.expert_parallel,
            kv_dtype=self.kv_dtype,
            memory_fraction=self.memory_fraction,
            max_num_seqs=self.max_num_seqs,
            max_num_batched_tokens=self.max_num_batched_tokens,
        )
