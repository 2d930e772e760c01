"""Which models a card holds, alone or side by side."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from ...catalog.errors import InfeasibleError, InputError, UnsupportedError
from ...catalog.files import GIB
from ...catalog.models import load_model
from ...catalog.models.builtin import catalog_names
from ...catalog.models.quantization import with_weights
from ..arguments import FilePath, checked
from ..calibration import Calibration
from ..cards.lookup import GpuName, calibrate, last_probed
from ..engines.memory_budget import Memory, longest_context, memory_budget, will_start
from ..engines.oom_advice import highest_precision
from ..engines.setup import Deployment, Setup, usual_engine
from ..forecast.replica import ReplicaModel
from ..frames import Rows
from ..options import options_of, typed
from ..workload.workload import Workload

MOST_MODELS = 200

_FRACTIONS = [hundredths / 100 for hundredths in range(1, 100)]
_LEFT_FREE = GIB  # for peaks that come together


class ModelCapacity(msgspec.Struct, frozen=True, kw_only=True):
    """What a card gives a model at one precision."""

    weights: str
    weight_bytes: int  # on each GPU
    max_model_len: int = 0  # the longest that fits
    requests_at_once: int = 0  # of the stated lengths
    tok_s: float | None = None  # for one user
    source: str | None = None  # of that speed


class ModelFit(ModelCapacity, frozen=True, kw_only=True):
    """Whether a model fits, at its checkpoint's precision or at the one that was asked for."""

    model: str
    gpu: str
    gpus: int
    fits: bool
    reason: str | None = None  # why not
    instead: ModelCapacity | None = None  # at the highest precision that would fit
    request_len: int  # prompt and reply, for `requests_at_once` and `tok_s`
    estimated: bool = False
    memory_fraction: float | None = None  # these three, for a card that is shared
    port: int | None = None
    command: str | None = None


@checked
def fits(
    models: FilePath | Sequence[FilePath] = (),
    gpu: GpuName | None = None,
    *,
    together: bool = False,
    input_len: int | None = None,
    output_len: int | None = None,
    **settings: Any,
) -> Rows[ModelFit]:
    """What the card gives each of the models, or each of the catalog's. `settings` are fields of Setup."""
    settings, models = typed(settings, options_of(Setup)), [models] if isinstance(models, FilePath) else models
    setup, card = Setup(**settings), calibrate(gpu or last_probed())
    request = Workload(input_len=input_len, output_len=output_len)
    if len(models) > MOST_MODELS:
        raise InputError(f"That is {len(models):,} models, and the limit is {MOST_MODELS}.")
    if together and (len(models) < 2 or setup.memory_fraction):
        raise InputError("--together shares a card out among two models or more. Name them, with no --memory-fraction.")
    if request == Workload() and (setup.stated_length or request.mean_length) < request.mean_length:
        scale = (setup.stated_length or 0) / request.mean_length
        request = Workload(input_len=int(scale * request.mean_input), output_len=int(scale * request.mean_output) or 1)
    deployments = [_deploy(str(name), card, settings, request) for name in models or catalog_names()]
    alone = Rows(_alone(deployment, card, request) for deployment in deployments)
    return _together(deployments, alone, card, request) if together else alone


def _deploy(name: str, card: Calibration, settings: Mapping[str, Any], request: Workload) -> Deployment:
    setup = Setup(**{"engine": usual_engine(name, settings.get("weights")), **settings})
    return setup.deploy(load_model(name, setup.weights), card.gpu, request.longest)


def _alone(deployment: Deployment, card: Calibration, request: Workload) -> ModelFit:
    model, reason, smaller = deployment.model, None, None
    try:
        if request.mean_length > deployment.max_model_len and (request.input_len or request.output_len):
            reason = f"a request of {request.mean_length:,} tokens exceeds its context of {deployment.max_model_len:,}"
        elif shortfall := memory_budget(deployment).shortfall_bytes:
            reason = f"{shortfall / GIB:,.1f} GiB short for one request of {deployment.max_model_len:,} tokens"
            smaller = highest_precision(deployment)
    except (InfeasibleError, InputError, UnsupportedError) as refusal:
        reason = str(refusal)
    room = _no_room(deployment) if reason else _room(deployment, card, request)
    return ModelFit(
        **msgspec.structs.asdict(room),
        model=model.name,
        gpu=deployment.gpu.id,
        gpus=deployment.parallelism.gpus,
        fits=not reason,
        request_len=request.mean_length,
        reason=reason,
        instead=_room(replace(deployment, model=with_weights(model, smaller)), card, request) if smaller else None,
        estimated=bool(model.estimated),
    )


def _no_room(deployment: Deployment) -> ModelCapacity:
    model = deployment.model
    return ModelCapacity(weights=model.precision, weight_bytes=model.weight_bytes // deployment.parallelism.gpus)


def _room(deployment: Deployment, card: Calibration, request: Workload) -> ModelCapacity:
    replica = ReplicaModel(deployment, card)
    length = min(request.mean_length, deployment.max_model_len)
    return ModelCapacity(
        weights=deployment.model.precision,
        weight_bytes=replica.memory.weight_bytes,
        max_model_len=max(longest_context(deployment), deployment.max_model_len),
        requests_at_once=max(1, min(replica.memory.requests_that_fit(length), replica.config.max_sequences)),
        tok_s=1 / replica.step_model.seconds(1, min(request.mean_input + request.mean_output / 2, length), ()),
        source=replica.source,
    )


def _together(
    deployments: Sequence[Deployment], alone: Rows[ModelFit], card: Calibration, request: Workload
) -> Rows[ModelFit]:
    """The models sharing one card, in the order to start them. Each gets its need and an equal share of the rest."""
    if misfit := next((each for each in alone if not each.fits), None):
        return _none_of(alone, f"{misfit.model} does not fit even alone: {misfit.reason}")
    total = free = deployments[0].gpu.memory_bytes
    needs = [_least_footprint(deployment) for deployment in deployments]
    if (over := total - _LEFT_FREE - sum(needs)) < 0:
        return _none_of(alone, f"Together they are {-over / GIB:,.1f} GiB short")
    shared: Rows[ModelFit] = Rows()
    for place, (deployment, need) in enumerate(zip(deployments, needs, strict=True)):
        given = _within(deployment, need + over // (len(needs) - place), free)
        memory, port = memory_budget(given), deployment.engine.port + place
        over, free = over - (_footprint(memory) - need), free - (_footprint(memory) - memory.activation_bytes)
        if over < 0 or not memory.fits:
            return _none_of(alone, "Together they leave no margin")
        room = msgspec.structs.asdict(_room(given, card, request))
        # With slots, a longer context would leave fewer of them.
        if given.setup.max_model_len == "auto" or not (given.setup.max_model_len or memory.has_slots):
            given = replace(given, max_model_len=room["max_model_len"])
        memory = memory_budget(given)
        if memory.has_slots:
            room |= {"max_model_len": given.max_model_len, "requests_at_once": memory.max_num_seqs}
        command = f"{given.engine.command(given, memory, 1)} --port {port}"
        fraction = None if memory.has_slots else memory.memory_fraction
        shared.append(replace(alone[place], **room, memory_fraction=fraction, port=port, command=command))
    return shared


def _none_of(alone: Rows[ModelFit], reason: str) -> Rows[ModelFit]:
    nothing = {"fits": False, "max_model_len": 0, "requests_at_once": 0, "tok_s": None, "source": None}
    return Rows(replace(each, **nothing, reason=reason) for each in alone)


def _footprint(memory: Memory) -> int:
    own = memory.weight_bytes + memory.activation_bytes + memory.runtime_bytes
    return own + memory.kv_pool_bytes + memory.state_pool_bytes


def _least_fraction(deployment: Deployment) -> int:
    """The index of the smallest memory fraction with which it starts."""
    return bisect_left(_FRACTIONS[:-1], True, key=lambda f: will_start(deployment.with_settings(memory_fraction=f)))


def _least_footprint(deployment: Deployment) -> int:
    return _footprint(memory_budget(deployment.with_settings(memory_fraction=_FRACTIONS[_least_fraction(deployment)])))


def _within(deployment: Deployment, allowance: int, free: int) -> Deployment:
    """The deployment with the largest fraction that keeps to the allowance, if `free` bytes are free as it starts."""
    if deployment.engine.counts_only_free_memory:
        whole = memory_budget(deployment).max_num_batched_tokens  # which follows the card, not what is free on it
        smaller = replace(deployment.gpu, memory_bytes=free)
        deployment = replace(deployment.with_settings(max_num_batched_tokens=whole), gpu=smaller)
    choices = [deployment.with_settings(memory_fraction=each) for each in _FRACTIONS[_least_fraction(deployment) :]]
    return choices[max(0, bisect_left(choices, True, key=lambda each: _footprint(memory_budget(each)) > allowance) - 1)]
