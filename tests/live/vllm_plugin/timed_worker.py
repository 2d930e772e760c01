"""A worker for vLLM 0.36 whose device is a clock: steps queue on it, and each lasts as long as a known law says.

The law is the JSON file that STEP_LAW names. It is read again at each new request, so a test can plant a fault.
"""

import json
import os
import random
import time
from pathlib import Path

import torch
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase


def step_ms(tokens, sequences, context, base_ms, token_ms=0, sequence_ms=0, context_us=0, floor_ms=0):
    return max(floor_ms, base_ms + token_ms * tokens + sequence_ms * sequences + context_us * context / 1000)


class Pending(AsyncModelRunnerOutput):
    def __init__(self, output, ready):
        self.output, self.ready = output, ready

    def get_output(self):
        time.sleep(max(0, self.ready - time.perf_counter()))
        return self.output

    def get_kv_connector_output(self):
        return None


def nothing(*_, **__):
    return None


class TimedWorker(WorkerBase):
    load_model = initialize_from_config = reset_encoder_cache = get_kv_connector_handshake_metadata = nothing

    def init_device(self):
        self.prompt_lengths, self.busy_until, self.law = {}, 0.0, {}

    def get_supported_tasks(self):
        return ("generate",)

    def get_supported_kv_cache_layouts(self):
        return ["LBHNC"]

    def compile_or_warm_up_model(self):
        return CompilationTimes(0.0, 0.0)

    def determine_available_memory(self):
        return round(float(os.environ["POOL_GIB"]) * 2**30)

    def get_kv_cache_layer_configs(self):
        model = self.model_config
        shape = {"num_kv_heads": model.get_total_num_kv_heads(), "head_size": model.get_head_size()}
        spec = AttentionSpec(block_size=self.cache_config.block_size, dtype=torch.bfloat16, **shape)
        layers = range(model.hf_text_config.num_hidden_layers)
        return {f"model.layers.{layer}.attn": FullAttentionManager.layer_config(spec) for layer in layers}

    def execute_model(self, step):
        for request in step.finished_req_ids:
            self.prompt_lengths.pop(request, None)
        if not (scheduled := step.num_scheduled_tokens):
            return ModelRunnerOutput(req_ids=[], sampled_token_ids=[])
        running = step.scheduled_cached_reqs
        cached = dict(zip(running.req_ids, running.num_computed_tokens, strict=True))
        for request in step.scheduled_new_reqs:
            self.prompt_lengths[request.req_id] = len(request.prefill_token_ids)
            cached[request.req_id] = request.num_computed_tokens
        if step.scheduled_new_reqs:
            self.law = json.loads(Path(os.environ["STEP_LAW"]).read_text())
        milliseconds = step_ms(step.total_num_scheduled_tokens, len(scheduled), sum(cached.values()), **self.law)
        self.busy_until = max(self.busy_until, time.perf_counter()) + milliseconds / 1000
        token = random.randrange(1000, 20_000)
        sampled = [[token] * (cached[each] + new >= self.prompt_lengths[each]) for each, new in scheduled.items()]
        self.pending = Pending(ModelRunnerOutput(req_ids=list(scheduled), sampled_token_ids=sampled), self.busy_until)
        return None

    def sample_tokens(self, grammar_output):
        return self.pending
