"""FlexAttention without a compiler.

Each call runs `score_mod` and `mask_mod` on stand-ins (`symbol`). torch tells the type and shape of each
result (`samples`), and `functions` and `formulas` its meaning, as a `graph` of operations on single numbers.
The `operators` carry that as text (`call`). `lowering` then fits it to the sizes and the captured tensors
(`ranges`, `simplify`), and turns it and its `derivative` into the core's `instructions`.
"""

from eaves.torch._flex.entry import flex_attention

__all__ = ["flex_attention"]
