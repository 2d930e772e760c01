"""What a name such as `Llama-3.3-70B-Instruct-FP8-dynamic` says, for when the checkpoint itself cannot be read."""

import re

from msgspec.structs import replace

from ..dtypes import Dtype
from .builtin import look_up
from .description import Model
from .quantization import with_weights

# The first that a name holds counts: GPTQ-Int8 is 8 bits, and FP8-block is not plain FP8.
_PRECISIONS: dict[str, Dtype] = {
    "fp8-block": "fp8-block",
    "fp8": "fp8",
    "mxfp4": "mxfp4",
    "nvfp4|fp4": "nvfp4",
    "int8|w8a8|w8a16": "int8",
    "int4|w4a16|awq|gptq": "int4",
}
_FIRST_HINT = re.compile(rf"[-.](quantized|{'|'.join(_PRECISIONS)})\b", re.IGNORECASE)


def model_hinted_at(name: str) -> Model | None:
    """A catalog model at the precision that follows its name, whoever the owner is."""
    title = name.rpartition("/")[2]
    if not (hint := _FIRST_HINT.search(title)) or not (original := look_up(title[: hint.start()])):
        return None
    for spellings, weights in _PRECISIONS.items():
        if re.search(rf"\b({spellings})\b", title[hint.start() :], re.IGNORECASE):
            reason = f"its checkpoint was not read, and its name suggests {original.name} with {weights} weights"
            return replace(with_weights(original, weights), name=name, converted_from=None, estimated=reason)
    return None
