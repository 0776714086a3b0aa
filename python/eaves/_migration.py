"""The private modules that pickles of earlier releases name, and where their contents are now.

To open `eaves._cache.KVCache`, pickle imports `eaves` and then finds `eaves._cache` in `sys.modules`.
Today's pickles name only public objects, so this table does not grow.
"""

import sys

from eaves._core import attention, blocks, cache, drop_in, linear, plan

sys.modules.update(
    {
        "eaves._attention": attention,
        "eaves._cache": cache,
        "eaves._drop_in": drop_in,
        "eaves._linear": linear,
        "eaves._plan": plan,
        "eaves._quantized": blocks,
    }
)
