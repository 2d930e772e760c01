"""Peers that no probe needs, each with the arguments of the kernel that it is set against."""

import torch
from torch.nn.functional import grouped_mm

from roofcast.kernels.elementwise import silu_mul_reference
from roofcast.kernels.support import Support

GROUPED_MM = "torch grouped_mm"
DOT = "dot, as in BabelStream"
FLA = "flash-linear-attention"
# On other cards torch loops over the experts from the host, which cannot be captured in a graph.
FUSED_GROUPED_MM = Support(first_arch=90, last_arch=103)


def grouped_moe(x, logits, gate_up, down, top_k):
    """Sorts the picks by expert. Where grouped_mm is fused, nothing waits for the host."""
    best, experts = logits.float().topk(top_k)
    by_expert, order = experts.flatten().sort()
    ends = torch.searchsorted(by_expert, torch.arange(len(gate_up), device=x.device), right=True, out_int32=True)
    inner = silu_mul_reference(grouped_mm(x[order // top_k], gate_up.mT, offs=ends)).to(x.dtype)
    outputs = grouped_mm(inner, down.mT, offs=ends)
    by_pick = torch.empty_like(outputs).index_copy_(0, order, outputs).view(len(x), top_k, -1)
    return torch.bmm(best.softmax(-1).to(x.dtype)[:, None], by_pick)[:, 0]


def fla_delta(inputs, state):
    """It returns a state of its own making, where ours is given one to write."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule

    rule = fused_recurrent_gated_delta_rule if inputs.v.shape[1] == 1 else chunk_gated_delta_rule
    options = {"initial_state": state, "output_final_state": True, "state_v_first": True}
    return rule(inputs.q, inputs.k, inputs.v, g=inputs.gates, beta=inputs.betas, **options)
