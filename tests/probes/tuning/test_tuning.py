"""The search, on a made-up card whose best setting is known; and its parts, on the real kernels."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from functools import partial
from math import log2
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hardware import DEVICE
from tensors import small_bench

from roofcast.catalog.errors import InputError
from roofcast.catalog.gpus import find_gpu
from roofcast.cli.app import main
from roofcast.cli.device.following import follow
from roofcast.kernels.footprint import Footprint
from roofcast.kernels.launch import Chip, rehearse
from roofcast.kernels.providers import TRITON, find_provider
from roofcast.kernels.settings import Regime, using
from roofcast.probes.harness import devices, worker as workers
from roofcast.probes.harness.bench import Bench
from roofcast.probes.harness.case import Case
from roofcast.probes.harness.measure import Rig
from roofcast.probes.harness.precompile import footprints, precompile
from roofcast.probes.harness.worker import WorkerLostError
from roofcast.probes.run import new_profile, run_probes
from roofcast.probes.suite import bandwidth, decode, gated_delta, matmul, mla, moe
from roofcast.probes.tuning import run as tuning
from roofcast.probes.tuning.cache import BestSoFar, Cache, cache_path, load_cache, save_cache
from roofcast.probes.tuning.search import Search, measure_candidate
from roofcast.probes.tuning.targets import Target
from roofcast.roofline import operations as ops
from roofcast.roofline.profiles.profile import Device, Measurement
from roofcast.roofline.profiles.store import load_profile

LADDERS = {"block": (16, 32, 64, 128), "warps": (2, 4, 8), "stages": (2, 3, 4)}
REGIME = Regime("made up", {"block": 16, "warps": 4, "stages": 3}, LADDERS)
TARGET = Target(REGIME, [Case(ops.Read("fp32", size), TRITON, None) for size in (1, 2)])


class MadeUpCard:
    """A worker on which larger blocks are faster, unless told otherwise. Each request takes a second."""

    def __init__(self, gpu="l40s", seconds=None, size=lambda setting: Footprint(0, 0), triton="3.6.0"):
        sheet = find_gpu(gpu)
        self.device = Device(name=sheet.names[0], gpu_id=gpu, versions={"triton": triton})
        self.bench = Bench(torch.device("cuda"), Chip.of(sheet), sheet.l2_bytes, sheet.memory_bytes)
        self.seconds, self.size = seconds or (lambda setting, case: 1 / setting.get("block", 1)), size
        self.log = SimpleNamespace(keep_in=lambda path: None)
        self.now, self.timed, self.probed_with = 0, [], []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def ask(self, function, *arguments):
        self.now += 1
        if function is precompile:
            return None
        if function is footprints:
            return [self.size(*settings.values()) for settings in arguments[1]]
        case, *_, settings = arguments
        if function is Rig.measure:
            self.probed_with.append(settings)
            return Measurement(op=case.op, impl=case.impl, seconds=1, source="probed")
        self.timed += settings.values()
        if (seconds := self.seconds(*settings.values(), case)) is None:
            return case.skip("wrong result", "off")
        return Measurement(op=case.op, impl=case.impl, seconds=seconds, source="probed")


def search(card, seconds=1e6, cache=None):
    searching = Search(card, cache or Cache(), seconds, clock=lambda: card.now)
    list(searching.run([TARGET]))
    return searching.cache.regimes[REGIME.name], searching


def test_it_climbs_to_the_best_setting():
    def bowl(setting, case):
        return 1 + abs(log2(setting["block"] / 64)) + abs(setting["stages"] - 4) + abs(log2(setting["warps"] / 4))

    found, _ = search(MadeUpCard(seconds=bowl))
    assert (found.setting, found.settled) == ({"block": 64, "warps": 4, "stages": 4}, True)
    assert found.speedup == pytest.approx(4, rel=0.01)


@pytest.mark.parametrize("fault", ["wrong result", "crashed"])
def test_a_faulty_candidate_never_wins(fault):
    def seconds(setting, case):
        if setting["block"] == 64 and case is TARGET.cases[1]:
            if fault == "crashed":
                raise WorkerLostError("crashed", "")
            return None
        return 1 / setting["block"]

    found, searching = search(MadeUpCard(seconds=seconds))
    assert (found.setting["block"], searching.outcomes[fault]) == (32, 1)


@pytest.mark.parametrize("gains", [(1.01, 1.01), (2, 0.9)])
def test_a_gain_within_the_noise_or_at_another_shapes_cost_changes_nothing(gains):
    card = MadeUpCard(seconds=lambda setting, case: 1 / gains[case.op.bytes - 1] if setting["block"] > 16 else 1)
    _, searching = search(card)
    assert searching.cache.tuning.settings == {}


def test_what_overflows_or_spills_is_never_run_but_its_cure_is():
    def size(setting):
        return Footprint(700 * setting["block"] * setting["stages"], 500 * (setting["block"] > 8 * setting["warps"]))

    card = MadeUpCard(size=size)
    found, searching = search(card)
    assert found.setting == {"block": 32, "warps": 4, "stages": 3}
    assert all(size(setting).shared_bytes <= 101_376 and not size(setting).spilled_bytes for setting in card.timed)
    assert min(searching.outcomes["too large for shared memory"], searching.outcomes["spilled registers"]) > 0
    assert search(MadeUpCard(size=lambda setting: replace(size(setting), spilled_bytes=0)))[0].setting["stages"] == 2
    assert search(MadeUpCard(size=lambda setting: replace(size(setting), shared_bytes=0)))[0].setting["warps"] == 8


def test_a_table_entry_that_does_not_work_gives_way_to_one_that_does():
    found, searching = search(MadeUpCard(seconds=lambda setting, case: 1 if setting["stages"] == 2 else None))
    assert found.speedup is None
    assert searching.cache.tuning.settings == {REGIME.name: {"block": 16, "warps": 4, "stages": 2}}


def test_it_stops_at_its_budget_and_goes_on_from_there():
    card = MadeUpCard()
    found, searching = search(card, seconds=25)
    assert 25 <= card.now <= 25 + 10
    assert (found.setting["block"] < 128, found.settled) == (True, False)
    assert search(MadeUpCard(), cache=searching.cache)[0].setting["block"] == 128


def probe(card, path, **options):
    follow(run_probes(card, new_profile(card.device, ["mla"], quick=True), path, **options), "")
    return load_profile(path).run.tuning


def test_a_probe_tunes_an_unmeasured_architecture_once_and_records_what_it_used(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "all_targets", partial(tuning.all_targets, probes=["mla"]))
    path, card = tmp_path / "card.json", MadeUpCard()
    assert probe(MadeUpCard("h100-sxm"), path).source == "measured table"
    assert probe(MadeUpCard(), path, may_tune=False).source == "untuned table"
    used = probe(card, path)
    assert (used.source, {setting["block"] for setting in used.settings.values()}) == ("briefly tuned", {128})
    assert card.probed_with == [used.settings] * 4

    again, upgraded = MadeUpCard(), MadeUpCard(triton="3.9.0")
    assert (probe(again, path), probe(upgraded, path)) == (used, used)
    assert (bool(again.timed), bool(upgraded.timed)) == (False, True)


def test_a_search_of_other_kernels_does_not_pass_for_one_of_these(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "all_targets", partial(tuning.all_targets, probes=["mla"]))
    path, card = tmp_path / "card.json", MadeUpCard()
    save_cache(
        Cache(regimes={"read (4096/16)": BestSoFar(setting={"block": 4096, "warps": 8}, speedup=1.1)}), card.device
    )
    assert probe(card, path, may_tune=False).source == "partly tuned"
    used = probe(card, path)
    assert (used.source, len(used.settings)) == ("briefly tuned", 3)


def test_a_brief_search_that_runs_out_of_time_is_not_started_again(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "all_targets", partial(tuning.all_targets, probes=["bandwidth", "mla"]))
    slow, again = MadeUpCard(), MadeUpCard()
    monkeypatch.setattr(tuning, "Search", partial(Search, clock=lambda: 40 * slow.now))
    first = probe(slow, tmp_path / "card.json")
    assert len(load_cache(slow.device).regimes) == 1  # so the other probe's kernels were never reached
    assert (first.source, probe(again, tmp_path / "card.json"), again.timed) == ("briefly tuned", first, [])


def test_ranks_with_like_cards_share_one_search(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "all_targets", partial(tuning.all_targets, probes=["mla"]))
    cards = [MadeUpCard(), MadeUpCard()]
    first, second = (tuning.choose_tuning(card, list(mla.cases(card.bench, "quick")), True) for card in cards)
    assert next(first) == next(second)  # both have found no cache
    assert follow(first, "") == follow(second, "")
    assert [bool(card.timed) for card in cards] == [True, False]


def test_the_command_caches_winners_that_the_launchers_take_up(monkeypatch, capsys):
    card = MadeUpCard("h100-sxm", seconds=lambda setting, case: 1 / setting["stages"])
    monkeypatch.setattr(devices, "find_device", lambda name: torch.device("cuda", 0))
    monkeypatch.setattr(workers, "Worker", lambda *_: card)
    assert main(["tune", "--only", "matmul", "--budget", "10m"]) == 0
    assert "W4A16, M over 512, large weights" in capsys.readouterr().out
    used = load_cache(card.device).tuning
    assert used.source == "tuned"

    launched = []
    monkeypatch.setattr("roofcast.kernels.w4a16.launch", lambda *_, **options: launched.append(options["STAGES"]))
    trial = matmul.prepare(ops.Gemm("int4", 2048, 8192, 8192), find_provider("int4", TRITON), card.bench.stand_in())
    meddled = {name: {**setting, "stages": 99} for name, setting in used.settings.items()}
    for settings in (used.settings, {}, meddled):
        with using(settings), rehearse(card.bench.chip, compiles=False):
            trial.calls[0]()
    assert launched == [6, 3, 3]

    cache_path(card.device).write_text("{")
    with pytest.raises(InputError, match="--fresh"):
        load_cache(card.device)
    assert main(["tune", "--only", "mla", "--fresh", "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["regimes"]) == 2


def gemm(dtype, *shape):
    return partial(matmul.prepare, ops.Gemm(dtype, *shape), find_provider(dtype, TRITON))


TUNABLE = {
    "triad": partial(bandwidth.prepare, ops.Triad("fp32", 12 * 5003), TRITON),
    "matmul": gemm("fp16", 40, 80, 192),
    "block fp8": gemm("fp8-block", 20, 128, 256),
    "w4a16": gemm("int4", 20, 80, 384),
    "decode": partial(decode.prepare, ops.DecodeAttention("bf16", 2, 90, 3, 1, 64), TRITON, ragged=True),
    "mla": partial(mla.prepare, ops.MlaDecode("bf16", 1, 70, 20, 512, 64), TRITON),
    "delta decode": partial(gated_delta.prepare, ops.GatedDeltaDecode("bf16", 2, 1, 1, 2, 64)),
    "delta prefill": partial(gated_delta.prepare, ops.GatedDeltaPrefill("bf16", 1, 70, 1, 2, 64)),
    "moe": partial(moe.prepare, ops.Moe("bf16", 2, 128, 128, 3, 1), TRITON),
    "int4 moe": partial(moe.prepare, ops.Moe("int4", 2, 128, 128, 3, 1), TRITON),
}


@pytest.mark.skipif(DEVICE == "cuda", reason="on a card some rungs exceed shared memory, and a search checks each")
@pytest.mark.parametrize("name", TUNABLE)
def test_every_tile_on_a_ladder_gives_the_right_answer(name):
    trial = TUNABLE[name](replace(small_bench(), cache_bytes=0))
    with using({}) as asked:
        trial.error()
    (regime,) = asked.values()
    for field in regime.ladders.keys() - {"warps", "stages"}:  # which the interpreter ignores
        for rung in {*regime.ladders[field][:1], *regime.ladders[field][-1:]}:
            with using({regime.name: {**regime.default, field: rung}}):
                assert trial.error() <= trial.tolerance, (field, rung)


def test_a_candidate_is_checked_with_its_own_setting(monkeypatch):
    rig = replace(Rig.on(small_bench().device), bench=small_bench())
    op = ops.Read("fp32", 2**16)
    case = Case(op, TRITON, partial(bandwidth.prepare, op, TRITON))
    launch = bandwidth.kernels.launch

    def wrong_with_8_warps(kernel, grid, source, *others, num_warps, **options):
        launch(kernel, grid, source + (num_warps == 8), *others, num_warps=num_warps, **options)

    monkeypatch.setattr(bandwidth.kernels, "launch", wrong_with_8_warps)
    results = [measure_candidate(rig, case, {"read (4096/16)": {"block": 4096, "warps": warps}}) for warps in (4, 8)]
    assert (results[0].seconds > 0, results[1].cause) == (True, "wrong result")


COMPILING = """
import functools, types, torch, triton
from compile_for import CHIPS, AbsentCard
from roofcast.probes.suite import mla
from roofcast.probes.harness.bench import Bench
from roofcast.probes.harness.case import Case
from roofcast.probes.harness.precompile import footprints
from roofcast.probes.tuning.targets import find_targets
from roofcast.roofline.operations import MlaDecode

triton.runtime.driver.set_active(AbsentCard(89))
bench, op = Bench(torch.device("cuda"), CHIPS[89], 0, 2**34), MlaDecode("bf16", 512, 64, 128, 512, 64)
(target,) = find_targets([Case(op, "triton", functools.partial(mla.prepare, op, "triton"))], bench)
changes = {}, {"block": 128}, {"heads": 64, "block": 16}
candidates = [{target.regime.name: {**target.regime.default, **change}} for change in changes]
sizes = footprints(types.SimpleNamespace(bench=bench), target.cases, candidates)
print([[size.shared_bytes, size.spilled_bytes] for size in sizes])
"""


def test_shared_memory_and_spills_are_read_from_the_compiled_kernel():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    kernel_tests = Path(__file__).parents[2] / "kernels"
    printed = subprocess.check_output([sys.executable, "-c", COMPILING], env=environment, cwd=kernel_tests, text=True)
    table, long_block, many_heads = (Footprint(*size) for size in json.loads(printed))
    assert table.shared_bytes <= 101_376 < 128 * 576 * 2 <= long_block.shared_bytes
    assert table.spilled_bytes <= 64 < many_heads.spilled_bytes  # 64 x 512 sums need 256 registers a thread
