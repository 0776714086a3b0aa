"""`eaves.torch.patch()`: what reaches eaves, what stays with torch, and undoing it."""

import threading

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as imported_earlier
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

import eaves.torch
import reference
from eaves.torch import Route, _kernels, _routing
from support import torch_has

SERVED = Route("eaves")


@pytest.fixture
def qkv():
    torch.manual_seed(0)
    return torch.randn(2, 4, 5, 8), torch.randn(2, 4, 7, 8), torch.randn(2, 4, 7, 8)


def expected(*inputs, **options):
    return reference.attention(*inputs, **options)[0].float()


def runs_on_eaves(function=imported_earlier):
    """Tells the kernels apart by behaviour: torch lets the NaN of a masked value through."""
    q, k, v = torch.ones(3, 1, 1, 4, 8).unbind()
    v[..., 3, :] = torch.nan
    return bool(function(q, k, v, (torch.arange(4) < 3).expand(4, 4)).isfinite().all())


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_names_imported_earlier_reach_eaves_until_the_block_ends(mode):
    with mode():
        with eaves.torch.patch() as patch:
            assert runs_on_eaves()
        assert not runs_on_eaves()
    assert patch.calls == {SERVED: 1}


def cache_tag():
    return torch.compiler.config.cache_key_tag if torch_has("tags for the compiler's caches") else None


def test_patches_end_in_any_order_and_count_for_themselves():
    tag = cache_tag()
    first = eaves.torch.patch()
    assert runs_on_eaves()
    second = eaves.torch.patch()
    first.undo()
    first.undo()
    assert runs_on_eaves()
    assert runs_on_eaves()
    second.undo()
    assert not runs_on_eaves()
    assert (first.calls[SERVED], second.calls[SERVED]) == (1, 2)
    assert cache_tag() == tag


def test_an_exception_undoes_the_patch(qkv):
    q, k, v = qkv
    with pytest.raises(RuntimeError), eaves.torch.patch():
        F.scaled_dot_product_attention(q, k, v[:, :, :6])
    assert not runs_on_eaves()


def test_other_threads_are_patched():
    seen = []
    with eaves.torch.patch():
        thread = threading.Thread(target=lambda: seen.append(runs_on_eaves()))
        thread.start()
        thread.join()
    assert seen == [True]


def test_arguments_and_gradients_pass_through(qkv):
    q, k, v = (x.requires_grad_() for x in qkv)
    with eaves.torch.patch() as patch:
        out = F.scaled_dot_product_attention(
            q, k[:, :2], v[:, :2], is_causal=True, scale=0.7, enable_gqa=True
        )
    want = expected(q, k[:, :2], v[:, :2], causal=True, q_offset=0, scale=0.7)
    assert patch.calls == {SERVED: 1}
    assert_close(out, want)
    assert_close(torch.autograd.grad(out.square().sum(), qkv), torch.autograd.grad(want.square().sum(), qkv))


def test_causal_lower_right_keeps_its_meaning(qkv):
    with eaves.torch.patch() as patch:
        out = imported_earlier(*qkv, causal_lower_right(5, 7))
    assert patch.calls == {SERVED: 1}
    assert_close(out, expected(*qkv, causal=True))


def test_autocast(qkv):
    with eaves.torch.patch() as patch, torch.autocast("cpu", torch.bfloat16):
        out = F.scaled_dot_product_attention(*qkv)
    assert patch.calls == {SERVED: 1}
    assert_close(out, expected(*(x.bfloat16() for x in qkv)).bfloat16(), atol=1e-2, rtol=1.6e-2)


def on_meta(q, k, v):
    return torch.tensor(F.scaled_dot_product_attention(q.to("meta"), k.to("meta"), v.to("meta")).shape)


def nested(*inputs):
    ragged = (torch.nested.nested_tensor([x[0], x[1, :, :3]]) for x in inputs)
    return F.scaled_dot_product_attention(*ragged).to_padded_tensor(0)


def transformed(q, k, v):
    return torch.func.grad(lambda q: F.scaled_dot_product_attention(q, k, v).sum())(q)


def forward_mode(q, k, v):
    with forward_ad.dual_level():
        out = F.scaled_dot_product_attention(forward_ad.make_dual(q[0, 0], q[0, 1]), k[0, 0], v[0, 0])
        return forward_ad.unpack_dual(out).tangent


def math_only(*inputs):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(*inputs)


def subclassed(*inputs):
    return F.scaled_dot_product_attention(*(TwoTensor(x, x) for x in inputs)).a


def counted(*inputs):
    with FlopCounterMode(display=False):
        return F.scaled_dot_product_attention(*inputs)


def without_keys(q, k, v):
    return F.scaled_dot_product_attention(q[:1], k[:, :, :0], v[:, :, :0])


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(
    ("call", "why"),
    [
        (on_meta, "device meta"),
        (nested, "nested tensor"),
        (transformed, "function transform"),
        (forward_mode, "forward-mode differentiation"),
        (math_only, "sdpa_kernel excludes fused attention"),
        (subclassed, "tensor subclass"),
        (counted, "dispatch mode, as in torch.export or FlopCounterMode"),
        (without_keys, "empty input"),
    ],
)
def test_what_eaves_does_not_serve_goes_to_torch(qkv, call, why):
    stock = call(*qkv)
    with eaves.torch.patch() as patch:
        assert torch.equal(call(*qkv), stock)
    assert patch.calls == {Route("torch", why): 1}
    assert patch.report().split() == ["1", "torch", *why.split()]


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap(qkv):
    with eaves.torch.patch():
        assert_close(torch.vmap(F.scaled_dot_product_attention)(*qkv), expected(*qkv))


def test_f64_prefill_stays_with_torch():
    x = torch.randn(1, 2, 64, 8, dtype=torch.float64)
    with eaves.torch.patch() as patch:
        F.scaled_dot_product_attention(x, x, x)
        F.scaled_dot_product_attention(x[:, :, :1], x, x)
    assert patch.calls == {Route("torch", "f64"): 1, SERVED: 1}


def test_amx_keeps_bf16_prefill_only(monkeypatch):
    monkeypatch.setattr(_routing, "_ONLY_TORCH_HAS_AMX", True)
    x = torch.randn(1, 2, 32, 8)
    with eaves.torch.patch() as patch:
        F.scaled_dot_product_attention(x.bfloat16(), x.bfloat16(), x.bfloat16())
        F.scaled_dot_product_attention(x[:, :, :1].bfloat16(), x.bfloat16(), x.bfloat16())
        F.scaled_dot_product_attention(x, x, x)
    assert patch.calls == {Route("torch", "bf16 prefill on a CPU with AMX"): 1, SERVED: 2}


def test_the_report_names_a_graph_compiled_before_the_patch(qkv):
    torch.compiler.reset()
    compiled = torch.compile(lambda *inputs: imported_earlier(*inputs), backend="aot_eager")
    stock = compiled(*qkv)
    with eaves.torch.patch() as patch:
        assert torch.equal(compiled(*qkv), stock)
    assert "compiled before the patch" in patch.report()


def test_a_report_of_no_calls_says_what_the_patch_cannot_see():
    x = torch.randn(5, 2, 16)
    with eaves.torch.patch() as patch:
        torch.nn.MultiheadAttention(16, 2)(x, x, x)
    assert patch.report().startswith("no calls")
    assert "need_weights=False" in patch.report()


def test_a_patch_that_cannot_start_leaves_no_kernel_behind(monkeypatch):
    monkeypatch.setattr(_kernels, "_tell_compiler", lambda patched: 1 / 0)
    with pytest.raises(ZeroDivisionError) as caught:
        eaves.torch.patch()
    assert caught.traceback and not runs_on_eaves()


def test_multihead_attention_without_its_fast_path():
    torch.manual_seed(0)
    layer, x = torch.nn.MultiheadAttention(16, 2, batch_first=True).eval(), torch.randn(2, 5, 16)
    with torch.no_grad():
        stock = layer(x, x, x)[0]
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            with eaves.torch.patch() as patch:
                out = layer(x, x, x, need_weights=False)[0]
        finally:
            torch.backends.mha.set_fastpath_enabled(True)
    assert patch.calls == {SERVED: 1}
    assert_close(out, stock)


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_training(qkv, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(
        lambda *inputs: imported_earlier(*inputs) * 2, backend="aot_eager", fullgraph=True, dynamic=dynamic
    )
    inputs = [x.requires_grad_() for x in qkv]
    with eaves.torch.patch():
        out = compiled(*inputs)
        assert runs_on_eaves(compiled)
    want = expected(*inputs) * 2
    assert_close(out, want)
    assert_close(torch.autograd.grad(out.sum(), inputs), torch.autograd.grad(want.sum(), inputs))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_compile_caches_keep_patched_and_stock_graphs_apart(mode):
    def compiled_afresh():
        torch.compiler.reset()
        return torch.compile(lambda *inputs: imported_earlier(*inputs), fullgraph=True)

    with mode():
        assert not runs_on_eaves(compiled_afresh())
        with eaves.torch.patch():
            assert runs_on_eaves(compiled_afresh())
        assert not runs_on_eaves(compiled_afresh())


def test_an_exported_program_follows_the_patch():
    class Attention(torch.nn.Module):
        def forward(self, q, k, v, mask):
            return F.scaled_dot_product_attention(q, k, v, mask)

    example = (*(torch.randn(1, 1, 4, 8) for _ in range(3)), torch.ones(4, 4, dtype=torch.bool))
    with eaves.torch.patch():
        program = torch.export.export(Attention(), example).module()
        assert runs_on_eaves(program)
    assert not runs_on_eaves(program)
