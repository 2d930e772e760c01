"""From what a user types as MODEL to its description."""

import os
import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from ..errors import InputError, did_you_mean
from ..files import is_file
from .builtin import catalog_model, catalog_names, look_up, model_of_size
from .checkpoint import load_checkpoint, other_runtime
from .description import Model
from .hints import model_hinted_at
from .quantization import with_weights

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_HUB_URL = re.compile(r"^(https?://)?(huggingface|hf)\.co/")


def load_model(name: str | Path, weights: str | None = None) -> Model:
    """The model that `name` stands for: a folder or file, a catalog name, a bare size or a Hub id, tried in that order.

    `weights` puts the linear layers at another precision than the checkpoint's.
    """
    model = _find(_HUB_URL.sub("", str(name).strip()))
    return with_weights(model, weights) if weights else model


def local_model(served: str) -> Model | None:
    """The model that a server names, if it is in the catalog, on disk or in the Hub's cache. Nothing is fetched."""
    return next(filter(None, map(_local, (served, str(Path(served).absolute()), Path(served).name))), None)


def _local(name: str) -> Model | None:
    with suppress(InputError, OSError, ValueError):
        if (path := Path(name)).is_absolute() and (is_file(path) or is_file(path / "config.json")):
            return load_checkpoint(path)
        if model := look_up(name):
            return model
        if _HUB_ID.fullmatch(name):
            from .hub import load_from_cache

            return load_from_cache(name)
    return None


def catalog_models() -> list[Model]:
    return [catalog_model(name) for name in catalog_names()]


def _find(name: str) -> Model:
    if not name:
        raise InputError("No model is named. Give a catalog name, a Hub id, a folder or a config.json.")
    if os.path.exists(path := os.path.expanduser(name)):  # noqa: PTH110, PTH111 - pathlib raises on odd names
        try:
            return load_checkpoint(Path(path))
        except PermissionError as error:
            raise InputError(f"Cannot read {name}: permission denied.") from error
    if model := look_up(name) or model_of_size(name):
        return model
    if name.casefold().endswith(".gguf"):
        raise InputError(
            f"There is no file {name!r:.200}. Download it, or name its model with a type: --weights q4_k_m."
        )
    if re.search(r"[-_.]gguf\b", name, re.IGNORECASE):
        raise other_runtime(name, "GGUF")
    if name.casefold().startswith("mlx-community/"):
        raise other_runtime(name, "MLX")
    if _HUB_ID.fullmatch(name) and not name.endswith(".json"):
        return _from_hub(name)
    if "/" in name or name.endswith(".json"):
        raise InputError(f"There is no file or folder {name!r:.200}.")
    if model := model_hinted_at(name):
        return model
    raise InputError(
        f"Unknown model {name!r:.200}.{_suggest(name)} See `roofcast list models`, or give a Hub id or a folder."
    )


@lru_cache(maxsize=128)
def _from_hub(repo: str) -> Model:
    from .hub import NoHubError, load_from_hub

    try:
        return load_from_hub(repo, _suggest(repo))
    except NoHubError:
        if model := model_hinted_at(repo):
            return model
        raise


def _suggest(name: str) -> str:
    if model_hinted_at(name):
        return f" For an estimate, leave out the owner: {name.rpartition('/')[2]!r}."
    names = [known if "/" in name else known.rpartition("/")[2] for known in catalog_names()]
    return did_you_mean(name[:200], names)
