import pytest
import torch

from roofcast.probes.harness.case import Case, Trial, relative_error, spread_over
from roofcast.probes.harness.measure import Rig
from roofcast.roofline.operations import L2Read, Read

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


def test_operands_rotate_over_four_caches(rig):
    assert rig.bench.copies(rig.bench.cache_bytes / 10) == 40
    assert rig.bench.copies(rig.bench.cache_bytes * 10) == 1


def test_relative_error_is_that_of_the_worst_row():
    assert relative_error(torch.tensor([[3.0, 4.0], [6.0, 9.0]]), torch.tensor([[3.0, 4], [6, 8]])) == pytest.approx(
        0.1
    )


def test_checked_rows_include_both_ends():
    assert (spread_over(1, 3), spread_over(2, 3), spread_over(101, 3)) == ([0], [0, 1], [0, 50, 100])
