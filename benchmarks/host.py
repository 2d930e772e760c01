"""Measures what vLLM's own host code costs, and checks the simulator's percentiles against its real server.

Usage: python benchmarks/host.py PYTHON_WITH_VLLM. It needs no GPU: docs/bench.md says how to install vLLM for this.
"""

import asyncio
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
from msgspec.structs import replace

from roofcast.roofline import api
from roofcast.roofline.forecast.replica import ReplicaModel
from roofcast.roofline.simulation.event_loop import EventLoop
from roofcast.server.client import base_url, connect
from roofcast.server.completion import Completions
from roofcast.server.dialects import recognise
from roofcast.server.load import run_load

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/live"))
from real_vllm import vllm_serving

STEP_MS, TOKEN_MS, CONTEXT, WORDS, REPLY, BATCH = 20, 0.08, 8192, 4000, 300, 96
LOADS = (
    api.Workload(concurrency=16, requests=96, input_len=800, output_len=80, length_spread=0.5),
    api.Workload(concurrency=64, requests=192, input_len=200, output_len=150, length_spread=0.5),
    api.Workload(rate=5, requests=150, input_len=1000, output_len=100, length_spread=0.5),
)


async def cpu_ms(server, clients, rounds=1, **body):
    """The CPU time of the API server and of the engine for one round of requests, and the round's own time."""
    processes = server.process, max(server.process.children(), key=lambda child: child.memory_info().rss)

    async def send():
        request = {"model": str(server.model), "prompt": [500] * 8, "ignore_eos": True, **body}
        async with session.post(f"{server.url}/v1/completions", json=request, raise_for_status=True) as response:
            await response.read()

    def clocks():
        return [*(sum(each.cpu_times()[:2]) for each in processes), time.perf_counter()]

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        before = clocks()
        for _ in range(rounds):
            await asyncio.gather(*(send() for _ in range(clients)))
        return [1e3 * (now - then) / rounds for now, then in zip(clocks(), before, strict=True)]


async def host_costs(server):
    """All but the delay are taken with the host busy, as it is when it sets a limit."""
    server.set_law(base_ms=STEP_MS)
    await cpu_ms(server, 4, 5, prompt="warm up", max_tokens=4)
    *_, ttft = await cpu_ms(server, 1, 100, prompt="a few words", max_tokens=1, stream=True)
    request = (await cpu_ms(server, 8, 100, prompt="a few words", max_tokens=1, stream=True))[0] / 8
    text, *_ = await cpu_ms(server, 8, 20, prompt=" the" * WORDS, max_tokens=1, stream=True)
    streamed, *_ = await cpu_ms(server, BATCH, max_tokens=REPLY, stream=True)
    server.set_law(base_ms=0.1)  # the API server now falls behind, and sends many tokens in a message
    _, alone, _ = await cpu_ms(server, 1, 4, max_tokens=REPLY)
    merged, batched, _ = await cpu_ms(server, BATCH, 4, max_tokens=REPLY, stream=True)
    return {
        "request_ms": request,
        "tokenise_us": 1e3 * (text / 8 - request) / WORDS,
        "delay_ms": ttft - STEP_MS - request,
        "loop_ms": alone / REPLY,
        "loop_sequence_us": 1e3 * (batched - alone) / REPLY / (BATCH - 1),
        "detokenise_us": 1e3 * (merged / BATCH - request) / REPLY,
        "stream_us": 1e3 * (streamed - merged) / BATCH / REPLY,
    }


async def real_and_simulated(server, workload):
    """The same requests on the real server, and in the simulator with the true step times."""

    def traffic():
        generator = api.TrafficGenerator(workload, CONTEXT, api.ReplicaGroup())
        return generator.open_loop(workload.rate, 0) if workload.rate else generator.closed_loop(workload.clients)

    def seconds(decodes, context, chunks):
        return (STEP_MS + TOKEN_MS * (decodes + sum(tokens for tokens, _ in chunks))) / 1e3

    server.set_law(base_ms=STEP_MS, token_ms=TOKEN_MS)
    async with connect(base_url(server.url)) as client:
        sender = Completions(client, str(server.model), 30_000)
        real = await run_load(await recognise(client), sender, workload, traffic(), 300)
    card = api.calibrate("l40s")
    replica = ReplicaModel(api.deployment_of({"model": server.model}, card, CONTEXT), card)
    with_ids = replace(replica.config.api_server, prompt_token_seconds=0)
    EventLoop(replace(replica.config, step_time=seconds, api_server=with_ids), simulated := traffic()).run()
    return real.served, api.Metrics(simulated)


def main(python):
    with (
        tempfile.TemporaryDirectory() as folder,
        vllm_serving(python, Path(folder), "--max-model-len", CONTEXT) as server,
    ):
        for name, value in asyncio.run(host_costs(server)).items():
            print(f"{name} = {value:.3g}")
        figures = [(metric, statistic) for metric in ("ttft_ms", "tpot_ms") for statistic in ("mean", "p95", "p99")]
        print("Real / simulated:", *(" ".join(each) for each in figures), sep=" | ")
        for load in LOADS:
            results = asyncio.run(real_and_simulated(server, load))
            cells = (" / ".join(f"{each.statistic(*figure):,.1f}" for each in results) for figure in figures)
            print(f"{load.rate} requests/s" if load.rate else f"{load.concurrency} users", *cells, sep=" | ")


if __name__ == "__main__":
    main(sys.argv[1])
