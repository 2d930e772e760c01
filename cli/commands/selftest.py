"""`roofcast selftest`: do the kernels give right answers on this device?"""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from ...catalog.errors import InfeasibleError
from ...catalog.files import check_writable, log_beside, write_atomic
from ...roofline.api import File
from ..device.extras import require_probe_extra
from ..options.command import command
from ..options.common import Deadline, DeviceName, Json
from ..terminal import note, print_json, print_table, say, to_json

if TYPE_CHECKING:
    from ...probes.selftest import SelftestReport

_REPORT = Path("roofcast-selftest.json")
_STAGES = {"kernel": "Kernels at awkward shapes", "probe": "A tiny probe", "replay": "A tiny replay"}


@command()
def selftest(
    device: DeviceName = None,
    output: Annotated[Path, File("--output", "-o", help=f"Where the report goes; {_REPORT} by default.")] = _REPORT,
    deadline: Deadline = None,
    as_json: Json = False,
) -> int:
    """Check that the kernels give right answers on the local card.

    It compares each kernel with its reference, writes a file for a bug report, and exits with 1 if any is wrong.
    """
    require_probe_extra()
    from ...probes import selftest as checks
    from ...probes.harness.devices import find_device
    from ...probes.harness.worker import Worker
    from ..device.following import follow, stopping_on_sigterm

    target = find_device(device)
    check_writable(output)
    environment = checks.CPU_ENVIRONMENT if target.type == "cpu" else None
    with stopping_on_sigterm(), Worker(target, deadline, environment) as worker:
        worker.log.keep_in(log := log_beside(output))
        report = follow(checks.selftest(worker), f"Testing {worker.device.name}")
    write_atomic(output, to_json(report))
    if as_json:
        print_json(report)
    else:
        _show(report)
    if report.passed:
        note(f"Saved {output}")
        return 0
    note(f"Saved {output}. Attach it to a bug report: it names no host. The errors are in full in {log}.")
    return InfeasibleError.exit_code


def _show(report: "SelftestReport") -> None:
    faults = [check for check in report.checks if check.is_fault]
    if report.passed:
        say(f"PASS: everything that can run on {report.device.name} gave the right answer.\n", "bold green")
    else:
        say(f"FAIL: {len(faults)} of {len(report.checks)} checks on {report.device.name}.\n", "bold red")
    counts: Counter[tuple[str, str]] = Counter(
        (check.stage, "Faults" if check.is_fault else "Right" if check.outcome == "right" else "Not run")
        for check in report.checks
    )
    columns = ["Right", "Faults", "Not run"]
    rows = [[label, *(str(counts[stage, column]) for column in columns)] for stage, label in _STAGES.items()]
    print_table("", ["", *columns], rows)
    for subject, check in {check.subject: check for check in faults}.items():
        say(f"Fault: {subject} ({check.outcome}: {check.reason})")
    for check in report.checks:
        if check.outcome != "right" and not check.is_fault:
            say(f"Not run: {check.subject} ({check.reason})", "dim")
