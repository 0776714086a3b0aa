"""All that the core and the native module call in this layer. Importing it registers the operators."""

from eaves._torch.autograd import record
from eaves._torch.block_operators import dequantize, quantize
from eaves._torch.context import autocast, autocast_inputs, differentiated
from eaves._torch.dispatch import attention, merge
from eaves._torch.linear_operators import causal_conv1d, gated_delta_rule
from eaves._torch.seeds import draw_seed

__all__ = [
    "attention",
    "autocast",
    "autocast_inputs",
    "causal_conv1d",
    "dequantize",
    "differentiated",
    "draw_seed",
    "gated_delta_rule",
    "merge",
    "quantize",
    "record",
]
