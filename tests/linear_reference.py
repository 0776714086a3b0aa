"""The delta rule and its convolution, as their formulas in float64."""

import torch
from torch.nn import functional


def by_tokens(q, k, v, g, beta, *, scale=None, state=None, normalize_qk=False, dtype=torch.float64):
    q, k, v, g, beta = (x.to(dtype) for x in (q, k, v, g, beta))
    if normalize_qk:
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q, k))
    s = q.new_zeros(*v.shape[:2], q.shape[3], v.shape[3]) if state is None else state.to(dtype)
    out, decay = torch.empty_like(v), (g if g.dim() == 4 else g[..., None]).exp()
    for t in range(v.shape[2]):
        s = s * decay[:, :, t, :, None]
        error = v[:, :, t, None] - k[:, :, t, None] @ s
        s = s + k[:, :, t, :, None] * beta[:, :, t, None, None] * error
        out[:, :, t] = (q[:, :, t, None] @ s)[:, :, 0]
    return out * (q.shape[3] ** -0.5 if scale is None else scale), s


def convolved(x, weight, bias=None, *, state=None, activation=None):
    taps = weight.shape[1]
    joined = torch.cat([x.new_zeros(len(x), taps - 1, x.shape[2]) if state is None else state, x], 1).double()
    padded = functional.pad(joined.mT, (1, 0))
    out = functional.conv1d(
        padded, weight.double()[:, None], None if bias is None else bias.double(), groups=len(weight)
    )
    out = out.mT[:, out.shape[2] - x.shape[1] :]
    return functional.silu(out) if activation else out, joined[:, x.shape[1] :]
