"""The usual faults of a server: the evidence for each, the change that mends it, and the server once it is mended."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from ...catalog.overheads import Overheads
from ..engines.memory_budget import memory_budget, will_start
from ..engines.setup import Deployment
from ..options import options_of
from ..workload.observed import Observed
from .least_squares import FITTED

FaultName = Literal[
    "eager mode", "small KV pool", "low sequence limit", "untuned kernel", "slow link", "slow host", "throttled card",
    "slow steps", "no async scheduling", "no prefix cache",
]  # fmt: skip

_KERNELS = "kernel_factor", "prefill_factor", "attention_factor", "attention_prefill_factor", "by_batch", "by_prompt"
_HOST = "step_ms", "sequence_us", "loop_sequence_us", "launch_us", "request_ms", "delay_ms", "logit_passes"
_SMALL_POOL, _FULL_POOL = 0.8, 0.9  # of the forecast pool, and of the server's own
# Each engine's flag for a field of Setup. A name with no entry has the flag that `plan` takes.
_FLAGS = {
    "sglang": {
        "enforce_eager": "--disable-cuda-graph",
        "no_async_scheduling": "--disable-overlap-schedule",
        "no_prefix_caching": "--disable-radix-cache",
        "memory_fraction": "--mem-fraction-static",
        "max_num_seqs": "--max-running-requests",
        "kv_dtype": "--kv-cache-dtype fp8_e4m3",
    },
    "trtllm": {"memory_fraction": "--kv_cache_free_gpu_memory_fraction", "max_num_seqs": "--max_batch_size"},
    "llama.cpp": {"max_num_seqs": "-np", "no_prefix_caching": "--no-cache-prompt"},
    "vllm": {"memory_fraction": "--gpu-memory-utilization", "kv_dtype": "--kv-cache-dtype fp8"},
}
_TUNED_FOLDER = {"vllm": "VLLM_TUNED_CONFIG_FOLDER", "sglang": "SGLANG_MOE_CONFIG_DIR"}


class Fault(msgspec.Struct, frozen=True, kw_only=True):
    """The gains are forecasts, for the change made together with those of any other faults."""

    name: FaultName
    evidence: str
    change: str
    flag: str | None  # that the change sets or removes
    speed_up: float  # of one user's whole reply
    capacity_gain: float  # in the requests a second that saturate the server


class Suspect(NamedTuple):
    """A possible fault. It is mended by changing `settings`, and by putting `constants` back to the shipped ones."""

    name: FaultName
    evidence: str
    change: str
    flag: str | None = None
    settings: Mapping[str, Any] = {}
    constants: tuple[str, ...] = ()
    is_proven: bool = False  # so it is reported however little it costs


class Evidence(NamedTuple):
    deployment: Deployment
    overheads: Overheads  # that explain the runs
    separates_causes: bool  # whether the runs differ enough to tell one cause from another
    untuned: tuple[str, ...]
    preemptions: int
    observed: Observed | None

    def flag(self, field: str) -> str:
        usual = options_of(type(self.deployment.setup))[field].flags[0]
        return _FLAGS.get(self.deployment.engine.name, {}).get(field, usual)

    def suspects(self) -> Iterator[Suspect]:
        yield from self._switches()
        yield from self._pool()
        yield from self._sequence_limit()
        if self.separates_causes:
            yield from self._host()
            yield self._link()
            yield self._kernels()
        elif self.untuned:
            yield self._untuned(self.untuned[0])._replace(constants=FITTED)
        else:
            yield Suspect(
                "slow steps",
                "Steps take longer than they should, and so few loads cannot show why.",
                "Check that --gpu and the set-up are right. Finding the cause takes three different loads.",
                constants=FITTED,
            )

    def _switches(self) -> Iterator[Suspect]:
        switches: dict[str, tuple[FaultName, str]] = {
            "enforce_eager": ("eager mode", "It runs without CUDA graphs, so Python launches every kernel."),
            "no_async_scheduling": ("no async scheduling", "Its GPU waits while the next step is prepared."),
            "no_prefix_caching": ("no prefix cache", "It computes again what its prompts have in common."),
        }
        for field, (name, evidence) in switches.items():
            if getattr(self.deployment.setup, field):
                flag, is_eager = self.flag(field), field == "enforce_eager"
                yield Suspect(
                    name, evidence, f"Remove {flag}.", flag, {field: False}, ("floor_ms",) * is_eager, is_eager
                )

    def _pool(self) -> Iterator[Suspect]:
        deployment, seen = self.deployment, self.observed
        usual = {"kv_pool_tokens": None, "memory_fraction": None}
        real, could = memory_budget(deployment), deployment.with_settings(**usual)
        if real.has_slots or not will_start(could):
            return
        is_full = bool(self.preemptions or (seen and seen.is_saturated and (seen.pool_use or 0) > _FULL_POOL))
        preempted = f" It preempted requests {self.preemptions:,} times." if self.preemptions else ""
        evidence, possible = f"Its KV pool holds {real.kv_pool_tokens:,} tokens", memory_budget(could)
        if real.kv_pool_tokens < _SMALL_POOL * possible.kv_pool_tokens:
            flag = f"{self.flag('memory_fraction')} {possible.memory_fraction:g}"
            change = f"Give {flag}, remove any fixed size of the pool, and stop other processes on the card."
            evidence += f", where this card has room for {possible.kv_pool_tokens:,}.{preempted}"
            yield Suspect("small KV pool", evidence, change, flag, usual, is_proven=is_full)
        elif is_full:
            halved: dict[str, Any] = {**usual, "kv_dtype": "fp8"}
            can_halve = real.kv_dtype != "fp8" and will_start(deployment.with_settings(**halved))
            fp8 = _FLAGS[deployment.engine.name].get("kv_dtype") if can_halve else None
            change = "Add replicas" + (f", or give {fp8}, which can affect quality." if fp8 else ".")
            evidence += f", which is all that the card has room for, and too few for this load.{preempted}"
            yield Suspect("small KV pool", evidence, change, fp8, halved if fp8 else {}, is_proven=True)

    def _sequence_limit(self) -> Iterator[Suspect]:
        deployment, limit = self.deployment, self.deployment.setup.max_num_seqs
        settings = {"max_num_seqs": None, "max_num_batched_tokens": None}
        usual = replace(deployment, clients=None).with_settings(**settings)
        if limit and will_start(usual) and (could := memory_budget(usual).max_num_seqs) > limit:
            flag, evidence = f"{self.flag('max_num_seqs')} {could}", f"Its batch holds at most {limit:,}."
            change = f"Give {flag}. Each user's tokens come more slowly in a larger batch."
            yield Suspect("low sequence limit", evidence, change, flag, settings)

    def _host(self) -> Iterator[Suspect]:
        deployment, overheads = self.deployment, self.overheads
        if deployment.engine.has("enforce_eager") and not deployment.setup.enforce_eager:
            flag = self.flag("enforce_eager")
            evidence = f"No step takes under {overheads.floor_ms:.3g} ms, however small, as when CUDA graphs are off."
            change = f"Remove {flag}, or look in the log for why no graphs were captured."
            yield Suspect("eager mode", evidence, change, flag, constants=("floor_ms",))
        each = overheads.sequence_us + overheads.loop_sequence_us
        evidence = (
            f"Its host takes {overheads.request_ms + overheads.delay_ms:.3g} ms for a request, {overheads.step_ms:.3g}"
            f" ms more for a step, and {each:,.0f} µs for each sequence in one."
        )
        more = f"--api-server-count {2 * deployment.api_servers}" if deployment.engine.has("api_server_count") else None
        change = "Give the server CPU cores of its own" + (f", and then try {more}." if more else ".")
        floor = () if deployment.engine.has("enforce_eager") else ("floor_ms",)
        yield Suspect("slow host", evidence, change, more, constants=(*_HOST, *floor))

    def _link(self) -> Suspect:
        return Suspect(
            "slow link",
            f"The collectives between its cards take {self.overheads.link_factor:.1f} times as long as they should.",
            "Check the link with `nvidia-smi topo -m`, and that NCCL_P2P_DISABLE is not set.",
            "NCCL_P2P_DISABLE",
            constants=("link_factor",),
        )

    def _kernels(self) -> Suspect:
        """A slow card slows attention too. An untuned kernel leaves it as it should be."""
        model, overheads = self.deployment.model, self.overheads
        tunable = "MoE" if model.is_moe else "FP8" if model.weights == "fp8-block" else None
        spares_attention = overheads.attention_factor < overheads.kernel_factor**-0.5  # nearer to normal than to them
        if kernel := next(iter(self.untuned), tunable if spares_attention else None):
            return self._untuned(kernel)
        reading, computing = overheads.kernel_factor, overheads.kernel_factor * overheads.prefill_factor
        return Suspect(
            "throttled card",
            f"Its kernels take {reading:.1f} times as long as they should where they read memory, and {computing:.1f}"
            " times where they compute. The card is throttled, shared, or not the one that --gpu names.",
            "Look for a power cap, heat or another process with `nvidia-smi -q`, or run `roofcast probe` and `check`.",
            constants=_KERNELS,
        )

    def _untuned(self, kernel: str) -> Suspect:
        evidence = f"Its log says that its {kernel} kernel has no tuned settings for this shape and card."
        if not self.untuned:
            evidence = f"Its matmuls are slow and its attention is not, as when the {kernel} kernel is untuned."
        folder = _TUNED_FOLDER.get(self.deployment.engine.name) if kernel == "MoE" else None
        where = f"name the folder of results in {folder}" if folder else "put the result where the log looked for it"
        change = f"Tune the {kernel} kernel with the engine's own benchmark script, and {where}."
        return Suspect("untuned kernel", evidence, change, folder, constants=_KERNELS, is_proven=bool(self.untuned))
