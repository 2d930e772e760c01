"""How the user asks for an engine to be run, and one replica as it would then be launched."""

from typing import Annotated, Literal, get_args

import msgspec

from ...catalog.dtypes import SPELLINGS, Dtype
from ...catalog.engines import engine_names, find_sheet
from ...catalog.errors import UnsupportedError
from ...catalog.gpus import Gpu, Link
from ...catalog.models import KvDtype, Model
from ..options import Amount, Choice, Count, Flag, Gibibytes, Options, Text
from ..parallel.parallelism import ONE_GPU, Parallelism, parallelisms
from ..workload.limits import MAX_CLIENTS, MAX_TOKENS
from . import Engine, find_engine

LENGTH_STEP = 256
MAX_GPUS = 256  # along one axis of parallelism, and in one machine


def _dtype(*flags: str, among: tuple[str, ...], help: str) -> Choice:
    return Choice(*flags, among=among, help=f"{help}: {', '.join(among)}.", spellings=SPELLINGS, metavar="DTYPE")


def _tokens(*flags: str, help: str) -> Count:
    return Count(*flags, help=help, least=2, most=MAX_TOKENS)


class Setup(Options, frozen=True, kw_only=True):
    """Whatever is left as None is the engine's default, or is chosen by the planner."""

    tp: Annotated[
        int | None, Count("--tp", "--tensor-parallel-size", "--tp-size", help="Tensor-parallel GPUs.", most=MAX_GPUS)
    ] = None
    pp: Annotated[
        int | None, Count("--pp", "--pipeline-parallel-size", "--pp-size", help="Pipeline stages.", most=MAX_GPUS)
    ] = None
    expert_parallel: Annotated[
        bool, Flag("--expert-parallel", "--enable-expert-parallel", help="Give each tensor-parallel GPU whole experts.")
    ] = False
    weights: Annotated[
        Dtype | None,
        _dtype(
            "--weights",
            "--quantization",
            among=get_args(Dtype),
            help="Precision of the linear layers, if not as stored",
        ),
    ] = None
    kv_dtype: Annotated[
        KvDtype | None,
        _dtype("--kv-dtype", "--kv-cache-dtype", among=get_args(KvDtype), help="Precision of the KV cache"),
    ] = None
    engine: Annotated[
        str,
        Text(
            "--engine",
            metavar="|".join(engine_names()),
            parse=lambda name: find_sheet(name).name,
            help="By default, vllm.",
        ),
    ] = "vllm"
    engine_version: Annotated[
        str | None, Text("--engine-version", metavar="VERSION", help="Its version; the newest known unless given.")
    ] = None
    memory_fraction: Annotated[
        float | None,
        Amount(
            "--memory-fraction", "--gpu-memory-utilization", "--mem-fraction-static",
            help="The engine's memory fraction, in its own meaning.", least=0.01, most=1,
        ),
    ] = None  # fmt: skip
    max_model_len: Annotated[
        int | None,
        _tokens("--max-model-len", "--context-length", help="Longest request; by default, enough for the traffic."),
    ] = None
    max_num_seqs: Annotated[
        int | None,
        Count("--max-num-seqs", "--max-running-requests", help="Most requests in a batch.", most=MAX_CLIENTS),
    ] = None
    max_num_batched_tokens: Annotated[
        int | None, _tokens("--max-num-batched-tokens", "--chunked-prefill-size", help="Most tokens in a step.")
    ] = None

    link: Annotated[
        Link | None,
        Choice(
            "--link",
            among=get_args(Link),
            help="Between a host's cards; by default NVLink if built in, else the card's PCIe.",
        ),
    ] = None
    ecc: Annotated[
        Literal["on", "off"] | None,
        Choice(
            "--ecc",
            among=("on", "off"),
            spellings={"true": "on", "false": "off"},
            help="It costs GDDR6 cards memory and bandwidth; by default, as probed or as the card ships.",
        ),
    ] = None
    kv_offload: Annotated[
        float,
        Gibibytes(
            "--kv-offload", "--kv-offloading-size", help="Host memory that a replica caches KV in.", most=100_000
        ),
    ] = 0.0

    @property
    def parallelism(self) -> Parallelism:
        """On one GPU, unless `tp` or `pp` says otherwise."""
        return Parallelism(self.tp or 1, self.pp or 1, self.expert_parallel)

    def parallelisms(self, model: Model, widest_tp: int) -> list[Parallelism]:
        return parallelisms(model, widest_tp, self.tp, self.pp, self.expert_parallel)

    def install(self, gpu: Gpu) -> Gpu:
        if gpu.is_slice and self.parallelism.gpus > 1:
            raise UnsupportedError(
                "MIG slices have no link between them, so a replica is one slice: leave out --tp and --pp."
            )
        return gpu.installed(self.link, None if self.ecc is None else self.ecc == "on")

    def deploy(self, model: Model, gpu: Gpu, longest_request: int) -> "Deployment":
        length = self.max_model_len or round_length(min(longest_request, model.max_context or longest_request), model)
        return Deployment(model, self.install(gpu), self, length, self.parallelism)


class Deployment(msgspec.Struct, frozen=True):
    """A set-up, with what it left to the planner settled."""

    model: Model
    gpu: Gpu
    setup: Setup
    max_model_len: int
    parallelism: Parallelism = ONE_GPU

    @property
    def engine(self) -> Engine:
        return find_engine(self.setup.engine, self.setup.engine_version)

    @property
    def runs_in_fp16(self) -> bool:
        return self.model.weights == "fp16" or (self.model.weights != "fp32" and not self.gpu.has_bf16)

    def under(self, parallelism: Parallelism) -> "Deployment":
        return msgspec.structs.replace(self, parallelism=parallelism)

    def set(self, **settings: object) -> "Deployment":
        return msgspec.structs.replace(self, setup=msgspec.structs.replace(self.setup, **settings))


def round_length(tokens: int, model: Model) -> int:
    """The default `--max-model-len`: the next power of two, unless the trained length comes first and holds them."""
    rounded = max(LENGTH_STEP, 1 << (tokens - 1).bit_length())
    return max(tokens, min(rounded, model.max_context or rounded))
