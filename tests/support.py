"""What the tests of the core package share: inputs, comparisons and fresh interpreters."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import eaves
import reference

# What the oldest torch lacks, and the release that has it.
_TORCH_SINCE = {
    "is_exporting": "2.7",
    "refusal of FlexAttention's gradients on a CPU": "2.7",
    "strict export of block masks": "2.7",
    "tags for the compiler's caches": "2.7",
    "AuxRequest": "2.9",
    "threads to lend": "2.10",
    "today's varlen_attn": "2.12",
    "whole graphs of transformers' models": "2.16",
}


def torch_has(feature):
    return torch.__version__ >= _TORCH_SINCE[feature]


def needs_torch(feature):
    """A mark for a test or a parameter."""
    return pytest.mark.skipif(not torch_has(feature), reason=f"{feature}: from torch {_TORCH_SINCE[feature]}")


def multiplies_floats_in(compute):
    """Whether a prompt in f32 takes these products on this CPU, if they are asked for."""
    x = torch.zeros(1, 512, 64)
    return compute in eaves.compute_types() and eaves.explain(x, x, x, compute=compute).compute == compute


def randn(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def qkv(queries=9, keys=21, *, batch=2, heads=4, kv_heads=2, width=16, value_width=None, dtype=torch.float32):
    return (
        randn(batch, heads, queries, width, seed=1, dtype=dtype),
        randn(batch, kv_heads, keys, width, seed=2, dtype=dtype),
        randn(batch, kv_heads, keys, width if value_width is None else value_width, seed=3, dtype=dtype),
    )


def leaves(*tensors):
    return [tensor.detach().clone().requires_grad_() for tensor in tensors]


def torch_math(*arguments, **options):
    with sdpa_kernel(SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(*arguments, **options)


def rms(actual, expected):
    return (actual.double() - expected.double()).square().mean().sqrt().item()


def assert_close(actual, expected, tolerance=1e-5):
    """The default is some ten roundings of f32 values of order 1 to 10."""
    actual, expected = torch.as_tensor(actual).double(), torch.as_tensor(expected).double()
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, equal_nan=True)


def assert_matches_reference(q, k, v, tolerance=1e-5, **options):
    results = eaves.attention(q, k, v, return_lse=True, **options)
    for actual, expected in zip(results, reference.attention(q, k, v, **options), strict=True):
        assert_close(actual, expected, tolerance)


def run_python(code, *, launcher=(), **environment):
    """Runs code in a new interpreter that can import the test modules, and returns what it prints."""
    roots = [Path(__file__).parent, Path(eaves.__file__).parent.parent]
    result = subprocess.run(
        [*launcher, sys.executable, "-c", textwrap.dedent(code)],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, roots)), **environment},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()
