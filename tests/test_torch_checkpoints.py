"""A reentrant checkpoint whose two passes lie on different sides of a patch."""

import contextlib

import pytest
import torch
from torch.utils.checkpoint import CheckpointFunction, checkpoint

import eaves.torch
from support import assert_close, randn


def attend(x):
    return torch.nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5)


def nested(x):
    return checkpoint(attend, x * 1, use_reentrant=True)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("function", [attend, nested])
@pytest.mark.parametrize("backward", [eaves.torch.patch, contextlib.nullcontext])
@pytest.mark.parametrize("forward", [eaves.torch.patch, contextlib.nullcontext])
def test_the_gradient_has_the_dropout_of_the_forward_pass(forward, backward, function):
    x, stock = randn(1, 2, 16, 8).requires_grad_(), CheckpointFunction.forward
    with forward():
        torch.manual_seed(0)
        (expected,) = torch.autograd.grad(attend(x).sum(), x)
        torch.manual_seed(0)
        loss = checkpoint(function, x, use_reentrant=True).sum()
    with backward():
        loss.backward()
    assert_close(x.grad, expected)
    assert CheckpointFunction.forward is stock
