"""How the user asks for an engine to be run, and one replica as it would then be launched."""

import math
from itertools import chain
from typing import Annotated, Any, Literal, get_args

import msgspec

from ...catalog.dtypes import SPELLINGS, Dtype
from ...catalog.engines import Policy, engine_names, find_engine_spec
from ...catalog.errors import InputError, UnsupportedError
from ...catalog.gpus import Gpu, Link
from ...catalog.models import KvDtype, Model
from ...catalog.models.gguf_types import gguf_types
from ...catalog.models.quantization import precisions, with_weights
from ..options import Amount, Choice, Count, Flag, Gibibytes, Options, Text
from ..parallel.parallelism import ONE_GPU, Parallelism, parallelisms
from ..parallel.sharding import cut_group, with_groups_whole
from ..step.network import USUAL_NETWORK, Network
from ..step.speculation import USUAL_DRAFT_TOKENS, Method, Speculation, speculation
from ..workload.limits import MAX_CLIENTS, MAX_TOKENS
from . import Engine, find_engine

Role = Literal["prefill", "decode"]

LENGTH_STEP = 256
MAX_GPUS = 256  # along one axis of parallelism, and in one machine

_MOST_DRAFT_TOKENS = 32
_NARROWER_GROUPS = 64, 32


class _Context(Count):
    metavar = "N|auto"

    def parse(self, text: str) -> Any:
        return "auto" if text.strip().casefold() in ("auto", "-1") else super().parse(text)

    def check(self, name: str, value: Any) -> None:
        if value != "auto":
            super().check(name, value)


class Setup(Options, frozen=True, kw_only=True):
    """The options of one replica. One that is None takes the engine's default, or is chosen by the planner."""

    # fmt: off
    tp: Annotated[
        int | None,
        Count("--tp", "--tensor-parallel-size", "--tp-size", "--tp_size", help="Tensor-parallel GPUs.", most=MAX_GPUS),
    ] = None
    pp: Annotated[
        int | None,
        Count("--pp", "--pipeline-parallel-size", "--pp-size", "--pp_size", help="Pipeline stages.", most=MAX_GPUS),
    ] = None
    expert_parallel: Annotated[
        bool, Flag("--expert-parallel", "--enable-expert-parallel", help="Give each GPU whole experts.")
    ] = False
    dp_attention: Annotated[
        int | None,
        Count(
            "--dp-attention", help="Ranks of --tp GPUs, each with its own cache, that share the experts.", most=MAX_GPUS
        ),
    ] = None
    weights: Annotated[
        str | None,
        Choice(
            "--weights", "--quantization", among=precisions(), spellings=SPELLINGS, metavar="DTYPE",
            help=f"Weights' precision, if not as stored: {', '.join(get_args(Dtype))}, or GGUF's, such as q4_k_m.",
        ),
    ] = None
    kv_dtype: Annotated[
        KvDtype | None,
        Choice(
            "--kv-dtype", "--kv-cache-dtype", among=get_args(KvDtype), spellings=SPELLINGS | {"q8_0": "int8"},
            metavar="DTYPE", help=f"Precision of the KV cache: {', '.join(get_args(KvDtype))}.",
        ),
    ] = None
    engine: Annotated[
        str,
        Text(
            "--engine", metavar="|".join(engine_names()), parse=lambda name: find_engine_spec(name).name,
            help="The serving engine. By default vllm, or llama.cpp for GGUF weights.",
        ),
    ] = "vllm"
    engine_version: Annotated[
        str | None, Text("--engine-version", metavar="VERSION", help="The engine's version; by default the newest.")
    ] = None
    memory_fraction: Annotated[
        float | None,
        Amount(
            "--memory-fraction", "--gpu-memory-utilization", "--mem-fraction-static",
            "--kv_cache_free_gpu_memory_fraction", least=0.01, most=1,
            help="The memory fraction, as the chosen engine defines it.",
        ),
    ] = None
    kv_pool_tokens: Annotated[
        int | None,
        Count("--kv-pool-tokens", help="A running server's KV pool, in place of a forecast of it.", most=10**10),
    ] = None
    max_model_len: Annotated[
        int | Literal["auto"] | None,
        _Context(
            "--max-model-len", "--context-length", "--max_seq_len", least=2, most=MAX_TOKENS,
            help="Longest request. By default, the longest that costs no capacity; auto is the longest that fits.",
        ),
    ] = None
    max_num_seqs: Annotated[
        int | None,
        Count(
            "--max-num-seqs", "--max-running-requests", "--max_batch_size", most=MAX_CLIENTS,
            help="Most requests in a batch.",
        ),
    ] = None
    max_num_batched_tokens: Annotated[
        int | None,
        Count(
            "--max-num-batched-tokens", "--chunked-prefill-size", "--max_num_tokens", least=2, most=MAX_TOKENS,
            help="Most tokens in a step.",
        ),
    ] = None
    state_ratio: Annotated[
        float | None,
        Amount(
            "--mamba-full-memory-ratio", least=0.001, most=1000,
            help="SGLang's pool of recurrent state over its KV pool. By default, what the load needs.",
        ),
    ] = None
    language_model_only: Annotated[
        bool, Flag("--language-model-only", help="Serve a vision or audio model for text alone.")
    ] = False
    use_fit: Annotated[
        str | None,
        Text("--use-fit", metavar="NAME|none", help="A stored fit. By default, the newest one of this deployment."),
    ] = None
    link: Annotated[
        Link | None,
        Choice(
            "--link", among=get_args(Link),
            help="The link between a host's cards. By default NVLink if built in, else the card's PCIe.",
        ),
    ] = None
    ecc: Annotated[
        Literal["on", "off"] | None,
        Choice(
            "--ecc", among=("on", "off"), spellings={"true": "on", "false": "off"},
            help="ECC costs GDDR6 cards memory and bandwidth. By default, as probed or as the card ships.",
        ),
    ] = None
    p2p: Annotated[
        Literal["on", "off"] | None,
        Choice(
            "--p2p", among=("on", "off"), spellings={"true": "on", "false": "off"},
            help="Whether cards on PCIe can reach each other's memory. By default, all but GeForce 40 and 50 can.",
        ),
    ] = None
    enforce_eager: Annotated[
        bool, Flag("--enforce-eager", "--disable-cuda-graph", help="Run without CUDA graphs.")
    ] = False
    no_async_scheduling: Annotated[
        bool,
        Flag("--no-async-scheduling", "--disable-overlap-schedule", help="Prepare each step after the last has ended."),
    ] = False
    no_prefix_caching: Annotated[
        bool, Flag("--no-enable-prefix-caching", "--disable-radix-cache", help="Run without a prefix cache.")
    ] = False
    api_server_count: Annotated[
        int | None,
        Count("--api-server-count", help="vLLM's API server processes; by default one for each rank.", most=MAX_GPUS),
    ] = None
    stream_interval: Annotated[
        int | None, Count("--stream-interval", help="Tokens in each message of a streamed reply.", most=MAX_TOKENS)
    ] = None
    kv_offload: Annotated[
        float,
        Gibibytes(
            "--kv-offload", "--kv-offloading-size", help="Host memory that a replica caches KV in.", most=100_000
        ),
    ] = 0.0
    network_gbps: Annotated[
        float,
        Amount(
            "--network", "--network-gbps", least=0.1, most=10**9,
            help="Gb/s for each GPU between machines; 400 by default.",
        ),
    ] = USUAL_NETWORK.gbps
    speculative: Annotated[
        Method | None,
        Choice(
            "--speculative", among=get_args(Method),
            spellings={"draft_model": "draft", "standalone": "draft", "nextn": "mtp", "none": None},
            help="The method of speculative decoding.",
        ),
    ] = None
    draft_model: Annotated[
        str | None, Text("--draft-model", metavar="MODEL", help="The draft model, or the EAGLE-3 head.")
    ] = None
    draft_tokens: Annotated[
        int | None, Count("--draft-tokens", help="Tokens drafted a step; 3 by default.", most=_MOST_DRAFT_TOKENS)
    ] = None
    acceptance_length: Annotated[
        float | None,
        Amount(
            "--acceptance-length", least=1, most=_MOST_DRAFT_TOKENS + 1,
            help="Mean tokens that a step emits, the model's own included; by default, the method's usual.",
        ),
    ] = None
    # fmt: on

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.speculative and (self.draft_model or self.draft_tokens or self.acceptance_length):
            raise InputError("--draft-model, --draft-tokens and --acceptance-length need a method: add --speculative.")
        if self.draft_model and self.speculative in ("ngram", "mtp"):
            raise InputError(f"--speculative {self.speculative} runs no other model: leave out --draft-model.")
        if (self.acceptance_length or 0) > (most := (self.draft_tokens or USUAL_DRAFT_TOKENS) + 1):
            raise InputError(f"A step emits at most {most} tokens: lower --acceptance-length, or raise --draft-tokens.")

    @property
    def given(self) -> dict[str, Any]:
        """The fields that differ from their defaults."""
        usual = Setup()
        return {name: value for name, value in msgspec.structs.asdict(self).items() if value != getattr(usual, name)}

    @property
    def stated_length(self) -> int | None:
        return None if self.max_model_len == "auto" else self.max_model_len

    @property
    def parallelism(self) -> Parallelism:
        """The layout that was asked for, with 1 for each size that was not given."""
        return Parallelism(self.tp or 1, self.pp or 1, self.expert_parallel, self.dp_attention or 1)

    def parallelisms(self, model: Model, widest_tp: int) -> list[Parallelism]:
        """The layouts that the model allows and that load. A given `tp` is kept even so, to be refused later."""
        widest_tp = widest_tp if find_engine_spec(self.engine, self.engine_version).has("tensor_parallel") else 1
        allowed = parallelisms(model, widest_tp, self.tp, self.pp, self.expert_parallel, self.dp_attention or 1)
        ways = [with_groups_whole(model, way) for way in allowed]
        return [way for way in ways if not cut_group(model, way)] or ways

    def apply_link_and_ecc(self, gpu: Gpu) -> Gpu:
        if gpu.is_slice and self.parallelism.gpus > 1:
            raise UnsupportedError(
                "MIG slices have no link between them, so a replica is one slice: leave out --tp and --pp."
            )
        return gpu.installed(self.link, *(None if each is None else each == "on" for each in (self.ecc, self.p2p)))

    def deploy(self, model: Model, gpu: Gpu, longest_request: int) -> "Deployment":
        """A deployment whose context is just long enough, unless one was stated."""
        length = self.stated_length or round_length(min(longest_request, model.max_context or longest_request), model)
        model, way = find_engine(self.engine, self.engine_version).as_loaded(model, self), self.parallelism
        if not way.obstacle(model):
            model = _in_groups_that_divide(model, way)
            way = with_groups_whole(model, way)
        return Deployment(model, self.apply_link_and_ecc(gpu), self, length, way)


def _in_groups_that_divide(model: Model, way: Parallelism) -> Model:
    """The model in narrower INT4 groups, if it is yet to be quantised and the usual ones do not suit the TP."""
    if not (model.converted_from and model.precision == "int4"):
        return model
    choices = chain([model], (with_weights(model, "int4", group) for group in _NARROWER_GROUPS))
    return next((each for each in choices if not cut_group(each, with_groups_whole(each, way))), model)


class Deployment(msgspec.Struct, frozen=True):
    """One replica: a model on a card, with the choices that its Setup left to the planner settled."""

    model: Model
    gpu: Gpu
    setup: Setup
    max_model_len: int
    parallelism: Parallelism = ONE_GPU
    role: Role | None = None  # where prefill and decode have workers of their own
    clients: int | None = None  # the most requests that it will be sent at once, if that is known
    serves_chats: bool = False

    @property
    def engine(self) -> Engine:
        return find_engine(self.setup.engine, self.setup.engine_version)

    @property
    def policy(self) -> Policy:
        policy = self.engine.spec.policy
        return msgspec.structs.replace(policy, async_scheduling=False) if self.setup.no_async_scheduling else policy

    @property
    def api_servers(self) -> int:
        return self.setup.api_server_count or self.parallelism.dp_attention

    @property
    def kv_dtype(self) -> Dtype:
        return self.model.cache_dtype(self.setup.kv_dtype or self.engine.usual_kv_dtype(self.model))

    @property
    def reads_media(self) -> bool:
        """Whether it runs a vision or audio encoder."""
        return bool(self.model.towers) and not self.setup.language_model_only

    @property
    def microbatches(self) -> int:
        """The microbatches in flight at once. With one, pipeline stages only take turns."""
        return self.parallelism.pp if self.engine.has("microbatches") else 1

    @property
    def network(self) -> Network:
        return Network(self.setup.network_gbps)

    @property
    def speculation(self) -> Speculation | None:
        setup, tokens = self.setup, self.setup.draft_tokens or USUAL_DRAFT_TOKENS
        if not setup.speculative:
            return None
        return speculation(self.model, setup.speculative, setup.draft_model, tokens, setup.acceptance_length)

    @property
    def draft_parallelism(self) -> Parallelism:
        """The drafter's layout. One with no experts has nothing to share between ranks."""
        drafter = self.speculation and self.speculation.drafter
        shares_experts = drafter and drafter.is_moe and self.model.is_moe
        return self.parallelism if shares_experts else Parallelism(self.parallelism.tp)

    @property
    def runs_in_fp16(self) -> bool:
        return self.model.weights == "fp16" or (self.model.weights != "fp32" and not self.gpu.has_bf16)

    def nodes(self, replicas: int, gpus_per_node: int) -> int:
        """The machines that so many replicas take. A small replica never straddles two."""
        per_node = min(gpus_per_node, self.gpu.per_host or gpus_per_node) / self.parallelism.gpus
        return math.ceil(replicas / (int(per_node) or per_node))

    def with_parallelism(self, parallelism: Parallelism) -> "Deployment":
        return msgspec.structs.replace(self, parallelism=parallelism)

    def with_context_for(self, tokens: int) -> "Deployment":
        """The deployment with a context that just holds such requests, if that is shorter."""
        return msgspec.structs.replace(self, max_model_len=min(self.max_model_len, max(tokens, LENGTH_STEP)))

    def with_settings(self, **settings: object) -> "Deployment":
        return msgspec.structs.replace(self, setup=msgspec.structs.replace(self.setup, **settings))


def usual_engine(model: str, weights: str | None) -> str:
    is_gguf = weights in gguf_types() or (model.casefold().endswith(".gguf") and not weights)
    return "llama.cpp" if is_gguf else "vllm"


def round_length(tokens: int, model: Model) -> int:
    """A context for such requests: the next power of two, unless the trained length comes first and holds them."""
    rounded = max(LENGTH_STEP, 1 << (tokens - 1).bit_length())
    return max(tokens, min(rounded, model.max_context or rounded))
