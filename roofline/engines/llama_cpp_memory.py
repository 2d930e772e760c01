"""How llama.cpp uses a GPU's memory, which is unlike the paged engines."""

from math import ceil

from msgspec.structs import replace

from ...catalog.dtypes import BYTES_PER_ELEMENT
from ..memory.footprint import CUDA_CONTEXT_BYTES, MemoryFootprint, live_width
from ..memory.paging import CacheGroup
from ..parallel.sharding import Stage
from .kv_layout import KvLayout, pages_of
from .setup import Deployment

MICROBATCH_TOKENS = 512

_Q8_0_BYTES = 34 / 32  # for each cached element
_SLOT_STEP = 256  # to which it rounds up the context of a slot


def gguf_footprint(deployment: Deployment, stage: Stage, tokens: int) -> MemoryFootprint:
    """The embedding stays on the host. A pass has 32-bit activations, and room for the logits of every token."""
    model = deployment.model
    weights = sum(count * layer.weight_bytes for layer, count in stage.kinds) + (stage.head.bytes if stage.head else 0)
    real = weights * model.weight_bytes / model.computed_bytes
    if stage.head and not deployment.setup.language_model_only:
        real += model.projector_params * BYTES_PER_ELEMENT["fp16"]
    width = max(model.hidden + (model.vocab if stage.head else 0), *(live_width(layer) for layer, _ in stage.kinds))
    activations = min(tokens, MICROBATCH_TOKENS) * width * deployment.engine.spec.logit_bytes
    return MemoryFootprint(
        round(real), round(activations), CUDA_CONTEXT_BYTES if deployment.gpu.compute_capability else 0
    )


def slot_layout(deployment: Deployment, stage: Stage, room: int, sequences: int) -> KvLayout:
    """Each slot has a whole context set aside, and nothing else is taken. A window has room for a pass beside it."""
    pages, packing = pages_of(deployment, stage), _Q8_0_BYTES if deployment.kv_dtype == "int8" else 1
    groups = (
        CacheGroup(ceil(packing * each.block_bytes), each.most_blocks and each.most_blocks + MICROBATCH_TOKENS)
        for each in pages.groups
    )
    pages = replace(pages, groups=tuple(groups))
    slot = max(1, pages.sequence_bytes(_SLOT_STEP * ceil(deployment.max_model_len / _SLOT_STEP)))
    slots = sequences if deployment.setup.max_num_seqs else max(1, min(sequences, room // slot))
    return KvLayout(pages, min(room, slots * slot), slots * slot, most_running=slots, has_slots=True)
