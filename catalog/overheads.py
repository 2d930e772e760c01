"""What an engine adds to its kernels' time, and how far forecasts made with that are off."""

from typing import Annotated, Literal

import msgspec

from .files import read_data

Amount = Annotated[float, msgspec.Meta(ge=0, le=1e6)]
Factor = Annotated[float, msgspec.Meta(ge=0.01, le=10_000)]
Ratios = tuple[float, float]
Cause = Literal["decode", "prefill", "host", "borrowed", "experts", "pcie", "technique", "card"]

BATCH_KNOTS = 1, 4, 16, 64, 256, 1024  # sequences in a step
PROMPT_KNOTS = 64, 256, 1024, 4096, 16384  # prompt tokens in a step


class Overheads(msgspec.Struct, frozen=True, kw_only=True):
    """What an engine adds to its kernels' time. overheads.toml explains the shipped ones; the defaults add nothing."""

    request_ms: Amount = 0.0
    tokenise_us: Amount = 0.0
    delay_ms: Amount = 0.0
    detokenise_us: Amount = 0.0
    stream_us: Amount = 0.0
    loop_ms: Amount = 0.0
    loop_sequence_us: Amount = 0.0

    launch_us: Amount = 0.0
    unfused_launch_us: Amount = 0.0
    launch_overlap_share: Factor = 1.0

    logit_passes: Amount = 0.0
    routing_us: Amount = 0.0
    pipeline_bubble: Amount = 0.0
    fp8_factor: Factor = 1.0
    fp8_prefill_factor: Factor = 1.0
    marlin_prefill_factor: Factor = 1.0
    attention_prefill_factor: Factor = 1.0
    verify_ms: Amount = 0.0
    lockstep_us: Amount = 0.0
    unpack_clocks: Amount = 0.0
    multiply_clocks: Amount = 0.0

    # No figure is shipped for these. Only a fit to one server sets them.
    step_ms: Amount = 0.0  # added to every step
    sequence_us: Amount = 0.0  # added for each sequence in a step
    kernel_factor: Factor = 1.0  # on every kernel but the collectives
    prefill_factor: Factor = 1.0  # on a matmul or a prompt's attention, as far as it is compute-bound
    attention_factor: Factor = 1.0  # on decode attention
    link_factor: Factor = 1.0  # on the collectives
    floor_ms: Amount = 0.0  # the least that any step takes, as when a server runs without CUDA graphs
    compile_s: Amount = 0.0  # the wait for a recurrent model's kernels at a cold server's first prompt
    # What the causes leave unexplained, as factors at the loads in BATCH_KNOTS and PROMPT_KNOTS.
    by_batch: tuple[Factor, ...] = ()  # on a decode step
    by_prompt: tuple[Factor, ...] = ()  # on the time that prompts add to a step

    def __post_init__(self) -> None:
        if len(self.by_batch) not in (0, len(BATCH_KNOTS)) or len(self.by_prompt) not in (0, len(PROMPT_KNOTS)):
            raise ValueError("a correction has the wrong number of factors")


class DatasheetError(msgspec.Struct, frozen=True):
    """The ratios of a measured mean to the datasheet's ceiling, between which most benchmarks fell."""

    ttft: Ratios
    tpot: Ratios
    throughput: Ratios


def shipped_overheads(engine: str) -> Overheads:
    data = read_data("overheads.toml")
    return msgspec.convert(data["overheads"] | data["engines"].get(engine, {}), Overheads)


def spreads() -> dict[Cause, Ratios]:
    """For each cause of error, the least and the most by which it is likely to multiply the time that it bears on."""
    return msgspec.convert(read_data("overheads.toml")["spreads"], dict[Cause, Ratios])


def datasheet_error() -> DatasheetError:
    return msgspec.convert(read_data("overheads.toml")["datasheet"], DatasheetError)
