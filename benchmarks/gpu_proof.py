"""`make gpu-proof`: all that needs a card, the most valuable first. Each step has a time limit and outlives the rest.

Results go to one folder as they come: a log for each step, its files, and summary.json. The store of profiles and
tuned settings is inside it, so a later run with --only goes on from an earlier one.
"""

import argparse
import json
import os
import re
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil

from roofcast.catalog.errors import RoofcastError
from roofcast.kernels.toolchain import search_path
from roofcast.roofline import api

CHECKOUT = Path(__file__).parents[1]
MODEL = "Qwen3-8B"
FULL_PROBE_SECONDS, QUICK_PROBE_SECONDS = 300, 60
PROBES_AGREE_WITHIN = 0.02
STEP_ERRORS = {"decode": 0.03, "prefill": 0.05}
MEASURED_BEFORE_THE_KILL = 3


class Failed(Exception):
    pass


class Proof:
    def __init__(self, folder, device):
        self.folder, self.device = folder, device
        self.step, self.ends = "", 0.0

    def run(self, *words, environment=None, meanwhile=None):
        """Returns what it printed. Its log gets that and its progress."""
        variables = (
            os.environ | {"ROOFCAST_HOME": str(self.folder / "home"), "PATH": search_path()} | (environment or {})
        )
        printed = self.folder / f"{self.step}.out"
        with printed.open("w") as out, (self.folder / f"{self.step}.log").open("a") as log:
            child = psutil.Popen(
                [sys.executable, "-m", *map(str, words)], cwd=CHECKOUT, env=variables, stdout=out, stderr=log
            )
            try:
                if meanwhile:
                    meanwhile(child)
                code = child.wait(max(0, self.ends - time.monotonic()))
            except psutil.TimeoutExpired:
                raise Failed("its time ran out") from None
            finally:
                _kill_all(child)
        if code:
            raise Failed(f"exit code {code}")
        return printed.read_text()

    def roofcast(self, *words, **how):
        return self.run("roofcast.cli", *words, "--device", self.device, **how)

    def selftest(self, environment=None):
        self.roofcast("selftest", "-o", self.folder / f"{self.step}.json", environment=environment)

    def pytest(self, *words):
        self.run("pytest", "-v", "-p", "no:cacheprovider", f"--junitxml={self.folder / self.step}.xml", *words)

    def kernels(self, names):
        try:
            self.pytest("benchmarks/kernels", "-k", names, f"--benchmark-json={self.folder / self.step}.json")
        except Failed as failure:
            printed = (self.folder / f"{self.step}.out").read_text()
            missing = dict.fromkeys(re.findall(r"^Missing peer: .*", printed, re.MULTILINE))
            raise Failed(". ".join([str(failure), *missing])) from None

    def tune(self):
        self.roofcast("tune", "--json")

    def probe(self, *words, seconds):
        """With an empty cache of compiled kernels, as on a new machine."""
        began, cache = time.monotonic(), self.folder / "home" / f"triton-{self.step}-{time.time_ns()}"
        self.roofcast(
            "probe", *words, "-o", self.folder / f"{self.step}.json", environment={"TRITON_CACHE_DIR": str(cache)}
        )
        if (took := time.monotonic() - began) > seconds:
            raise Failed(f"it took {took:.0f} s, of at most {seconds}")

    def repeat(self):
        """Probes twice, since tuning has changed the kernels since the first quick probe."""
        for path in (paths := [self.folder / f"repeat-{number}.json" for number in (1, 2)]):
            self.roofcast("probe", "--quick", "-o", path)
        findings = api.check(*paths).findings
        worst = max(findings, key=lambda finding: abs(finding.change))
        if abs(worst.change) > PROBES_AGREE_WITHIN:
            raise Failed(f"{worst.label} by {worst.provider} moved by {worst.change:+.1%}")

    def validate(self, weights):
        profile = next((path for name in ("probe", "quick") if (path := self.folder / f"{name}.json").exists()), None)
        if not profile:
            raise Failed("there is no profile to forecast from")
        errors = json.loads(self.roofcast("validate", MODEL, "--weights", weights, "--gpu", profile, "--json"))[
            "mean_error"
        ]
        if misses := [
            f"{phase} is {errors[phase]:.1%} off" for phase, most in STEP_ERRORS.items() if errors[phase] > most
        ]:
            raise Failed(" and ".join(misses))

    def soak(self):
        self.roofcast("check", "--soak", "1m", "--json")

    def kill(self):
        (path := self.folder / "kill.json").unlink(missing_ok=True)

        def kill_its_worker(probe):
            while not (path.exists() and len(api.load_profile(path).measurements) >= MEASURED_BEFORE_THE_KILL):
                if probe.poll() is not None or time.monotonic() > self.ends:
                    raise Failed("the probe never got far enough to lose its worker")
                time.sleep(0.1)
            for worker in probe.children():
                worker.send_signal(signal.SIGKILL)

        self.roofcast("probe", "--quick", "--no-tune", "-o", path, meanwhile=kill_its_worker)
        profile = api.load_profile(path)
        crashes = sum(skip.cause == "crashed" for skip in profile.skips)
        if not profile.run.finished or crashes != 1:
            raise Failed(f"one case should be recorded as crashed, and the probe finished; {crashes} crashed")


class Step(NamedTuple):
    seconds: int
    do: Callable[[Proof], None]


STEPS = {
    "selftest": Step(900, Proof.selftest),
    "quick": Step(180, lambda proof: proof.probe("--quick", seconds=QUICK_PROBE_SECONDS)),
    "tests": Step(420, lambda proof: proof.pytest("-m", "gpu")),
    "decode": Step(420, partial(Proof.kernels, names="bandwidth or by_a_dot or paged_decode or mla_decode")),
    "w4a16": Step(300, partial(Proof.kernels, names="w4a16")),
    "matmul": Step(420, partial(Proof.kernels, names="dense_matmul or block_fp8 or moe")),
    "delta": Step(300, partial(Proof.kernels, names="gated_delta")),
    "tune": Step(270, Proof.tune),
    "probe": Step(480, partial(Proof.probe, seconds=FULL_PROBE_SECONDS)),
    "repeat": Step(240, Proof.repeat),
    **{f"validate-{name}": Step(150, partial(Proof.validate, weights=name)) for name in ("bf16", "fp8", "int4")},
    "ada": Step(300, partial(Proof.selftest, environment={"TRITON_OVERRIDE_ARCH": "sm89"})),
    "soak": Step(150, Proof.soak),
    "kill": Step(240, Proof.kill),
}


def _kill_all(child):
    """A worker has a process group of its own."""
    with suppress(psutil.NoSuchProcess):
        for process in (*child.children(recursive=True), child):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        child.wait()


def prove(folder, device, steps):
    folder.mkdir(parents=True, exist_ok=True)
    proof, path = Proof(folder.resolve(), device), folder / "summary.json"
    summary = json.loads(path.read_text()) if path.exists() else {}
    for name, step in steps.items():
        began, failure = time.monotonic(), None
        proof.step, proof.ends = name, began + step.seconds
        try:
            step.do(proof)
        except (Failed, RoofcastError, OSError, ValueError, TypeError) as error:
            failure = str(error)
        summary[name] = {"passed": not failure, "seconds": round(time.monotonic() - began, 1), "failure": failure}
        path.write_text(json.dumps(summary, indent=2) + "\n")
        print(
            f"{name:<14}{summary[name]['seconds']:>6.0f} s  {f'FAILED: {failure}' if failure else 'passed'}", flush=True
        )
    return all(summary[name]["passed"] for name in steps)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="*", choices=STEPS, metavar="STEP", help=", ".join(STEPS))
    parser.add_argument("--device", default="cuda:0", help="cpu rehearses the script itself")
    given = parser.parse_args()
    return 0 if prove(given.folder, given.device, {name: STEPS[name] for name in given.only or STEPS}) else 1


if __name__ == "__main__":
    sys.exit(main())
