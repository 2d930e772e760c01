"""What the host's processors do for a step. They work beside the GPU, so each has a capacity of its own."""

from typing import Literal

from ...catalog.models import Attention, Recurrent
from ...catalog.overheads import Overheads
from .kernel_slowdown import unfused_router_layers
from .setup import Deployment

HostPart = Literal["engine loop", "API server"]

# vLLM's API server turns to its streams after every so many outputs (VLLM_V1_OUTPUT_PROC_CHUNK_SIZE). In a smaller
# batch, a backlog merges a request's tokens into one message, which costs next to nothing for each.
_MERGING_BATCH = 128


class Host:
    """The engine loop, which schedules and launches steps, and the API server, which streams their tokens."""

    def __init__(self, deployment: Deployment, overheads: Overheads, graph_tokens: int, slowdown: float = 1.0) -> None:
        """A step of up to `graph_tokens` is replayed from CUDA graphs. A larger one is launched kernel by kernel."""
        setup, layers, microsecond = deployment.setup, len(deployment.model.layers), slowdown / 1e6
        self._graph_tokens, self._is_eager = graph_tokens, setup.enforce_eager
        unfused = unfused_router_layers(deployment) + _recurrent_or_sparse_layers(deployment)
        self._eager = (layers * overheads.launch_us + unfused * overheads.unfused_launch_us) * microsecond
        self._overlaps = deployment.policy.async_scheduling or deployment.microbatches > 1
        self._each_step = 1e3 * overheads.loop_ms * microsecond
        self._each_sequence = overheads.loop_sequence_us * microsecond
        self._floor = 1e3 * overheads.floor_ms * microsecond
        self._api_servers = deployment.api_servers
        self._detokenise = overheads.detokenise_us * microsecond
        self._stream = overheads.stream_us * microsecond / (setup.stream_interval or 1)
        if self._overlaps and not deployment.speculation:  # whose next step waits for the accepted tokens
            self._eager *= overheads.launch_overlap_share

    def idle_seconds(self, sequences: int) -> float:
        """The time for which the GPU waits between steps, if the loop does not prepare one while the last runs."""
        return 0.0 if self._overlaps else self._each_step + sequences * self._each_sequence

    def loop_seconds(self, sequences: int, prompt_tokens: int = 0) -> float:
        """The engine loop's time for one rank's step, which the step cannot be faster than."""
        is_eager = self._is_eager or (prompt_tokens and sequences + prompt_tokens > self._graph_tokens)
        return max((self._eager if is_eager else 0) + self._each_step + sequences * self._each_sequence, self._floor)

    def streaming_seconds(self, sequences: int) -> float:
        """An API server's time to pass on a step's tokens. `sequences` counts those of all ranks."""
        own = sequences / self._api_servers
        return own * (self._detokenise + self._stream if own > _MERGING_BATCH else self._detokenise)


def _recurrent_or_sparse_layers(deployment: Deployment) -> int:
    mixers = (mixer for layer in deployment.model.layers for mixer in layer.mixers if not isinstance(mixer, Attention))
    return sum(isinstance(mixer, Recurrent) or mixer.index_heads > 0 for mixer in mixers)
