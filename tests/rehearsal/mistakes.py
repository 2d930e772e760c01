"""Cases that a card would refuse, to show that the stand-in does. It prints what became of each, as JSON."""

import json
from functools import partial

import torch

from roofcast.kernels import bandwidth, matmul
from roofcast.kernels.paged_decode import PagedCache, paged_decode
from roofcast.probes.harness.case import Case, Trial
from roofcast.probes.harness.measure import Rig
from roofcast.roofline.operations import Read
from roofcast.roofline.profiles.profile import Skip


def nothing_wrong(x):
    return x + 1


def reads_a_value_in_a_graph(x):
    return x * x.sum().item()


def mixes_devices(x):
    return x + torch.ones(x.shape)


def gives_triton_a_host_tensor(x):
    return bandwidth.copy(x, torch.ones(x.shape))


def overflows_the_grid(x):
    pool, lengths = x.new_empty(1, 1, 16, 64).half(), x.new_empty(70_000).int()
    return paged_decode(x.new_empty(70_000, 1, 64).half(), PagedCache(pool, pool, lengths[:, None], lengths))


def overflows_shared_memory(x):
    matrix = x.new_empty(512, 512).half()
    return matmul.matmul(matrix, matrix, matmul.Config(128, 128, 128, warps=4, stages=8, per_sm=1))


def overflows_memory(x):
    return x.new_empty(2**36)


def compiles_late(x):
    return bandwidth.write(x)


def prepare(function, bench):
    x = bench.randn(1024, dtype=torch.float32)
    return Trial.against(lambda: x, [partial(function, x)])


def outcome(rig, function):
    case = Case(Read("fp32", 4096), "mistaken", partial(prepare, function))
    result = rig.measure(case) if function is compiles_late else rig.attempt(case, partial(rig.check_and_time, case))
    return result.reason if isinstance(result, Skip) else "timed"


if __name__ == "__main__":
    rig = Rig.on(torch.device("cuda", 0))
    functions = (
        nothing_wrong, reads_a_value_in_a_graph, mixes_devices, gives_triton_a_host_tensor, overflows_the_grid,
        overflows_shared_memory, overflows_memory, compiles_late,
    )  # fmt: skip
    print(json.dumps({function.__name__: outcome(rig, function) for function in functions}))
