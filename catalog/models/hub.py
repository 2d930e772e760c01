"""A model on the Hugging Face Hub. Only its config and the headers of its weights are fetched, and both are cached."""

from contextlib import suppress
from pathlib import Path

from huggingface_hub import (
    HfApi,
    constants,
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)

from ..errors import InputError
from ..files import home, read_json, write_atomic
from .checkpoint import SIDECARS, other_runtime, read_config
from .description import Model
from .tensors import Tensor, loaded_bytes, with_real_size

_TIMEOUT_S = 10


class NoHubError(InputError):
    """The Hub said nothing about the model either way."""


def load_from_hub(repo: str, hint: str = "") -> Model:
    """The model in a Hub repository. `hint` suggests another name in the error, if this one is not found."""
    try:
        config, online = _download(repo), True
    except errors.HFValidationError as error:
        raise InputError(f"{repo!r:.200} is neither a folder nor a valid Hub id.{hint}") from error
    except Exception as error:  # the client lets its HTTP library's own errors through
        if not isinstance(cached := try_to_load_from_cache(repo, "config.json"), str):
            raise _explain(repo, error, hint) from error
        config, online = Path(cached), False
    model = read_config(repo, config)
    return with_real_size(model, _real_bytes(model, config.parent.name, online))


def load_from_cache(repo: str) -> Model | None:
    cached = try_to_load_from_cache(repo, "config.json")
    return read_config(repo, Path(cached)) if isinstance(cached, str) else None


def _download(repo: str) -> Path:
    """The path of the downloaded config, with any quantisation sidecar beside it."""
    # A download retries for half a minute when there is no network; this fails at once.
    get_hf_file_metadata(hf_hub_url(repo, "config.json"), timeout=_TIMEOUT_S)
    config = Path(hf_hub_download(repo, "config.json"))
    if b"quantization_config" not in config.read_bytes():
        for sidecar in SIDECARS:
            with suppress(errors.EntryNotFoundError, errors.HfHubHTTPError):
                hf_hub_download(repo, sidecar, revision=config.parent.name)
    return config


def _real_bytes(model: Model, commit: str, online: bool) -> int:
    """The weights' bytes from the safetensors headers, or 0 if those cannot be fetched."""
    cached = home() / "hub" / model.name / f"{commit}.json"
    with suppress(InputError, TypeError, ValueError):
        return int(read_json(cached))
    if not online:
        return 0
    try:
        files = HfApi().get_safetensors_metadata(model.name, revision=commit).files_metadata.values()
    except Exception:
        return 0
    tensors = (
        Tensor(name, info.dtype, info.shape, info.data_offsets[1] - info.data_offsets[0])
        for file in files
        for name, info in file.tensors.items()
    )
    real = loaded_bytes(model, tensors)
    with suppress(InputError):
        write_atomic(cached, str(real))
    return real


def _explain(repo: str, error: Exception, hint: str) -> InputError:
    match error:
        case errors.GatedRepoError():
            return InputError(
                f"{repo} is gated. Accept its licence at {constants.ENDPOINT}/{repo}, then run `hf auth login`."
            )
        case errors.RepositoryNotFoundError():
            return InputError(f"The Hub has no model {repo!r}, or it is private and needs `hf auth login`.{hint}")
        case errors.RemoteEntryNotFoundError() if _holds_gguf(repo):
            return other_runtime(repo, "GGUF")
        case errors.RemoteEntryNotFoundError():
            return InputError(f"{repo} has no config.json, so its architecture is unknown.{hint}")
    refusal = next((e for e in (error, error.__cause__) if isinstance(e, errors.HfHubHTTPError)), None)
    if refusal:
        cause = f"the Hub answered with HTTP {refusal.response.status_code}"
    else:
        cause = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else "the Hub cannot be reached"
    return NoHubError(
        f"{repo} is not in the catalog or the cache, and {cause}.{hint} Offline, give the path of its config.json."
    )


def _holds_gguf(repo: str) -> bool:
    with suppress(Exception):
        return any(name.endswith(".gguf") for name in HfApi().list_repo_files(repo))
    return False
