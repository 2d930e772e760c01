"""A stand-in for an engine's server on 127.0.0.1. It speaks each dialect, can misbehave, and notes what it is sent."""

import asyncio
import json
import threading
from collections import Counter
from contextlib import contextmanager

from aiohttp import web

MODEL, POOL, CONTEXT = "Qwen/Qwen3-8B", 160_000, 2048
OWNERS = {"vllm": "vllm", "sglang": "sglang", "trtllm": "tensorrt_llm", "llama.cpp": "llamacpp"}
FIELDS = {"model", "prompt", "max_tokens", "ignore_eos", "stream", "stream_options"}
SGLANG_INFO = {
    "model_path": MODEL,
    "version": "1.0.1",
    "tp_size": 1,
    "max_total_num_tokens": POOL,
    "chunked_prefill_size": 4096,
    "api_key": "never to be stored",
    "internal_states": [{"effective_max_running_requests_per_dp": 48}],
}


class StandIn:
    """`fault` is a coroutine function that answers a completion in its place, or returns None to let it be served."""

    def __init__(self, engine="vllm", fault=None, key=None, sequences=16, pages=None):
        self.engine, self.fault, self.key, self.sequences = engine, fault, key, sequences
        self.seen, self.prompts, self.counts = [], [], Counter()
        self.pages = self._pages() | (pages or {})

    def _pages(self):
        listing = {"id": "alias", "owned_by": OWNERS.get(self.engine, self.engine), "max_model_len": CONTEXT}
        own = {
            "vllm": {"/version": {"version": "0.36.0"}, "/metrics": self.vllm_metrics},
            "sglang": {"/server_info": SGLANG_INFO, "/v1/loads": {"loads": [{"num_running_reqs": 0}]}},
            "trtllm": {"/version": {"version": "1.2.0"}, "/prometheus/metrics": self.trtllm_metrics},
        }
        named = {"vllm": {"root": MODEL}, "trtllm": {"id": "Qwen3-8B"}}.get(self.engine, {})
        return {"/v1/models": {"data": [listing | named]}, **own.get(self.engine, {})}

    def vllm_metrics(self):
        lines = [f'vllm:cache_config_info{{block_size="16",kv_cache_size_tokens="{POOL}",cache_dtype="auto"}} 1']
        counters = {
            "request_success_total": "requests",
            "generation_tokens_total": "tokens",
            "num_requests_running": "running",
        }
        return "\n".join([*lines, *(f"vllm:{name} {self.counts[count]}" for name, count in counters.items())]) + "\n"

    def trtllm_metrics(self):
        return f"trtllm_request_success_total {self.counts['requests']}\n"

    async def answer(self, request):
        self.seen.append((request.method, request.path))
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        if request.method == "POST":
            body = await request.json()
            assert (request.path, body.keys()) == ("/v1/completions", FIELDS)
            self.prompts.append(body["prompt"])
            response = await self.fault(self, request, body) if self.fault else None
            return await self.complete(request, body["max_tokens"]) if response is None else response
        page = self.pages.get(request.path, web.Response(status=404))
        page = page() if callable(page) else page
        if isinstance(page, web.Response):
            return page
        return web.Response(text=page) if isinstance(page, str) else web.json_response(page)

    async def complete(self, request, tokens):
        """Streams four tokens a chunk, so that only `usage` gives their number."""
        response = await stream(request)
        async with self.slots:
            self.counts["running"] += 1
            try:
                for _ in range(0, tokens, 4):
                    await asyncio.sleep(0.008)
                    await response.write(event({"choices": [{"text": ""}]}))
            finally:
                self.counts["running"] -= 1
        self.counts.update(requests=1, tokens=tokens)
        last = {"choices": [], "usage": {"completion_tokens": tokens}, "system_fingerprint": "vllm-0.36.0-7aee913b"}
        await response.write(b": a comment\n\n" + event(last) + b"data: [DONE]\n\n")
        return response

    async def start(self):
        self.slots, app = asyncio.Semaphore(self.sequences), web.Application()
        app.router.add_route("*", "/{path:.*}", self.answer)
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        return runner


async def stream(request):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    return response


def event(data):
    return f"data: {json.dumps(data)}\n\n".encode()


@contextmanager
def standing_in(*arguments, **options):
    server, loop = StandIn(*arguments, **options), asyncio.new_event_loop()
    (thread := threading.Thread(target=loop.run_forever)).start()
    runner = asyncio.run_coroutine_threadsafe(server.start(), loop).result()
    try:
        yield server
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
