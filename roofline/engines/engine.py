"""The base class of the engines, with the behaviour that most of them share."""

from __future__ import annotations

import re
import shlex
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from ...catalog.dtypes import Dtype
from ...catalog.engines import EngineSpec
from ...catalog.models import Model
from ...catalog.overheads import Overheads
from ..calibration import Calibration
from ..memory.footprint import MemoryFootprint, memory_footprint
from ..parallel.sharding import Stage
from .kernel_slowdown import KernelFactors
from .kv_layout import KvLayout, paged_kv_layout
from .shell import Flags, as_argument, beyond_one, command_line

if TYPE_CHECKING:  # a Deployment finds its Engine, so these import this module
    from .memory_budget import Memory
    from .setup import Deployment, Setup

PLAIN_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}

_SWITCHES = "enforce_eager", "no_async_scheduling", "no_prefix_caching"


class Engine(ABC):
    """One version of one engine. `spec` holds its defaults, its scheduling policy and its overheads."""

    port = 8000
    # The commands that start a router, in front of colocated replicas or of prefill and decode workers.
    router = "vllm-router"
    disaggregated_router = "vllm-router --vllm-pd-disaggregation --prefill URL --decode URL"
    counts_only_free_memory = True  # its memory fraction is of the free memory, not of the whole card
    lower_precisions: tuple[str, ...] = "fp8", "int4"  # to suggest for a model that does not fit, the highest first
    converts_at_load = True  # it casts an unquantised checkpoint, or quantises it to FP8

    def __init__(self, spec: EngineSpec) -> None:
        self.spec = spec
        self.name, self.title, self.version = spec.name, spec.title, spec.version

    @property
    @abstractmethod
    def across_nodes(self) -> str:
        """A phrase that says how to start a replica that spans machines."""

    @abstractmethod
    def pool_bytes(self, fraction: float, card: int, footprint: MemoryFootprint) -> float:
        """The KV pool's size, by this engine's meaning of the memory fraction. Negative if the footprint exceeds it."""

    @abstractmethod
    def command(self, deployment: Deployment, memory: Memory, nodes: int) -> str:
        """The shell command that starts one replica."""

    def footprint(self, deployment: Deployment, stage: Stage, tokens: int, sequences: int) -> MemoryFootprint:
        """What one GPU of a pipeline stage holds beside the KV pool, if a step has so many tokens and sequences."""
        card = deployment.gpu, deployment.model, stage, deployment.parallelism, self.spec
        return memory_footprint(*card, tokens=tokens, sequences=sequences, reads_media=deployment.reads_media)

    def kv_layout(self, deployment: Deployment, stage: Stage, room: int, tokens: int, sequences: int) -> KvLayout:
        """The layout of a KV pool of `room` bytes."""
        return paged_kv_layout(deployment, stage, room, tokens)

    def why_not_loadable(self, model: Model) -> str | None:
        return model.gguf_type and f"{model.gguf_type} is a GGUF type. Give --engine llama.cpp"

    def as_loaded(self, model: Model, setup: Setup) -> Model:
        """The model as this engine would hold it."""
        return model

    def usual_kv_dtype(self, model: Model) -> Dtype | None:
        """The precision of the cache when none is asked for, if that is not left to the checkpoint."""
        return "fp8" if model.family in self.spec.forces_fp8_cache else None

    def sized_for(self, deployment: Deployment, request_tokens: int) -> Deployment:
        """The deployment, with any settings that it needs to run many requests of that mean length at once."""
        return deployment

    def default_fraction(self, deployment: Deployment, step_tokens: int) -> float:
        assert self.spec.memory_fraction
        return self.spec.memory_fraction

    def kernel_factors(self, deployment: Deployment, calibration: Calibration, overheads: Overheads) -> KernelFactors:
        return KernelFactors(deployment, calibration, overheads)

    def files(self, deployment: Deployment, memory: Memory) -> dict[str, str]:
        """The contents of the files that the command reads, by name."""
        return {}

    def default_limits(self, deployment: Deployment) -> tuple[int, int]:
        """The most tokens and sequences in a rank's step."""
        tier = self.spec.tier(deployment.gpu)
        return tier.max_num_batched_tokens, tier.max_num_seqs

    def advice(self, deployment: Deployment, memory: Memory) -> Iterator[str]:
        yield from ()

    def benchmark_tool(self, deployment: Deployment, memory: Memory) -> str:
        return self.vllm_benchmark(deployment, memory)

    def vllm_benchmark(
        self, deployment: Deployment, memory: Memory, dataset: str = "random", load: Flags | None = None
    ) -> str:
        """A `vllm bench serve` command for any OpenAI-style server. Its metadata is for `roofcast validate`."""
        model, setup, parallelism = deployment.model, deployment.setup, deployment.parallelism
        facts = {
            "model": model.name if self.needs_another_checkpoint(deployment) else None,
            "gpu": deployment.gpu.id,
            "engine": self.name,
            "engine_version": self.version,
            "tp": parallelism.tp,
            "pp": beyond_one(parallelism.pp),
            "expert_parallel": parallelism.expert_parallel and "true",
            "dp_attention": beyond_one(parallelism.dp_attention),
            **{name: getattr(setup, name) for name in ("speculative", "draft_model", "draft_tokens", "state_ratio")},
            "language_model_only": setup.language_model_only and "true",
            "weights": model.converted_from and model.precision,
            "max_model_len": deployment.max_model_len,
            "kv_dtype": memory.kv_dtype,
            "memory_fraction": setup.memory_fraction,
            "max_num_seqs": setup.max_num_seqs,
            "max_num_batched_tokens": setup.max_num_batched_tokens,
            "link": setup.link,
            "ecc": setup.ecc,
            **{name: getattr(setup, name) for name in ("p2p", "api_server_count", "stream_interval")},
            **{name: getattr(setup, name) and "true" for name in _SWITCHES},
            "kv_offload": round(setup.kv_offload, 2),
            **(load or {}),
        }
        flags = {
            "--model": self.checkpoint(deployment),
            "--trust-remote-code": model.remote_code,
            "--port": self.port if self.port != Engine.port else None,
            "--dataset-name": dataset,
            "--ignore-eos": True,
            "--save-result": True,
        }
        metadata = shlex.join(f"{key}={value}" for key, value in facts.items() if value)
        return f"{command_line(['vllm', 'bench', 'serve'], flags)} --metadata {metadata}"

    def checkpoint(self, deployment: Deployment) -> str:
        """The model's name in commands, or a placeholder if the user must find a checkpoint in another precision."""
        model = deployment.model
        if not self.needs_another_checkpoint(deployment):
            return as_argument(model.name)
        name = Path(model.name.removesuffix("config.json")).name
        return re.sub(r"[^\w.]+", "_", f"{model.precision} checkpoint of {name}").upper()

    def needs_another_checkpoint(self, deployment: Deployment) -> bool:
        return bool(deployment.model.converted_from) and not self.makes_weights(deployment)

    def draft_name(self, deployment: Deployment) -> str | None:
        is_head = deployment.setup.speculative == "eagle3"
        drafter = deployment.speculation and deployment.speculation.drafter
        if deployment.setup.speculative == "draft" and drafter:
            return as_argument(drafter.name)
        return as_argument(deployment.setup.draft_model or "EAGLE3_HEAD") if is_head else None

    def makes_weights(self, deployment: Deployment) -> bool:
        """Whether it can make the planned weights from the named checkpoint."""
        model = deployment.model
        is_supported = model.converted_from in PLAIN_DTYPES and model.weights in ("fp8", *PLAIN_DTYPES)
        return self.converts_at_load and is_supported

    @property
    def label(self) -> str:
        """The engine's title, with its version if the catalog describes more than one."""
        return self.title if self.spec.oldest == self.spec.newest else f"{self.title} {self.version}"

    def has(self, feature: str) -> bool:
        return self.spec.has(feature)

    def graph_tokens(self, deployment: Deployment, memory: Memory) -> int:
        return self.spec.graph_tokens

    def _precision_flags(self, deployment: Deployment, memory: Memory, kv_spellings: Mapping[str, str]) -> Flags:
        """The dtype flags in vLLM's spelling. Any that the engine reads from the checkpoint are left out."""
        model, converts = deployment.model, self.makes_weights(deployment)
        dtype = PLAIN_DTYPES.get(model.weights) if converts else None
        if model.dtype == "bf16" and deployment.runs_in_fp16:
            dtype = PLAIN_DTYPES["fp16"]
        states_kv_dtype = memory.kv_dtype in ("fp8", "int8") or model.kv_dtype
        return {
            "--trust-remote-code": model.remote_code,
            "--dtype": dtype,
            "--quantization": "fp8" if converts and model.weights == "fp8" else None,
            "--kv-cache-dtype": kv_spellings.get(memory.kv_dtype) if states_kv_dtype else None,
        }
