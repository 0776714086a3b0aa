"""Gradients and dropout."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import eaves
import eaves.torch
import reference
import variants
from eaves._core import drop_in
from support import assert_close, leaves, qkv, randn, rms, run_python


@pytest.mark.parametrize("size", [(1, 300), (70, 33), (131, 259)], ids=str)
@pytest.mark.parametrize("name", variants.NAMES)
def test_gradients_of_every_variant(name, size):
    variants.check_gradients(name, size)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half], ids=str)
def test_sixteen_bit_gradients_are_within_their_rounding(dtype):
    tensors, options = qkv(70, 150, dtype=dtype), variants.variants(70, 150)["all"]
    exact = variants.gradients(reference.attention, [x.double() for x in tensors], options)
    for actual, wanted in zip(variants.gradients(variants.with_lse, tensors, options), exact, strict=True):
        assert rms(actual, wanted) < torch.finfo(dtype).eps * rms(wanted, wanted * 0)


@pytest.mark.parametrize("common", [0.0, 8.0], ids=["centred", "keys with a common part"])
def test_bf16_gradients_are_as_good_as_torchs(common):
    q, k, v, d_out = (randn(1, 4, 301, 64, seed=seed) for seed in range(4))
    tensors = [x.bfloat16() for x in (q, k + common, v, d_out)]

    def gradients(function, dtype):
        inputs = leaves(*(x.to(dtype) for x in tensors[:3]))
        return torch.autograd.grad(function(*inputs, is_causal=True), inputs, tensors[3].to(dtype))

    stock = torch.nn.functional.scaled_dot_product_attention
    ours = gradients(eaves.scaled_dot_product_attention, torch.bfloat16)
    for got, peer, exact in zip(
        ours, gradients(stock, torch.bfloat16), gradients(stock, torch.float64), strict=True
    ):
        assert rms(got, exact) < 2 * rms(peer, exact)


@pytest.mark.parametrize("mask", [None, "causal", "bool", "bias"])
def test_the_drop_ins_fast_path_has_the_gradients_of_attention(mask, monkeypatch):
    monkeypatch.delattr(drop_in, "attend")  # So that only the fast path can serve the call.
    bias = randn(9, 11).requires_grad_()
    given = {"bool": bias > -1, "bias": bias}.get(mask)
    inputs = leaves(*qkv(9, 11))
    short = eaves.scaled_dot_product_attention(
        *inputs, given, is_causal=mask == "causal", scale=0.3, enable_gqa=True
    )
    options = {
        None: {},
        "causal": {"causal": True, "q_offset": 0},
        "bool": {"mask": given},
        "bias": {"bias": given},
    }
    long = eaves.attention(*inputs, scale=0.3, **options[mask])
    assert type(short.grad_fn) is type(long.grad_fn)
    learned = [*inputs, bias] if mask == "bias" else inputs
    assert all(map(torch.equal, *(torch.autograd.grad(out.square().sum(), learned) for out in (short, long))))


@pytest.mark.parametrize("dropout_p", [0.0, 0.3])
def test_gradcheck(dropout_p):
    options = variants.variants(3, 6)["all"] | {"dropout_p": dropout_p, "seed": 2**64 - 1}
    learned = options.pop("bias").nan_to_num(neginf=0).double(), options.pop("sinks").double()
    inputs = leaves(*qkv(3, 6, width=3, dtype=torch.float64), *learned)

    def function(q, k, v, bias, sinks):
        return variants.with_lse(q, k, v, bias=bias, sinks=sinks, **options)

    assert torch.autograd.gradcheck(function, inputs)


def test_gradcheck_of_varlen():
    inputs = leaves(*(randn(7, heads, 3, seed=heads, dtype=torch.float64) for heads in (4, 2, 2)))

    def function(*packed):
        return eaves.attention_varlen(*packed, [0, 2, 2, 7], [0, 1, 3, 7], causal=True, dropout_p=0.2, seed=1)

    assert torch.autograd.gradcheck(function, inputs)


@pytest.mark.parametrize("index", range(3))
def test_one_gradient_alone_equals_it_among_all(index):
    tensors = qkv(40, 70)
    everything = leaves(*tensors)
    eaves.attention(*everything).square().sum().backward()
    tensors[index].requires_grad_()
    eaves.attention(*tensors).square().sum().backward()
    assert torch.equal(tensors[index].grad, everything[index].grad)


def test_a_gradient_through_lse_alone():
    q, k, v = qkv()
    q.requires_grad_()
    results = variants.with_lse(q, k, v), reference.attention(q, k, v)
    assert_close(*(torch.autograd.grad(lse.sum(), q)[0] for _, lse in results))


def test_what_has_no_gradient_says_so():
    q, k, v = qkv()
    learned = q.clone().requires_grad_()
    refused = {
        "out=": ((learned, k, v), {"out": torch.empty_like(q)}),
        "page_table": ((learned, k, v), {"page_table": [[0], [1]], "kv_lens": 3}),
        "fp8": ((learned, k.to(torch.float8_e5m2), v.to(torch.float8_e5m2)), {}),
        "alibi_slopes": ((q, k, v), {"alibi_slopes": torch.ones(4, requires_grad=True)}),
    }
    for message, (tensors, options) in refused.items():
        with pytest.raises(ValueError, match=message):
            eaves.attention(*tensors, **options)
        with torch.no_grad():
            assert eaves.attention(*tensors, **options).isfinite().all()


def test_second_and_forward_derivatives_are_refused():
    q, k, v = leaves(*qkv())
    (gradient,) = torch.autograd.grad(eaves.attention(q, k, v).sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        gradient.sum().backward()
    with torch.no_grad(), forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        eaves.attention(forward_ad.make_dual(q, q), k, v)


def dropout_factors(queries, keys, **options):
    """With equal scores and the identity for values, the output shows what each weight was multiplied by."""
    q, k = torch.zeros(2, 4, queries, 1), torch.zeros(2, 4, keys, 1)
    return eaves.attention(q, k, torch.eye(keys), **options) * keys


@pytest.mark.parametrize("p", [0.1, 0.5, 0.9])
def test_dropout_is_unbiased_and_uncorrelated(p):
    factors = dropout_factors(256, 256, dropout_p=p, seed=3)
    kept = factors != 0
    assert_close(factors[kept], torch.full_like(factors[kept], 1 / (1 - p)), 1e-4)
    noise = (kept.double() - (1 - p)) / (p * (1 - p)) ** 0.5
    other_seed = ((dropout_factors(256, 256, dropout_p=p, seed=4) != 0).double() - (1 - p)) / (
        p * (1 - p)
    ) ** 0.5
    neighbours = [noise.roll(1, axis) for axis in (1, 2, 3)] + [
        noise.roll(16, 3),
        noise.mT.roll(1, 1),
        other_seed,
    ]
    for product in [noise, noise[0] * noise[1], *(noise * neighbour for neighbour in neighbours)]:
        assert product.mean().abs() < 5 / product.numel() ** 0.5
    for axis in (2, 3):
        assert 0.85 < noise.sum(axis).var() / 256 < 1.15


def test_dropping_everything_gives_zeros():
    assert not eaves.attention(*qkv(), dropout_p=1.0).any()


@pytest.mark.parametrize("size", [(1, 150), (70, 150)], ids=str)
def test_forward_and_backward_share_the_dropout_pattern(size):
    dropout = {"dropout_p": 0.25, "seed": 11}
    factors = (dropout_factors(*size, **dropout) != 0).double() / 0.75
    tensors, options = qkv(*size), variants.variants(*size)["all"]
    ours, theirs = options | dropout, options | {"dropout_factors": factors}
    assert_close(eaves.attention(*tensors, **ours), reference.attention(*tensors, **theirs)[0])
    expected = variants.gradients(reference.attention, tensors, theirs)
    for actual, wanted in zip(variants.gradients(variants.with_lse, tensors, ours), expected, strict=True):
        assert_close(actual, wanted, 3e-5)


def test_the_dropout_pattern_is_the_same_on_every_back_end():
    code = """
        import numpy as np, eaves
        q = np.zeros((2, 70, 1), np.float32)
        out = eaves.attention(q, q, np.eye(70, dtype=np.float32), dropout_p=0.5, seed=5)
        print(np.packbits(out != 0).tobytes().hex())
    """
    assert len({run_python(code, EAVES_BACKEND=backend) for backend in eaves.backends()}) == 1


def test_the_default_seed_comes_from_torch_or_the_system():
    def draw(tensors):
        return torch.as_tensor(eaves.scaled_dot_product_attention(*tensors, dropout_p=0.5, enable_gqa=True))

    torch.manual_seed(1)
    first, second = draw(qkv()), draw(qkv())
    torch.manual_seed(1)
    assert torch.equal(draw(leaves(*qkv())), first)
    assert not torch.equal(first, second)
    arrays = [x.numpy() for x in qkv()]
    assert not torch.equal(draw(arrays), draw(arrays))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_repeats_the_dropout(use_reentrant):
    def layer(*tensors):
        return eaves.attention(*tensors, dropout_p=0.4).square()

    plain, recomputed = leaves(*qkv()), leaves(*qkv())
    torch.manual_seed(2)
    layer(*plain).sum().backward()
    torch.manual_seed(2)
    checkpoint(layer, *recomputed, use_reentrant=use_reentrant).sum().backward()
    assert all(torch.equal(a.grad, b.grad) for a, b in zip(plain, recomputed, strict=True))


class Dropping(torch.nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend = attend

    def forward(self, q, k, *values):
        return [self.attend(q, k, v, dropout_p=0.5) for v in values]


def with_own_seed(*tensors, **options):
    return eaves.attention(*tensors, seed=torch.randint(1 << 40, ()), **options)


ATTEND = {
    "direct": eaves.scaled_dot_product_attention,
    "exported": eaves.attention,
    "own seed": with_own_seed,
    "patched": torch.nn.functional.scaled_dot_product_attention,
}


@pytest.mark.parametrize(
    ("way", "budget"),
    [
        ("direct", 0.9),
        ("direct", 0.0),
        ("exported", 0.1),
        ("own seed", 0.1),
        ("patched", 0.1),
        ("patched", 0.0),
    ],
)
def test_a_compiled_backward_pass_does_not_draw_the_seed_again(way, budget):
    # With the identity for values, a result is the weights that dropout kept.
    q, k, *values = leaves(randn(2, 16, 4), randn(2, 16, 4, seed=1), *torch.eye(16).expand(2, 2, 16, 16))
    d_out, layers = randn(2, 16, 16, seed=2), Dropping(ATTEND[way])
    if way == "exported":
        layers = torch.export.export(layers, (q, k, *values), strict=False).module()
    torch.compiler.reset()
    with torch._functorch.config.patch(activation_memory_budget=budget), eaves.torch.patch() as patch:
        outs = torch.compile(layers, fullgraph=True, backend="aot_eager_decomp_partition")(q, k, *values)
        torch.autograd.backward(outs, [d_out, d_out])
    assert set(patch.calls) == ({eaves.torch.Route("eaves")} if way == "patched" else set())
    assert not torch.equal(*outs)
    for out, v in zip(outs, values, strict=True):
        assert_close(v.grad, out.mT @ d_out)


def test_a_seed_that_backward_would_draw_again_is_refused():
    def with_given_seed(q, k, v, seed):
        noise = torch.rand(())
        return eaves.attention(q, k, v, dropout_p=0.5, seed=seed + 1), noise

    q, k, v = leaves(randn(2, 16, 4), randn(2, 16, 4, seed=1), torch.eye(16).expand(2, 16, 16))
    options = {"fullgraph": True, "backend": "aot_eager_decomp_partition"}
    torch.compiler.reset()
    with torch._functorch.config.patch(activation_memory_budget=0.0):
        with pytest.raises(RuntimeError, match="would draw this seed again"):
            torch.compile(with_own_seed, **options)(q, k, v, dropout_p=0.5)
        out, _ = torch.compile(with_given_seed, **options)(q, k, v, torch.tensor(3))
        out.sum().backward()
    assert_close(v.grad, out.mT @ torch.ones_like(out))


def test_a_gradient_shared_by_more_items_than_one_task_takes():
    q, k, v = qkv(2, 3, batch=500, heads=1, kv_heads=1, width=256, dtype=torch.float64)
    ours, exact = leaves(q, k[:1], v[:1]), leaves(q, k[:1], v[:1])
    eaves.attention(*ours).square().sum().backward()
    reference.attention(exact[0], *(x.expand(500, -1, -1, -1) for x in exact[1:]))[
        0
    ].square().sum().backward()
    for got, want in zip(ours, exact, strict=True):
        assert_close(got.grad, want.grad, 1e-10)


def test_a_second_derivative_of_batched_gradients_is_refused():
    (x,) = leaves(randn(1, 2, 3, 4))
    jacobian = torch.autograd.functional.jacobian(
        lambda q: eaves.attention(q, q, q), x, vectorize=True, create_graph=True
    )
    with pytest.raises(NotImplementedError, match="second derivative"):
        (jacobian.square().sum() + x.sum()).backward()
