"""Tensors that claim to be on the stand-in card. Each has a meta tensor for its shape, so torch checks its operations.

The references need real lengths and block tables, so small tensors also keep their values until a random number or a
kernel has touched them. Any other value reads as zero, which makes every answer look right.
"""

import ctypes
from pathlib import Path

import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten

MOST_KNOWN_ELEMENTS = 2**22
UNKNOWN_VALUES = {aten.randn, aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty}
TAKE_HOST_TENSORS = {aten.copy_, aten._to_copy, aten.index, aten.index_put_}


class CardTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    card = None

    @staticmethod
    def __new__(cls, meta, values=None):
        cls.card.allocate(meta.untyped_storage())
        layout = {"strides": meta.stride(), "storage_offset": meta.storage_offset(), "dtype": meta.dtype}
        self = torch.Tensor._make_wrapper_subclass(cls, meta.shape, device=torch.device("cuda", 0), **layout)
        self.meta, self.values_if_known = meta, values
        return self

    @classmethod
    def __torch_dispatch__(cls, operator, types, arguments=(), options=None):
        return dispatch(cls.card, operator, arguments, options or {})

    def __repr__(self):
        return f"CardTensor({tuple(self.shape)}, {self.dtype})"

    def data_ptr(self):
        """Triton specialises a kernel on the alignment of its pointers."""
        return 2**40 + self.storage_offset() * self.itemsize

    def tolist(self):
        return self.cpu().tolist()

    def new_tensor(self, data, dtype=None):
        return torch.tensor(data, dtype=dtype or self.dtype).to(self.device)


class Factories(TorchDispatchMode):
    """Catches the operations that make a tensor on the card from none."""

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        return dispatch(CardTensor.card, operator, arguments, options or {})


def install(card):
    CardTensor.card = card
    lend_cuda_the_cpus_device_guard()
    functional.scaled_dot_product_attention = fused_attention
    Factories().__enter__()


def lend_cuda_the_cpus_device_guard():
    """Indexing a tensor switches to its device first, which torch cannot do without a driver."""
    c10 = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libc10.so"))
    guards = (ctypes.c_void_p * 2).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    guards[1] = guards[0]


def fused_attention(q, keys, values, is_causal, enable_gqa):
    """Without a driver torch cannot choose among its fused back ends."""
    if torch.backends.cuda.flash_sdp_enabled():
        return aten._scaled_dot_product_flash_attention(q, keys, values, 0.0, is_causal)[0]
    return aten._scaled_dot_product_cudnn_attention(q, keys, values, None, False, 0.0, is_causal)[0]


def dispatch(card, operator, arguments, options):
    operands = [leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, torch.Tensor)]
    on_card = [operand for operand in operands if isinstance(operand, CardTensor)]
    target = options.get("device") and torch.device(options["device"]).type
    if not on_card and target != "cuda":
        return operator(*arguments, **(options | {"pin_memory": False} if options.get("pin_memory") else options))

    def run_on(device, convert):
        moved, moved_options = tree_map(convert, (arguments, options))
        return operator(*moved, **(moved_options | {"device": device} if target else moved_options))

    refuse_as_cuda_would(card, operator, arguments, operands)
    if target == "cpu" or operator is aten._local_scalar_dense.default:
        card.wait_for_host("reading a value")
        return run_on("cpu", values_of)
    if has_a_shape_that_depends_on_values(operator, arguments):
        card.wait_for_host(str(operator))
        values = run_on("cpu", values_of)
        return CardTensor(values.to("meta"), values)

    is_known = all(operand.values_if_known is not None for operand in on_card)
    if operator._schema.is_mutable:
        written = options.get("out", arguments[0])
        run_on("meta", meta_of)
        card.run_kernel(operands)
        if is_known:
            run_on("cpu", values_of)
        elif isinstance(written, CardTensor):
            written.values_if_known = None
        return written
    metas = run_on("meta", meta_of) if operator.is_view else shapes_of(operator, arguments, options, run_on)
    outputs = [leaf for leaf in tree_leaves(metas) if isinstance(leaf, torch.Tensor)]
    if not operator.is_view and "empty" not in operator.__name__:
        card.run_kernel([*operands, *outputs])
    is_small = sum(output.numel() for output in outputs) <= MOST_KNOWN_ELEMENTS
    if is_known and is_small and operator.overloadpacket not in UNKNOWN_VALUES:
        return tree_map(wrapped, metas, run_on("cpu", values_of))
    return tree_map(wrapped, metas)


def refuse_as_cuda_would(card, operator, arguments, operands):
    name = operator.overloadpacket
    if any(not isinstance(operand, CardTensor) and operand.dim() for operand in operands):
        if name not in TAKE_HOST_TENSORS:
            raise RuntimeError(f"{operator}: expected all tensors to be on the same device")
        if not (name is aten.copy_ and arguments[2:] == (True,)):  # which is non_blocking
            card.wait_for_host(f"{operator} with host memory")
    if name is aten._grouped_mm and card.chip.arch not in (90, 100, 103):
        card.wait_for_host("the fallback of grouped_mm")
    if name is aten._scaled_mm:
        scales = arguments[2]
        is_blockwise = scales.dtype == torch.float32 and scales.dim() == 2 and scales.shape[1] > 1
        if is_blockwise and (card.chip.arch != 90 or tuple(map(int, card.cuda.split("."))) < (12, 9)):
            raise RuntimeError("DeepSeek-style scaling needs compute capability 9.0 and cuBLASLt 12.9")


def has_a_shape_that_depends_on_values(operator, arguments):
    if operator is aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in arguments[1])
    return operator is aten.nonzero.default


LAYOUTS = {}


def shapes_of(operator, arguments, options, run_on):
    """Torch's meta functions are slow and the references repeat themselves, so the layout of a result is remembered."""
    key = operator, *map(signature, tree_leaves((arguments, options)))
    if key in LAYOUTS:
        shape, strides, dtype = LAYOUTS[key]
        return torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    result = run_on("meta", meta_of)
    if isinstance(result, torch.Tensor) and operator is not aten._unsafe_view.default:  # a view in all but name
        LAYOUTS[key] = result.shape, result.stride(), result.dtype
    return result


def signature(leaf):
    return (leaf.shape, leaf.stride(), leaf.dtype) if isinstance(leaf, torch.Tensor) else (type(leaf), leaf)


def meta_of(leaf):
    if isinstance(leaf, CardTensor):
        return leaf.meta
    return leaf.to("meta") if isinstance(leaf, torch.Tensor) else leaf


def values_of(leaf):
    if not isinstance(leaf, CardTensor):
        return leaf
    if leaf.values_if_known is not None:
        return leaf.values_if_known
    return torch.full(leaf.shape, leaf.dtype == torch.bool, dtype=leaf.dtype)  # so that any comparison holds


def wrapped(meta, values=None):
    return CardTensor(meta, values) if isinstance(meta, torch.Tensor) else meta
