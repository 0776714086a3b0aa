"""FlexAttention inside `torch.compile`.

Dynamo cannot run a function on our symbols. But for torch's own higher-order operator it turns each
function into a graph, and guards what that captures. So a compiled call goes to that operator with a mark
among its kernel options. When the operator is called with the mark, eaves traces those graphs, and its own
operator is recorded instead.
"""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch._higher_order_ops.flex_attention import flex_attention as _operator
from torch.nn.attention import flex_attention as _stock
from torch.utils.checkpoint import _StopRecomputationError

from eaves.torch._flex import tracing
from eaves.torch._flex.tracing import Mod
from eaves.torch._report import Route, count
from eaves.torch._routing import reason_in_context

_MARK = "EAVES"
_stock_call: Any = type(_operator).__call__


def attend(
    inputs: Sequence[Tensor],
    score_mod: Mod | None,
    block_mask: Any,
    scale: float | None,
    fallback: dict[str, Any] | None,
) -> Any:
    """`tracing.attend`, for dynamo to trace."""
    query, key, value = inputs
    blocks = _stock._create_empty_block_mask(query, key) if block_mask is None else block_mask
    mark = {
        "size": () if block_mask is None else tuple(blocks.BLOCK_SIZE),
        "may_decline": fallback is not None,
    }
    return _operator(
        query,
        key,
        value,
        _stock._identity if score_mod is None else score_mod,
        blocks.as_tuple(),
        scale,  # type: ignore[arg-type]
        {**(fallback or {}), _MARK: mark},
    )


def _call(self: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 9:
        return _stock_call(self, *args, **kwargs)
    *inputs, score_mod, blocks, scale, options, score_captures, mask_captures = args
    if _MARK not in options:
        return _stock_call(self, *args, **kwargs)
    options = dict(options)
    mark = options.pop(_MARK)

    def serve() -> Any:
        return tracing.attend(
            inputs,
            lambda *arguments: score_mod(*arguments, *score_captures),
            (lambda *arguments: blocks[-1](*arguments, *mask_captures)) if mark["size"] else None,
            blocks[2:6] if mark["size"] else (),
            mark["size"],
            scale,
        )

    def decline() -> Any:
        _stock._validate_device(*inputs)  # It refuses gradients, on which a compiler would fail only later.
        factor = 1 / math.sqrt(inputs[0].shape[-1]) if scale is None else scale
        out, *rows = _stock_call(
            self, *inputs, score_mod, blocks, factor, options, score_captures, mask_captures
        )
        return out, *(x * math.log(2) for x in rows)  # The operator's are in base 2.

    return route(inputs, serve, decline) if mark["may_decline"] else serve()


def route(inputs: Sequence[Tensor], serve: Mod, decline: Mod) -> Any:
    """Serves a call under a patch if eaves can, and counts it. If neither can, the error is ours."""
    # torch has no backward pass on a CPU, so it could not take over in a checkpoint.
    if why := reason_in_context(inputs, in_checkpoints=True):
        count(Route("torch", why))
        try:
            return decline()
        except NotImplementedError as error:
            if not inputs[0].is_cpu:
                raise
            raise NotImplementedError(
                f"eaves leaves this call to torch ({why}), and then: {error}"
            ) from error
    try:
        results = serve()
    except (IndexError, MemoryError, _StopRecomputationError):  # The last is how a checkpoint ends early.
        raise
    except Exception as ours:  # A user's function may fail in any way on a stand-in.
        count(Route("torch", f"eaves refuses it: {ours}"))
        try:
            return decline()
        except Exception as theirs:
            raise ours from theirs
    count(Route("eaves"))
    return results


type(_operator).__call__ = _call  # type: ignore[method-assign]
