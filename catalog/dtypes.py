"""Number formats: what an element costs to store, and which tensor-core rate multiplies it."""

from typing import Literal

Dtype = Literal["fp32", "bf16", "fp16", "fp8", "fp8-block", "int8", "int4", "nvfp4", "mxfp4"]
MathUnit = Literal["fp32", "bf16", "fp8", "int8", "fp4"]

# Scales included: INT4 has 16 bits per 128 weights, NVFP4 8 per 16, MXFP4 8 per 32, block FP8 32 per 128 x 128.
BYTES_PER_ELEMENT: dict[Dtype, float] = {
    "fp32": 4,
    "bf16": 2,
    "fp16": 2,
    "fp8": 1,
    "fp8-block": 1 + 4 / 128**2,
    "int8": 1,
    "int4": 0.5 + 2 / 128,
    "nvfp4": 0.5 + 1 / 16,
    "mxfp4": 0.5 + 1 / 32,
}

# A card that lacks the unit dequantises the weights and computes at 16 bits, as INT4 (W4A16) always does.
MATH_UNIT: dict[Dtype, MathUnit] = {
    "fp32": "fp32",
    "bf16": "bf16",
    "fp16": "bf16",
    "fp8": "fp8",
    "fp8-block": "fp8",
    "int8": "int8",
    "int4": "bf16",
    "nvfp4": "fp4",
    "mxfp4": "fp4",
}

# As engines spell them. None leaves the choice to the checkpoint.
SPELLINGS: dict[str, Dtype | None] = {
    "bfloat16": "bf16",
    "float16": "fp16",
    "f16": "fp16",
    "f32": "fp32",
    "half": "fp16",
    "float32": "fp32",
    "fp8_e4m3": "fp8",
    "fp8_e5m2": "fp8",
    "awq": "int4",
    "awq_marlin": "int4",
    "gptq": "int4",
    "gptq_marlin": "int4",
    "w4a16": "int4",
    "auto": None,
}
