"""Mechanisms that only show in a whole forecast, each against arithmetic."""

import pytest
from msgspec.structs import replace

from roofcast.roofline import api
from roofcast.roofline.forecast.replica import ReplicaModel


def solve(model="Qwen3-8B", gpu="h100-sxm", **options):
    return api.solve(api.Job.of(model, **{"tp": 1, "pp": 1} | options), gpu)


def test_a_pipeline_loses_time_to_bubbles_unless_it_serves_one_request():
    replica = solve("Qwen3-32B", "l40s", weights="fp8", pp=4).chosen.replica
    ideal = ReplicaModel(replica.deployment, replica.calibration, replace(replica.overheads, pipeline_bubble=0))
    ratios = [replica.step_model.seconds(n, 1000, ()) / ideal.step_model.seconds(n, 1000, ()) for n in (1, 32)]
    assert ratios == pytest.approx([1, 1 + 3 / 4 * replica.overheads.pipeline_bubble])
    assert ratios[1] > 1.2


def test_kv_caches_queue_for_a_busy_link_as_in_m_d_1():
    split = {"rate": 5, "input_len": 4000, "output_len": 8, "prefill_replicas": 1, "replicas": 1, "prefill_tp": 8}
    slow, fast = (solve(**split, network_gbps=gbps).plan for gbps in (40, 3200))
    seconds = slow.prefill.transfer_ms / 1e3
    waiting = 5 * seconds**2 / (2 * (1 - 5 * seconds))
    added = (slow.ttft_ms.mean - fast.ttft_ms.mean) / 1e3
    assert waiting > seconds / 2
    assert added - seconds == pytest.approx(waiting, rel=0.35)
