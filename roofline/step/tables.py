"""The GPU time of a model's passes, from tables that fill as a simulation asks."""

from collections.abc import Sequence

from .interpolation import curve, lines
from .stepper import Chunk, ForwardPassModel

PromptChunk = tuple[int, int]  # the tokens to compute, and those already cached before them


class InterpolatedPassTimes:
    """Pass times, set by the busiest rank. `decodes` counts the sequences of all ranks, each with `queries` tokens."""

    def __init__(self, model: ForwardPassModel, ranks: int, queries: int = 1) -> None:
        self._ranks, self._queries = ranks, queries
        self._sharing = model.parallelism.dp_attention / ranks  # below 1 where each rank has experts of its own
        self._tokens, self._experts = curve(model.token_seconds), curve(model.expert_seconds)
        self._head = curve(model.head_seconds)
        self._decode = lines(lambda decodes, context: model.decode_seconds(decodes, context, queries))
        self._chunk = lines(lambda tokens, context: model.chunk_seconds(Chunk(tokens, context)))

    def decoding(self, decodes: int, octave: int) -> tuple[float, float]:
        """The seconds of a decode-only pass, as an intercept and a slope over contexts whose bit length is `octave`."""
        own = -(-decodes // self._ranks)
        intercept, slope = self._decode(own, octave)
        tokens, routed = own * self._queries, max(1, round(decodes * self._queries * self._sharing))
        return self._tokens(tokens) + self._experts(routed) + self._head(tokens) + intercept, slope

    def with_prompts(self, decodes: int, context: float, chunks: Sequence[PromptChunk], others: int) -> float:
        """The seconds of a pass with prefills: the busiest rank's `chunks`, and `others` tokens on the other ranks."""
        own, seconds, prompt_tokens = -(-decodes // self._ranks), 0.0, 0
        if own:
            intercept, slope = self._decode(own, int(context).bit_length())
            seconds = intercept + slope * context
        for length, cached in chunks:
            prompt_tokens += length
            intercept, slope = self._chunk(length, cached.bit_length())
            seconds += intercept + slope * cached
        checked, routed = own * self._queries, (decodes * self._queries + prompt_tokens + others) * self._sharing
        seconds += self._tokens(checked + prompt_tokens) + self._head(checked + len(chunks))
        return seconds + self._experts(max(1, round(routed)))
