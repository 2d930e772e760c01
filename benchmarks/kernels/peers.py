"""Peers that no probe needs, each with the arguments of the kernel that it is set against."""

import torch
from torch.nn.functional import grouped_mm

from roofcast.kernels.elementwise import silu_mul_reference

GROUPED_MM = "torch grouped_mm"
DOT = "dot, as in BabelStream"


def grouped_moe(x, logits, gate_up, down, top_k):
    """Sorts the picks by expert. Nothing waits for the host, so it can be captured in a graph."""
    best, experts = logits.float().topk(top_k)
    by_expert, order = experts.flatten().sort()
    ends = torch.searchsorted(by_expert, torch.arange(len(gate_up), device=x.device), right=True, out_int32=True)
    inner = silu_mul_reference(grouped_mm(x[order // top_k], gate_up.mT, offs=ends)).to(x.dtype)
    outputs = grouped_mm(inner, down.mT, offs=ends)
    by_pick = torch.empty_like(outputs).index_copy_(0, order, outputs).view(len(x), top_k, -1)
    return torch.bmm(best.softmax(-1).to(x.dtype)[:, None], by_pick)[:, 0]
