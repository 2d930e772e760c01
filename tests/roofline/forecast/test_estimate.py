"""The analytic estimate may rule a fleet out only if a simulation would too."""

import pytest

from roofcast.roofline import api
from roofcast.roofline.search.replica_count import ReplicaSizer


def surely_fails(replica, workload, **targets):
    return ReplicaSizer(replica, workload, api.Targets(**targets)).surely_fails(1)


@pytest.mark.parametrize(("gpu", "tp", "pp"), [("l40s", 1, 1), ("l40s", 4, 2), ("h100-sxm", 2, 1)])
@pytest.mark.parametrize("prompt", [30, 700, 9000])
def test_it_rules_out_only_what_a_simulation_would(gpu, tp, pp, prompt):
    job = api.Job.of("Qwen3-8B", tp=tp, pp=pp, input_len=prompt, output_len=2)
    replica, (workload,) = api.solve(job, gpu).chosen.replica, job.scenarios
    capacity = replica.simulator.max_throughput_uncached(workload)
    loads = [api.Workload(rate=times * capacity, input_len=prompt, output_len=2) for times in (1, 30)]
    assert [surely_fails(replica, load) for load in loads] == [False, True]
    tpot = replica.simulator.run_unloaded(workload).statistic("tpot_ms", "mean")
    assert [surely_fails(replica, workload, tpot_ms=share * tpot) for share in (1, 0.4)] == [False, True]


@pytest.mark.parametrize(
    "server", [{}, {"engine": "sglang"}, {"model": "Qwen3-30B-A3B"}, {"model": "Qwen3.5-27B", "pp": 3}], ids=str
)
@pytest.mark.parametrize(("prompt", "reply"), [(30, 400), (700, 100), (9000, 4)])
def test_it_never_rules_out_a_rate_at_which_tpot_is_met(server, prompt, reply):
    options = {"model": "Qwen3-8B", "tp": 1, "pp": 1, "input_len": prompt, "output_len": reply} | server
    rate = 0.9 * api.solve(api.Job.of(**options, rate=0.01), "h100-sxm").plan.fleet.replica_capacity
    result, chosen = api.solve(api.Job.of(**options, rate=rate, replicas=1), "h100-sxm")
    assert not surely_fails(chosen.replica, chosen.scenario, tpot_ms=result.tpot_ms.p50)
