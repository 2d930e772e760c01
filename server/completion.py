"""One streamed completion, with exactly so many tokens in and out, and no tokenizer."""

import os
import time
from contextlib import aclosing
from typing import Any

import msgspec
import numpy as np

from ..catalog.files import MIB
from ..roofline.api import BLOCK_SIZE, Request, prompt_blocks
from .client import Client, ServerError

_FIRST_ID, _LAST_ID = 300, 30_000  # clear of the byte tokens that start a vocabulary, and the special ones that end it
_BYTES_A_TOKEN = 4096  # far more than any server streams for one
_GOLDEN, _MIXER = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xBF58476D1CE4E5B9)


class _Usage(msgspec.Struct):
    completion_tokens: int | None = None


class _Chunk(msgspec.Struct):
    choices: list[msgspec.Raw] | None = None
    usage: _Usage | None = None
    error: Any = None
    object: str | None = None
    message: Any = None
    system_fingerprint: str | None = None


_decode = msgspec.json.Decoder(_Chunk).decode


class Completions:
    """Sends requests to one model."""

    def __init__(self, client: Client, served_name: str, vocab: int) -> None:
        self._client, self._served_name, self._salt = client, served_name, os.urandom(8)
        self._last_id = min(_LAST_ID, vocab * 97 // 100)
        self.fingerprint = ""

    def renew_prompts(self) -> None:
        """From now on, the prompts are ones that no prefix cache can have seen."""
        self._salt = os.urandom(8)

    def prompt(self, request: Request, index: int) -> list[int]:
        """Random token ids, which are the same in two requests just where their content is."""
        blocks = np.array([hash((self._salt, block)) for block in prompt_blocks(request, index)]).view(np.uint64)
        mixed = (blocks[:, None] + np.arange(BLOCK_SIZE, dtype=np.uint64) * _GOLDEN).ravel()[: request.input_len]
        mixed = (mixed ^ (mixed >> np.uint64(31))) * _MIXER >> np.uint64(32)
        first = min(_FIRST_ID, self._last_id // 2)
        ids: list[int] = (first + mixed % (self._last_id - first)).tolist()
        return ids

    async def send(self, request: Request, index: int) -> list[float]:
        """Notes its times and tokens on the request, and returns its chunks' times. Raises ServerError if it fails."""
        body = {
            "model": self._served_name,
            "prompt": self.prompt(request, index),
            "max_tokens": request.output_len,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }  # TensorRT-LLM refuses any other field. With no temperature, the server samples as it does for its users.
        stream = self._client.events(
            "/v1/completions", msgspec.json.encode(body), MIB + _BYTES_A_TOKEN * request.output_len
        )
        usage, request.sent, times = None, time.perf_counter(), []
        async with aclosing(stream) as events:
            async for event in events:
                if event == b"[DONE]":
                    break
                chunk = self._chunk(event)
                if chunk.choices:
                    times.append(time.perf_counter())
                usage, self.fingerprint = chunk.usage or usage, chunk.system_fingerprint or self.fingerprint
        if not (times and usage and usage.completion_tokens):
            raise ServerError("A stream ended without a count of its tokens, so it was cut off or is not an engine's.")
        request.first_token, request.finished, request.generated = times[0], times[-1], usage.completion_tokens
        return times

    def _chunk(self, event: bytes) -> _Chunk:
        try:
            chunk = _decode(event)
        except (msgspec.DecodeError, RecursionError, UnicodeError):
            said = self._client.quote(event.decode(errors="replace"))
            raise ServerError(f"A stream held something other than a completion: {said}") from None
        if chunk.error or chunk.object == "error":
            raise ServerError(f"A stream held an error: {self._client.quote(chunk.error or chunk.message)}")
        return chunk
