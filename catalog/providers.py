"""The traits of a kernel's provider. providers.toml explains each, and is the only place that reads into a name."""

from fnmatch import fnmatchcase
from functools import cache
from typing import NamedTuple

from .files import read_data


class ProviderTraits(NamedTuple):
    ours: bool
    unpaged: bool
    niche: bool
    whole_layer: bool
    small_kernel: str | None


@cache
def traits_of(impl: str) -> ProviderTraits:
    name, patterns = impl.casefold(), dict(read_data("providers.toml"))
    kernels = (kernel for kernel, pattern in patterns.pop("small_kernels").items() if fnmatchcase(name, pattern))
    traits = {trait: any(fnmatchcase(name, pattern) for pattern in each) for trait, each in patterns.items()}
    return ProviderTraits(**traits, small_kernel=next(kernels, None))
