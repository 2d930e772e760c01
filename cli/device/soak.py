"""`roofcast check --soak`: does the local card stay right and fast under a long load?"""

from collections.abc import Callable

from ...probes.harness.devices import find_device
from ...probes.harness.worker import Worker
from ...probes.soak import soak
from ...roofline.api import Drift, Soak
from ..commands.show import rate
from ..terminal import gib, print_table, say
from .following import follow, stopping_on_sigterm


def run_soak(device: str | None, seconds: float, tolerance: float | None) -> Soak:
    with stopping_on_sigterm(), Worker(find_device(device)) as worker:
        return follow(soak(worker, seconds, tolerance), f"Soaking {worker.device.name} for {seconds:,.0f} s")


def show_soak(result: Soak) -> None:
    verdict = f"{result.device.name} under load for {result.seconds:,.0f} s"
    say(f"{'PASS' if result.healthy else 'FAIL'}: {verdict}.", "bold green" if result.healthy else "bold red")
    for fault in result.faults:
        say(fault)
    for rank, cause in enumerate(result.causes):
        say(f"{'Also possible' if rank else 'Likely cause'}: {cause.name}. {cause.evidence} {cause.advice}")
    say()
    readings: list[tuple[str, Drift | None, Callable[[float], str]]] = [
        ("Matmul bf16, checked", result.rate, lambda value: rate(value, "FLOP/s")),
        ("Core clock", result.sm_mhz, "{:,.0f} MHz".format),
        ("Memory clock", result.memory_mhz, "{:,.0f} MHz".format),
        ("Temperature", result.temperature_c, "{:.0f} °C".format),
        ("Power", result.power_w, "{:,.0f} W".format),
    ]
    rows = [
        [label, text(drift.first), text(drift.last), f"{drift.change:+.1%}"] for label, drift, text in readings if drift
    ]
    if rows:
        print_table("", ["Probed", "First third", "Last third", "Change"], rows)
    tested, wrong = max(each.tested_bytes for each in result.rounds), sum(each.wrong_words for each in result.rounds)
    say(f"Memory: {gib(tested)} written and read back in {len(result.rounds):,} round(s), {wrong:,} words wrong")
    if (before := result.ecc_before) and (after := result.ecc_after):
        say(
            f"ECC errors, before and after: {before.corrected:,} and {after.corrected:,} corrected, "
            f"{before.uncorrected:,} and {after.uncorrected:,} uncorrected"
        )
    for remark in result.remarks:
        say(f"Note: {remark}")
