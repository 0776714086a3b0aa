"""The meaning of `eaves.attention`: whole score matrices in float64, differentiable by autograd."""

import math

import torch


def attention(
    q,
    k,
    v,
    *,
    mask=None,
    bias=None,
    causal=False,
    window=None,
    kv_lens=None,
    q_offset=None,
    scale=None,
    softcap=None,
    alibi_slopes=None,
    sinks=None,
    k_scale=None,
    v_scale=None,
    dropout_factors=None,
):
    """Returns (out, lse) for q [B, H, L, E], k [B, Hkv, S, E] and v [B, Hkv, S, Ev].

    `dropout_factors` multiplies the weights. Gradients are right only where hidden entries are finite.
    """
    _, heads, queries, width = q.shape
    keys, values = _per_query_head(k, k_scale, heads), _per_query_head(v, v_scale, heads)

    length = _by_item(k.shape[2] if kv_lens is None else kv_lens)
    first_position = length - queries if q_offset is None else _by_item(q_offset)
    key_index = torch.arange(k.shape[2])
    distance = key_index - (first_position + torch.arange(queries).unsqueeze(1))

    scores = torch.einsum("bhle,bhse->bhls", q.double(), keys)
    scores = scores * (1 / math.sqrt(width or 1) if scale is None else scale)
    if softcap is not None:
        scores = (scores / softcap).tanh() * softcap
    if alibi_slopes is not None:
        scores = scores - distance.abs() * _by_head(alibi_slopes)
    if bias is not None:
        scores = scores + bias.double()

    left, right = (None, None) if window is None else window
    reasons_to_hide = [
        key_index >= length,
        distance > 0 if causal else None,
        None if left is None else -distance > left,
        None if right is None else distance > right,
        None if mask is None else ~mask,
        None if bias is None else bias.isneginf(),
    ]
    hidden = torch.zeros(scores.shape, dtype=torch.bool)
    for reason in reasons_to_hide:
        if reason is not None:
            hidden = hidden | reason

    weights, lse = _softmax(torch.where(hidden, -math.inf, scores), sinks)
    if dropout_factors is not None:
        weights = weights * dropout_factors
    if values.isfinite().all():
        return weights @ values, lse
    terms = weights.unsqueeze(-1) * values.unsqueeze(2)
    return terms.masked_fill(hidden.unsqueeze(-1), 0).sum(3), lse


def _softmax(scores, sinks):
    """Weights and lse, with the sink as a last column. A row of nothing but -inf weighs nothing."""
    column = _by_head(-math.inf if sinks is None else sinks).expand(*scores.shape[:3], 1)
    logits = torch.cat((scores, column), dim=3)
    blind = logits.isneginf().all(dim=3, keepdim=True)
    logits = torch.where(blind, 0, logits)
    weights = torch.where(blind, 0, logits.softmax(dim=3))
    lse = torch.where(blind, -math.inf, logits.logsumexp(dim=3, keepdim=True))
    return weights[..., :-1], lse.squeeze(3)


def _per_query_head(stored, factor, heads):
    real = stored.double() if factor is None else stored.double() * _by_head(factor)
    return real[:, torch.arange(heads) // (heads // stored.shape[1])]


def _by_item(values):
    return torch.as_tensor(values).view(-1, 1, 1, 1)


def _by_head(values):
    return torch.as_tensor(values, dtype=torch.float64).reshape(-1, 1, 1)
