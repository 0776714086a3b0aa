"""The fast path of nn.MultiheadAttention and nn.TransformerEncoder under the patch, against stock torch."""

import pytest
import torch
from torch import nn

import eaves.torch
from eaves.torch import Route
from support import assert_close, randn

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
B, L, E, H = 3, 37, 32, 4
PADDING = torch.arange(L) >= torch.tensor([[L], [20], [1]])
LATER = torch.ones(L, L, dtype=torch.bool).triu(1)
MASKS = {
    "none": (None, None),
    "padding": (None, PADDING),
    "padding first": (None, PADDING.flip(1)),
    "a text of padding": (None, torch.arange(L) >= torch.tensor([[L], [20], [0]])),
    "causal": (LATER, None),
    "causal floats": (torch.zeros(L, L).masked_fill(LATER, -torch.inf), None),
    "both, with empty rows": (LATER, PADDING.flip(1)),
    "for each head": (randn(B * H, L, L) > 1, None),
}


def compared(run, mode=torch.no_grad, tolerance=1e-5):
    with mode():
        expected = run()
        with eaves.torch.patch() as patch:
            actual = run()
    assert (actual.dtype, actual.is_nested) == (expected.dtype, expected.is_nested)
    actual, expected = (x.to_padded_tensor(0) if x.is_nested else x for x in (actual, expected))
    assert actual.stride() == expected.stride()
    assert_close(actual, expected, tolerance)
    return actual, patch.calls


def encoder(**options):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(E, H, 48, batch_first=True, **options)
    nn.init.normal_(layer.self_attn.in_proj_bias)
    nn.init.normal_(layer.self_attn.out_proj.bias)
    return nn.TransformerEncoder(layer, 2).eval()


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("masks", [name for name in MASKS if "empty rows" not in name])
def test_the_encoder(masks, norm_first):
    model, x = encoder(norm_first=norm_first), randn(B, L, E)
    out, calls = compared(lambda: model(x, *MASKS[masks]))
    assert calls == {Route("eaves"): 2}
    if masks == "padding" and not norm_first:
        assert not out[PADDING].any()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("masks", MASKS)
def test_the_layer(masks, mode):
    layer, x, (mask, padding) = encoder().layers[0].self_attn, randn(B, L, E), MASKS[masks]
    _, calls = compared(lambda: layer(x, x, x, padding, need_weights=False, attn_mask=mask)[0], mode)
    assert calls == {Route("eaves"): 1}


def test_nan_from_an_empty_row_stays_out_of_the_real_tokens():
    """In the next layer, torch spreads it from the hidden keys to every token."""
    model, x = encoder(), randn(B, L, E)
    with torch.no_grad():
        expected = model(x[1:2, -20:], LATER[:20, :20])
        with eaves.torch.patch():
            assert_close(model(x, LATER, PADDING.flip(1))[1:2, -20:], expected)


def test_nested_inputs_and_bf16():
    layer, x = encoder().layers[0].self_attn, torch.nested.nested_tensor([randn(n, E) for n in (5, 0, 30)])
    assert compared(lambda: layer(x, x, x, need_weights=False)[0])[1] == {Route("eaves"): 1}
    layer, x = layer.bfloat16(), randn(L, B, E, dtype=torch.bfloat16).transpose(0, 1)
    _, calls = compared(lambda: layer(x, x, x, PADDING, need_weights=False)[0], tolerance=2**-6)
    assert calls == {Route("eaves"): 1}


def test_weights_come_from_torch():
    layer, x = encoder().layers[0].self_attn, randn(B, L, E)
    _, calls = compared(lambda: layer(x, x, x)[1], tolerance=0)
    assert calls == {Route("torch", "nn.MultiheadAttention returns its weights; pass need_weights=False"): 1}


def test_torch_raises_the_errors():
    layer, x = encoder().layers[0].self_attn, randn(B, L, E + 1)
    with torch.no_grad(), eaves.torch.patch(), pytest.raises(RuntimeError, match="embed_dim"):
        layer(x, x, x, need_weights=False)
