"""How a matrix of weights is stored, down to its scales and zero points."""

from math import ceil

import msgspec

from ..dtypes import Dtype


class WeightFormat(msgspec.Struct, frozen=True):
    """A storage format, in which each tile of `rows` by `group` weights shares a scale. `dtype` names its kernel."""

    dtype: Dtype
    bits: int
    scale_bits: int = 0
    zero_bits: int = 0
    group: int | None = None  # None: a whole row
    rows: int | None = 1  # None: all of them
    indexed: bool = False  # GPTQ keeps the group of each input channel as an int32

    def bytes_of(self, n: int, k: int, modules: int = 1) -> int:
        """The size of an [n, k] matrix, which the checkpoint stores as `modules` slices of rows."""
        tiles = ceil(k / (self.group or k)) * (ceil(n / self.rows) if self.rows else modules)
        bits = n * k * self.bits + tiles * (self.scale_bits + self.zero_bits) + self.indexed * modules * k * 32
        return ceil(bits / 8)


FORMATS: dict[Dtype, WeightFormat] = {
    "fp32": WeightFormat("fp32", 32),
    "bf16": WeightFormat("bf16", 16),
    "fp16": WeightFormat("fp16", 16),
    "fp8": WeightFormat("fp8", 8, scale_bits=32, rows=None),
    "fp8-block": WeightFormat("fp8-block", 8, scale_bits=32, group=128, rows=128),
    "int8": WeightFormat("int8", 8, scale_bits=16),
    "int4": WeightFormat("int4", 4, scale_bits=16, group=128),
    "nvfp4": WeightFormat("nvfp4", 4, scale_bits=8, group=16),
    "mxfp4": WeightFormat("mxfp4", 4, scale_bits=8, group=32),
}


class Linear(msgspec.Struct, frozen=True):
    """Weights [n, k], fused as engines run them: `attention.qkv` is one matrix, from three checkpoint modules."""

    name: str
    n: int
    k: int
    bias: bool = False
    modules: int = 1
    quantizable: bool = True
    format: WeightFormat = FORMATS["bf16"]

    @property
    def dtype(self) -> Dtype:
        return self.format.dtype

    @property
    def params(self) -> int:
        return self.n * (self.k + self.bias)

    @property
    def bytes(self) -> int:
        return self.format.bytes_of(self.n, self.k, self.modules) + self.bias * self.n * max(2, self.format.bits // 8)
