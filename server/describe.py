"""Works out what a server runs, from its own word, its log and the user's options."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..catalog.errors import InputError
from ..catalog.files import MIB, read_text
from ..catalog.models import load_model
from ..roofline.api import (
    Calibration,
    Deployment,
    Job,
    Setup,
    deployment_of,
    memory_budget,
    with_serve_command,
)
from .dialects.dialect import Dialect, Facts
from .facts import ServerFacts, served_model

_LOG_BYTES = 256 * MIB
_SAFE_CONTEXT = 4096  # for a server that does not give its own


class Server:
    """A running server, with all that is known of it. `job` holds the user's traffic and targets."""

    def __init__(
        self, dialect: Dialect, said: Facts, gpu: str, card: Calibration, log: Path | None, options: Mapping[str, Any]
    ) -> None:
        """`said` is the server's own word, and `options` are those of `plan`, with `model` among them."""
        self.dialect, self._gpu, self.card, self.facts = dialect, gpu, card, ServerFacts()
        named, given, _ = with_serve_command(options.get("model"), {k: v for k, v in options.items() if k != "model"})
        if given.get("engine", dialect.engine) != dialect.engine:
            raise InputError(f"The server is {dialect.engine}, and you gave {given['engine']}. Leave that out.")
        self.model = served_model(str(said["checkpoint"]), named)
        self.job = Job.of(**{**options, "model": self.model, "engine": dialect.engine})
        self.facts.add(
            {**self.job.setup.given, "gpu": gpu, "data_parallel_size": self.job.sizing.replicas}, "your options"
        )
        self.facts.add({"model": self.model}, "your options" if named else "the server")
        if log:
            self.facts.add(dialect.facts_in_log(read_text(log, _LOG_BYTES)), "its log")
        self.learn({**said, "engine": dialect.engine})
        self.pool_bounds = None if "kv_pool_tokens" in self.facts.values else dialect.pool_bounds(self.facts.values)
        if self.pool_bounds:
            least, most = self.pool_bounds
            self.facts.add({"kv_pool_tokens": most}, "its log" if least == most and log else "assumed")

    def learn(self, said: Facts) -> None:
        """Takes in the server's own word. Raises InputError if that shows several replicas behind the one URL."""
        self.facts.add(said, "the server")
        if (engines := int(self.facts.values.get("data_parallel_size", 1))) > 1:
            if not (self.dialect.engine == "vllm" and load_model(self.model).is_moe):
                raise InputError(
                    f"This server is {engines} data-parallel replicas, and a fit is of one. Start one replica alone,"
                    " and give its URL."
                )
            self.facts.add({"dp_attention": engines}, "the server")

    @property
    def described(self) -> dict[str, Any]:
        """`model`, `gpu` and the known fields of Setup."""
        return {"model": self.model, "gpu": self._gpu, **self.facts.setup}

    @property
    def untuned(self) -> tuple[str, ...]:
        return tuple(self.facts.values.get("untuned", ()))

    @property
    def deployment(self) -> Deployment:
        return deployment_of(self.described, self.card, _SAFE_CONTEXT)

    def summary(self) -> dict[str, Any]:
        """The facts that bear on a forecast, with `origins`, which says where each came from."""
        deployment, facts = self.deployment, ServerFacts()
        memory, way = memory_budget(deployment), deployment.parallelism
        usual = {
            name: getattr(memory, name)
            for name in ("kv_pool_tokens", "kv_dtype", "max_num_seqs", "max_num_batched_tokens")
        }
        usual |= {
            "engine_version": deployment.engine.version,
            "max_model_len": deployment.max_model_len,
            "tp": way.tp,
            "pp": way.pp,
        }
        facts.add(usual, "assumed")
        shown = "engine", "engine_version", "checkpoint", "model", "gpu", *Setup.__struct_fields__, "untuned"
        values, origins = facts.values | self.facts.values, facts.origins | self.facts.origins
        names = [name for name in dict.fromkeys(shown) if values.get(name) and name != "use_fit"]
        return {**{name: values[name] for name in names}, "origins": {name: origins[name] for name in names}}
