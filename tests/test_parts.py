"""f32 in bf16 parts against torch's own f32, on a matrix unit if there is one and on its model."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch

import eaves
import reference
from support import multiplies_floats_in, randn, rms

KEYS = 384


def hard_inputs(kind, width):
    q, k, v = randn(3, 1, 2, KEYS, width)
    if kind == "shared offsets":
        q, k, v = q + 3, k + 100, v + 1000
    elif kind == "rising maximum":
        q[..., 0], k[..., 0] = 4, torch.arange(KEYS) / 2
    elif kind == "outlier channels":
        for tensor, channels in ((q, [3, 40]), (k, [3, 17]), (v, [5, 60])):
            tensor[..., channels] *= 30
    elif kind == "near the largest":
        q, k, v = q * 1e-30, k * 1e30, v * 1e35  # a smaller q, scaled, would be denormal
    elif kind == "near the smallest":
        q, k, v = q * 1e15, k * 1e-15, (v.abs() + 1) * 1e-36
    return q, k, v


@pytest.fixture(scope="module")
def model():
    """As `make test` has built it."""
    command = ["cargo", "build", "--workspace", "--examples", "--message-format=json"]
    messages = subprocess.run(command, cwd=Path(__file__).parent, stdout=subprocess.PIPE, check=True).stdout
    programs = (json.loads(line).get("executable") or "" for line in messages.splitlines())
    return next(program for program in programs if Path(program).stem == "through_pipes")


@pytest.fixture(params=["model", "unit"])
def attend(request):
    if request.param == "unit":
        if not multiplies_floats_in("bf16x3"):
            pytest.skip("this CPU has no matrix unit")
        return lambda tensors, compute: eaves.attention(*tensors, compute=compute)
    program = request.getfixturevalue("model")

    def on_model(tensors, compute):
        shape, variables = tensors[0].shape, {"EAVES_KERNEL": f"model-{compute}", "EAVES_BACKEND": ""}
        data, command = torch.stack(tensors).numpy().tobytes(), [program, *map(str, shape)]
        out = subprocess.check_output(command, input=data, env=os.environ | variables)
        return torch.frombuffer(bytearray(out), dtype=torch.float32).view(shape)

    return on_model


@pytest.mark.parametrize("width", [64, 128])
@pytest.mark.parametrize(
    "kind",
    [
        "normal",
        "shared offsets",
        "rising maximum",
        "outlier channels",
        "near the largest",
        "near the smallest",
    ],
)
def test_three_parts_have_at_most_twice_the_error_of_torch(attend, kind, width):
    tensors = hard_inputs(kind, width)
    exact, _ = reference.attention(*tensors)
    theirs = torch.nn.functional.scaled_dot_product_attention(*tensors)
    assert 0 < rms(attend(tensors, "bf16x3"), exact) <= 2 * rms(theirs, exact)


def test_so_do_wide_keys_with_large_scores(attend):
    q, k, v = randn(3, 1, 1, 128, 1024)
    exact, _ = reference.attention(q * 8, k, v)
    theirs = torch.nn.functional.scaled_dot_product_attention(q * 8, k, v)
    assert rms(attend((q * 8, k, v), "bf16x3"), exact) <= 2 * rms(theirs, exact)


@pytest.mark.parametrize("kind", ["normal", "rising maximum", "outlier channels"])
def test_two_parts_add_little_to_the_rounding_of_an_f16_output(attend, kind):
    tensors = [x.half().float() for x in hard_inputs(kind, 128)]
    exact, _ = reference.attention(*tensors)
    assert (
        rms(attend(tensors, "bf16x3"), exact)
        < rms(attend(tensors, "bf16x2"), exact)
        < rms(exact.half(), exact) / 2
    )


@pytest.mark.parametrize(("compute", "otherwise"), [("bf16x2", "f32"), ("bf16x3", "f32"), ("int8", "int16")])
def test_one_query_takes_what_these_products_fall_back_on(compute, otherwise):
    q, kv = randn(1, 1, 64), eaves.quantize(randn(1, 300, 64), "q8_0")
    assert eaves.explain(q, kv, kv, compute=compute) == eaves.explain(q, kv, kv, compute=otherwise)
    assert torch.equal(*(eaves.attention(q, kv, kv, compute=name) for name in (compute, otherwise)))
