"""Triton's driver for the stand-in card. Kernels really compile, and Triton checks their shared memory as it loads."""

from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.tools.tensor_descriptor import TensorDescriptor

GRID_LIMITS = 2**31 - 1, 65_535, 65_535
LAUNCH_ARGUMENTS = 9  # the grid, the stream, the function, two of metadata and two hooks come before the kernel's own


def install(card):
    def load_binary(name, *_):
        card.wait_for_host(f"loading {name}")
        return "module", "function", 128, 0, 1024  # registers, spills and the most threads

    def launcher(source, metadata):
        def launch(*arguments):
            grid, operands = arguments[:3], arguments[LAUNCH_ARGUMENTS:]
            if not all(0 < size <= most for size, most in zip(grid, GRID_LIMITS, strict=True)):
                raise RuntimeError(f"CUDA error: {source.name} cannot have the grid {grid}")
            if metadata.global_scratch_size:
                raise RuntimeError(f"{source.name} needs triton.set_allocator")
            operands = [each.base if isinstance(each, TensorDescriptor) else each for each in operands]
            tensors = [each for each in operands if isinstance(each, torch.Tensor)]
            if not all(tensor.is_cuda for tensor in tensors):
                raise ValueError(f"{source.name} was given a tensor that is not on the card")
            for tensor in tensors:
                if tensor.is_floating_point():  # it may be an output. Integers are lengths and tables
                    tensor.values_if_known = None
            card.run_kernel(tensors)

        return launch

    triton.knobs.compilation.listener = lambda *, src, **_: card.compile(src.name)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", card.chip.arch, 32),
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            launcher_cls=launcher,
            utils=SimpleNamespace(
                get_device_properties=lambda device: {"max_shared_mem": card.chip.shared_bytes},
                load_binary=load_binary,
                unload_module=lambda module: None,
            ),
        )
    )
