"""Small model configs, written out as a checkpoint would hold them."""

import json
from math import prod

# By hand: a layer has 128 x (128 + 2 x 64) + 128 x 128 attention weights, 3 x 128 x 256 in the MLP, and two norms.
TINY = {
    "model_type": "llama",
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 1000,
    "max_position_embeddings": 2048,
}
ATTENTION_WEIGHTS, MLP_WEIGHTS = 2 * 49_152, 2 * 98_304
LINEAR_WEIGHTS = ATTENTION_WEIGHTS + MLP_WEIGHTS
OTHER_PARAMS = 2 * 1000 * 128 + 5 * 128
TINY_PARAMS = LINEAR_WEIGHTS + OTHER_PARAMS


def write_config(folder, config=TINY, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps({**config, **changes}))
    return folder


def safetensors(tensors):
    """The bytes of a file of zeros, from {name: (dtype, shape)}."""
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, (dtype, shape) in tensors.items():
        start, end = end, end + prod(shape) * {"BF16": 2, "F32": 4, "U8": 1}[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    encoded = json.dumps(header).encode()
    return len(encoded).to_bytes(8, "little") + encoded + bytes(end)
