"""`roofcast tune`: search the launch settings of roofcast's kernels on the local card."""

from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, Annotated

from ...catalog.errors import InputError
from ...catalog.files import check_writable, log_beside
from ...roofline.api import Flag, Seconds, Text
from ..device.extras import require_probe_extra
from ..options.command import command
from ..options.common import Deadline, DeviceName, Json
from ..terminal import note, print_json, print_table, say

if TYPE_CHECKING:
    from ...probes.tuning.search import Search
    from ...probes.tuning.targets import Target

_TUNABLE = "bandwidth, matmul, decode, mla, moe and gated-delta"


@command()
def tune(
    budget: Annotated[float, Seconds("--budget", help="How long to search. By default, 3m.")] = 180,
    only: Annotated[str | None, Text("--only", metavar="NAME,...", help=f"Tune only some of: {_TUNABLE}.")] = None,
    fresh: Annotated[bool, Flag("--fresh", help="Start from the default settings, not from earlier tuning.")] = False,
    device: DeviceName = None,
    deadline: Deadline = None,
    as_json: Json = False,
) -> None:
    """Search the Triton kernels' launch settings on the local card. Later probes use the winners."""
    require_probe_extra()
    from ...probes import suite
    from ...probes.harness.devices import find_device
    from ...probes.harness.worker import Worker
    from ...probes.tuning import run
    from ...probes.tuning.cache import Cache, cache_path, load_cache
    from ...probes.tuning.search import Search
    from ..device.following import follow, stopping_on_sigterm

    probes, target = suite.select(only), find_device(device)
    if target.type == "cpu":
        raise InputError("A CPU probe runs no Triton kernel, so there is nothing to tune. Run this on a GPU.")
    with stopping_on_sigterm(), Worker(target, deadline) as worker:
        check_writable(path := cache_path(worker.device))
        if not (targets := run.all_targets(worker, probes)):
            raise InputError(f"--only {only} has nothing to tune. Choose from {_TUNABLE}.")
        worker.log.keep_in(log_beside(path))
        cache = Cache()
        with suppress(InputError) if fresh else nullcontext():  # --fresh is also the cure for a damaged file
            cache = load_cache(worker.device) or cache
        for each in targets if fresh else ():
            cache.regimes.pop(each.regime.name, None)
        cache.brief = False
        search = Search(worker, cache, budget)
        try:
            follow(run.tune(worker, search, targets), f"Tuning {worker.device.name}")
        except KeyboardInterrupt:
            note(f"Stopped. The winners so far are in {path}.", "yellow")
            raise
    if as_json:
        print_json({"device": worker.device, "cache": path, "regimes": cache.regimes, "candidates": search.outcomes})
    else:
        _show(search, targets)
    note(f"Saved {path}, with the worker's log in {log_beside(path)}")


def _show(search: "Search", targets: list["Target"]) -> None:
    rows, settled = [], 0
    for regime in (target.regime for target in targets):
        if found := search.cache.regimes.get(regime.name):
            settled += found.settled
            changes = [f"{field} {value}" for field, value in found.setting.items() if value != regime.default[field]]
            gain = f"{found.speedup:.2f}x" if found.speedup else "the default fails"
            rows += [[regime.name, ", ".join(changes), gain]] if changes else []
    if rows:
        print_table("Settings that beat the defaults", ["Kernel and shapes", "Changed to", "Speed-up"], rows, left=2)
    say(f"{len(rows)} of {len(targets)} settings changed.")
    if search.outcomes:
        say(f"Candidates: {', '.join(f'{count:,} {outcome}' for outcome, count in search.outcomes.most_common())}.")
    if settled < len(targets):
        say(f"Time ran out with {len(targets) - settled} still open. Run `roofcast tune` again to continue.")
