"""`roofcast validate MODEL`: whole steps replayed on this machine, beside what the planner says of them."""

from typing import TYPE_CHECKING

from ...catalog.dtypes import Dtype
from ...catalog.models import Model, load_model
from ...roofline.api import calibrate, name_of
from ..terminal import figure, note, print_json, print_table, say
from .extras import require_probe_extra

if TYPE_CHECKING:
    from ...probes.replay.run import ReplayedStep


def replay(model: str, *, weights: Dtype | None, device: str | None, gpu: str | None, as_json: bool) -> None:
    asked = load_model(model, weights)
    require_probe_extra()
    from ...kernels.settings import using
    from ...probes.harness.devices import describe, find_device
    from ...probes.harness.measure import Rig
    from ...probes.replay.run import Replay, mean_error

    rig = Rig.on(find_device(device))
    local = describe(rig.bench.device, rig.sensors)
    calibration = calibrate(gpu or name_of(local))
    note(f"Building {asked.name} with random weights on {local.name}")
    with using(calibration.profile.tuned_settings if calibration.profile else {}):  # as the probe launched them
        run = Replay(asked, rig, calibration)
        rows = list(run.rows())
    errors = {"decode": mean_error(rows, "decode"), "prefill": mean_error(rows, "prefill")}
    if as_json:
        print_json(
            {
                "model": asked.name,
                "weights": asked.weights,
                "replayed": _extent(asked, run.model),
                "device": local.name,
                "calibration": {"source": calibration.source, "description": calibration.description},
                "logit_error": run.logit_error,
                "steps": rows,
                "mean_error": errors,
            }
        )
        return
    say(f"{asked.name}, {asked.weights} weights, {_extent(asked, run.model)}, on {local.name}", "bold")
    say(f"Calibration: {calibration.description}")
    say(f"Logits are within {run.logit_error:.1%} of a plain torch forward pass.")
    _print_rows(rows)
    say("Mean error: " + ", ".join(f"{phase} {error:.1%}" for phase, error in errors.items() if error is not None))


def _extent(asked: Model, replayed: Model) -> str:
    layers = len(replayed.layers)
    if replayed.hidden != asked.hidden or replayed.vocab != asked.vocab:
        return f"shrunk to {layers} layers of width {replayed.hidden}"
    return (
        f"all {layers} layers"
        if layers == len(asked.layers)
        else f"the {layers} of {len(asked.layers)} layers that fit"
    )


def _print_rows(rows: list["ReplayedStep"]) -> None:
    def cells(row: "ReplayedStep") -> list[str]:
        times = map(figure, (row.measured_ms, row.datasheet_ms, row.calibrated_ms))
        return [row.phase, str(row.batch), f"{row.context:,}", *times, f"{row.error:+.1%}"]

    say()
    print_table(
        "", ["Phase", "Batch", "Context", "Measured ms", "Datasheet ms", "Calibrated ms", "Error"], map(cells, rows)
    )
