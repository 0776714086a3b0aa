"""FlexAttention without a compiler.

Each call runs `score_mod` and `mask_mod` on symbols (`symbol`, `functions`), which gives a `graph` of
element-wise operations. The `operators` carry that as text, and `lowering` turns it and its `derivative`
into the core's instructions.
"""

from eaves.torch._flex.entry import flex_attention

__all__ = ["flex_attention"]
