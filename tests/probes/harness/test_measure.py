import itertools
import time

import pytest
import torch

from roofcast.probes.harness import answers
from roofcast.probes.harness.answers import relative_error
from roofcast.probes.harness.case import Case, Trial, spread_over
from roofcast.probes.harness.measure import Rig
from roofcast.roofline.operations import Gemm, L2Read, Read

OP = Read("fp32", 2**20)
RIGHT = torch.ones(1000, 4)


@pytest.fixture
def rig():
    return Rig.on(torch.device("cpu"))


def case(answer=RIGHT, op=OP, call=lambda: None, **options):
    return Case(op, "made up", lambda bench: Trial([call], lambda: (answer, RIGHT)), **options)


def raising(*errors):
    """A case whose preparation raises each of `errors` in turn, and then works."""
    left = list(errors)

    def prepare(bench):
        if left:
            raise left.pop()
        return case().prepare(bench)

    return Case(OP, "made up", prepare)


@pytest.mark.parametrize("value", [1.5, torch.nan, torch.inf])
def test_a_kernel_with_one_wrong_element_is_never_timed(rig, value):
    answer, calls = RIGHT.clone(), []
    answer[700, 2] = value
    result = rig.measure(case(answer, call=lambda: calls.append(1)))
    assert (result.cause, calls) == ("wrong result", [])


@pytest.mark.parametrize("fault", [lambda tile: 0 * tile, lambda tile: 1.2 * tile, lambda tile: tile.flip(1)])
def test_one_bad_tile_in_a_wide_output_is_caught(fault):
    expected = torch.randn(64, 57344)
    actual = expected.bfloat16()
    assert relative_error(actual, expected) < 0.003
    actual[37:38, 1000:1016] = fault(actual[37:38, 1000:1016])
    assert relative_error(actual, expected) > 0.05


def test_a_fault_is_found_in_whichever_piece_of_a_long_output_it_lies(monkeypatch):
    monkeypatch.setattr(answers, "_ELEMENTS_AT_ONCE", 100)
    for shape in [(1001,), (7, 45), (3, 250)]:
        for place in (0, 101, -1):
            actual = torch.ones(shape)
            actual.view(-1)[place] = 0
            assert relative_error(actual, torch.ones(shape)) > 0.08
    assert relative_error(torch.ones(1, 4), torch.ones(2, 4)) == torch.inf


@pytest.mark.parametrize("timing", ["burst", "sustained"])
@pytest.mark.parametrize("fault", ["drifts", "stops writing"])
def test_a_kernel_that_is_right_only_before_it_is_timed_is_caught(rig, fault, timing):
    output, calls = torch.zeros(4), itertools.count()

    def call():
        time.sleep(0.002)  # a round to itself, so that the first three calls are the check and the warm-up
        is_late = next(calls) >= 3
        return output if is_late and fault == "stops writing" else output.fill_(1 + is_late)

    result = rig.measure(Case(OP, "made up", lambda bench: Trial.against(lambda: torch.ones(4), [call]), timing))
    assert result.cause == "wrong result"
    assert "while it was timed" in result.reason


@pytest.mark.gpu
def test_the_answer_is_read_from_the_graph_and_not_from_another_launch():
    def prepare(bench):
        ones = torch.ones(4, device="cuda")
        return Trial.against(lambda: ones, [lambda: ones + torch.cuda.is_current_stream_capturing()])

    assert Rig.on(torch.device("cuda", 0)).measure(Case(OP, "made up", prepare)).cause == "wrong result"


def test_a_right_kernel_is_timed_and_labelled(rig):
    result = rig.measure(case(timing="sustained"))
    assert (result.op, result.impl, result.source, result.timing) == (OP, "made up", "probed", "sustained")
    assert result.seconds > 0
    assert (result.telemetry, result.joules) == (None, None)


def test_a_failure_keeps_its_reason_on_one_line(rig):
    result = rig.measure(raising(RuntimeError("ptxas fatal:\n  no such target")))
    assert (result.cause, result.reason) == ("failed", "RuntimeError: ptxas fatal: no such target")


def test_running_out_of_memory_is_tried_once_more_with_less_held(rig):
    held = rig.bench.keep("weights", object)
    assert rig.measure(raising(torch.OutOfMemoryError())).seconds > 0
    assert rig.bench.keep("weights", object) is not held
    assert rig.measure(raising(torch.OutOfMemoryError(), torch.OutOfMemoryError())).cause == "out of memory"


def test_an_unsupported_case_builds_nothing(rig):
    result = rig.measure(Case(OP, "made up", prepare=None, unsupported="needs FP8"))
    assert (result.cause, result.reason) == ("unsupported", "needs FP8")


def test_only_the_l2_probe_may_beat_the_pins(rig):
    assert rig.measure(case(), pin_bandwidth=1.0).cause == "cache hit"
    assert rig.measure(case(op=L2Read("fp32", 2**20)), pin_bandwidth=1.0).seconds > 0


def test_activations_may_come_from_the_cache_but_weights_may_not(rig):
    narrow = case(op=Gemm("fp8", 2**30, 1, 1))  # 4 GB of activations, and one byte of weights
    assert rig.measure(narrow, pin_bandwidth=1e9).seconds > 0
    assert rig.measure(case(op=Gemm("fp8", 1, 2**20, 2**20)), pin_bandwidth=1e9).cause == "cache hit"


def test_operands_rotate_over_four_caches(rig):
    assert rig.bench.copies(rig.bench.cache_bytes / 10) == 40
    assert rig.bench.copies(rig.bench.cache_bytes * 10) == 1


def test_relative_error_is_that_of_the_worst_row():
    assert relative_error(torch.tensor([[3.0, 4.0], [6.0, 9.0]]), torch.tensor([[3.0, 4], [6, 8]])) == pytest.approx(
        0.1
    )


def test_spread_indices_include_both_ends():
    assert (spread_over(1, 3), spread_over(2, 3), spread_over(101, 3)) == ([0], [0, 1], [0, 50, 100])
