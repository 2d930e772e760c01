"""The options that name files from which traffic is read."""

from collections.abc import Sequence
from typing import Annotated, Any

from ...catalog.errors import InputError
from ..arguments import FilePath
from ..options import File, Files, Options, Seconds
from ..workload.routes import Route
from ..workload.workload import LENGTH_FIELDS, Workload
from .log_options import LogFormat


class TrafficFiles(Options, frozen=True, kw_only=True):
    workload: Annotated[FilePath | None, File("--workload", help="A TOML file of traffic scenarios and routes.")] = None
    metrics: Annotated[
        Sequence[FilePath], Files("--metrics", help="Saved Prometheus scrapes of a vLLM or SGLang server.")
    ] = ()
    metrics_interval: Annotated[
        float | None, Seconds("--metrics-interval", help="Time between scrapes; by default, from the files' times.")
    ] = None

    def scenarios(self, fields: dict[str, Any], log: LogFormat) -> list[Workload]:
        """The workloads to plan for. The Workload `fields` override the scrapes and a workload file's shared keys."""
        if isinstance(trace := fields.get("trace"), FilePath):
            fields = fields | {"trace": log.read(trace, "ignored" if fields.get("concurrency") else "checked")}
        elif log != LogFormat() and not self.workload:
            raise InputError("--trace-columns, --time-unit and --trace-model describe a --trace, and none was given.")
        if self.metrics:
            fields = self._scraped(fields) | fields
        elif self.metrics_interval:
            raise InputError("--metrics-interval is the time between the scrapes of --metrics, and none was given.")
        if not self.workload:
            return [Workload(**fields)]
        from .workload_file import read_scenarios

        return read_scenarios(self.workload, fields, log)

    def routes(self) -> list[Route]:
        if not self.workload:
            return []
        from .workload_file import read_routes

        return read_routes(self.workload)

    def _scraped(self, given: dict[str, Any]) -> dict[str, Any]:
        from .prometheus import read_scrapes

        if given.get("trace"):
            raise InputError("Give --trace or --metrics, not both.")
        timed = not (given.get("rate") or given.get("concurrency"))
        fields = read_scrapes(self.metrics, self.metrics_interval, timed)
        if given.get("turns", 1) > 1:
            raise InputError("--metrics counts whole prompts and what they reused, so leave out --turns.")
        if prefix := given.get("shared_prefix"):  # which is among the hits
            prompt = fields["input_len"]
            fields["cache_hit"] = max(0, (fields.get("cache_hit", 0) * prompt - prefix) / max(1, prompt - prefix))
        sides = tuple(name.partition("_")[0] for name in LENGTH_FIELDS if name.endswith("_len") and name in given)
        return {name: value for name, value in fields.items() if not name.startswith(sides)}
