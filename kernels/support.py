"""Where a provider's kernel can run: on which cards, with which torch, and from which optional library."""

from dataclasses import dataclass

from .toolchain import Library, Version, torch_cuda, why_unusable


@dataclass(frozen=True, kw_only=True)
class Support:
    first_arch: int = 80
    last_arch: int = 999
    first_cuda: Version = (12, 0)  # of torch's build
    library: Library | None = None

    def why_unsupported(self, arch: int) -> str | None:
        return self.why_not_offered(arch) or (why_unusable(self.library) if self.library else None)

    def why_not_offered(self, arch: int) -> str | None:
        """The reasons that installing a library would not mend."""
        if arch < self.first_arch:
            return f"needs compute capability {self.first_arch / 10} or later"
        if arch > self.last_arch:
            return f"it is offered up to compute capability {self.last_arch / 10}"
        if (cuda := torch_cuda()) and cuda < self.first_cuda:
            return "needs a torch built with CUDA {}.{} or later, and this one has {}.{}".format(
                *self.first_cuda, *cuda
            )
        return None


def why_no_fp8(arch: int) -> str | None:
    return Support(first_arch=89).why_unsupported(arch)
