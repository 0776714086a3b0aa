"""torch.compile, torch.export, autocast and torch's other ways of intercepting a call."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import eaves
import eaves.torch
import variants
from eaves._torch import operators
from support import assert_close, leaves, needs_torch, qkv, randn, run_python, torch_math


def transposed(tensors):
    return [x.transpose(1, 2).contiguous().transpose(1, 2) for x in tensors]


def drop_in(q, k, v):
    return eaves.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


def operands(tensors, **options):
    return tuple(operators.pack(dict(zip("qkv", tensors, strict=True)) | options))


OPERANDS = {
    "all options": lambda: operands(
        leaves(*transposed(qkv(value_width=5))), **variants.variants(9, 21)["all"]
    ),
    "broadcast": lambda: operands(leaves(randn(3, 4), randn(2, 1, 5, 4), randn(5, 6)), dropout_p=0.5, seed=1),
    "varlen": lambda: operands(leaves(*randn(3, 7, 2, 4)), cu_seqlens_q=[0, 2, 7], cu_seqlens_k=[0, 4, 7]),
    "paged": lambda: operands(qkv(), page_table=[[1, 0], [0, 1]], kv_lens=30, out_dtype=torch.half),
}


@pytest.mark.parametrize("name", OPERANDS)
def test_opcheck(name):
    checks = ["test_schema", "test_autograd_registration", "test_faketensor"]
    checks += ["test_aot_dispatch_dynamic"] * (name == "varlen")
    results = torch.library.opcheck(operators.attention, OPERANDS[name](), test_utils=checks)
    assert set(results.values()) == {"SUCCESS"}


def test_opcheck_of_the_backward_operator():
    inputs = operands(transposed(qkv()), **variants.variants(9, 21)["all"])
    out, lse, stats = operators.attention(*inputs)
    arguments = (out * 2, lse * 2, out, stats, 0b11101, *inputs)
    assert set(torch.library.opcheck(operators.attention_backward, arguments).values()) == {"SUCCESS"}


def test_one_compiled_graph_serves_every_length():
    function = compiled(drop_in, dynamic=True)
    for stance, size in [("default", (9, 21)), ("fail_on_recompile", (33, 50))]:
        ours, eager = leaves(*transposed(qkv(*size))), leaves(*qkv(*size))
        with torch.compiler.set_stance(stance):
            out = function(*ours)
        assert torch.equal(out, drop_in(*eager))
        gradients = torch.autograd.grad(out.sum(), ours), torch.autograd.grad(drop_in(*eager).sum(), eager)
        assert all(map(torch.equal, *gradients))


def test_the_first_call_on_tensors_may_be_a_compiled_one():
    code = """
        import sys, torch, eaves

        def step(x):
            x, _ = eaves.causal_conv1d(x, x[0].mT)
            blocks = eaves.quantize(x, "q8_0")
            return eaves.scaled_dot_product_attention(x, x, eaves.attention(x, blocks, blocks), None, 1e-9)

        x = torch.linspace(-1, 1, 64).view(1, 2, 32)
        assert "eaves._torch" not in sys.modules
        print(torch.equal(torch.compile(step, fullgraph=True, backend="eager")(x), step(x)))
    """
    assert run_python(code) == "True"


def test_every_option_compiles():
    tensors, options = qkv(), variants.variants(9, 21)["all"] | {"dropout_p": 0.2, "seed": 7}
    expected = variants.gradients(variants.with_lse, tensors, options)
    assert all(map(torch.equal, variants.gradients(compiled(variants.with_lse), tensors, options), expected))


def test_a_compiled_graph_draws_new_dropout_and_writes_out():
    function = compiled(lambda q, k, v, out: eaves.attention(q, k, v, dropout_p=0.5, out=out))
    first, second = torch.zeros(2, 2, 4, 9, 16)
    function(*qkv(), first.clone())
    assert function(*qkv(), first) is first
    function(*qkv(), second)
    assert first.any()
    assert not torch.equal(first, second)


class Layer(torch.nn.Module):
    def forward(self, q, k, v):
        return drop_in(q, k, v)


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    queries, keys = torch.export.Dim("queries", min=2), torch.export.Dim("keys", min=2)
    shapes = [{2: queries}, {2: keys}, {2: keys}]
    program = torch.export.export(Layer(), qkv(), dynamic_shapes=shapes, strict=strict)
    assert torch.ops.eaves.attention.default in [node.target for node in program.graph.nodes]
    assert torch.equal(program.module()(*qkv(40, 33)), drop_in(*qkv(40, 33)))


class Selected(torch.nn.Module):
    def forward(self, x, keep):
        x = x[keep].transpose(0, 1)
        return eaves.scaled_dot_product_attention(x, x, x)


def test_export_of_sizes_that_depend_on_data():
    x = randn(9, 2, 4)
    program = torch.export.export(Selected(), (x, x[:, 0, 0] > 0)).module()
    for count in (1, 2, 9):
        kept = x[:count].transpose(0, 1)
        assert_close(program(x, torch.arange(9) < count), torch_math(kept, kept, kept))


def test_flops_are_counted_as_for_torchs_fused_kernel():
    q, k, v = leaves(*qkv(value_width=5))
    scores = 2 * 4 * 9 * 21
    with FlopCounterMode(display=False) as counter:
        out = drop_in(q, k, v)
        assert counter.get_total_flops() == 2 * scores * (16 + 5)
        out.sum().backward()
    assert counter.get_total_flops() == 2 * scores * (4 * 16 + 3 * 5)
    with FlopCounterMode(display=False) as counter:
        eaves.attention_varlen(*randn(3, 7, 2, 4), [0, 2, 7], [0, 4, 7])
    assert counter.get_total_flops() == 2 * 2 * (2 * 4 + 5 * 3) * (4 + 4)


def merged(outs, lses, sinks):
    return eaves.merge(outs.unbind(), lses.unbind(), sinks=sinks)


def parts(*rows):
    heads = rows[-2] if len(rows) > 1 else 1
    return randn(3, *rows, 2).double(), randn(3, *rows, seed=1).double(), randn(heads, seed=2).double()


@pytest.mark.parametrize("rows", [(2, 2, 3), (3,)], ids=str)
def test_merge_has_first_and_second_derivatives(rows):
    inputs = leaves(*parts(*rows))
    assert torch.autograd.gradcheck(merged, inputs)
    assert torch.autograd.gradgradcheck(merged, inputs, fast_mode=True)


def test_a_part_that_saw_no_key_reaches_no_gradient():
    outs, lses, _ = parts(2, 3)
    outs[0], lses[0], lses[:, :, 0] = torch.nan, -torch.inf, -torch.inf
    outs, lses = leaves(outs, lses)
    gradients = torch.autograd.grad(merged(outs, lses, None)[0].square().sum(), (outs, lses))
    exact = (lses[1:, :, 1:].softmax(0)[..., None] * outs[1:, :, 1:]).sum(0)
    for actual, wanted in zip(
        gradients, torch.autograd.grad(exact.square().sum(), (outs, lses)), strict=True
    ):
        assert_close(actual, wanted, 1e-12)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("low", [torch.finfo(torch.float32).min, -1e9])
def test_merge_refuses_lses_that_have_lost_their_sums(low):
    # One part has three keys and the other one, which their equal lses do not tell.
    outs, lses = torch.tensor([[[[1.0]]], [[[5.0]]]]), torch.full((2, 1, 1), low)

    def batched(outs, lses, sinks):
        return torch.vmap(merged, in_dims=(0, 0, None))(outs[None], lses[None], sinks)

    for function in (merged, compiled(merged), batched, compiled(batched)):
        for tracked in (outs, outs.clone().requires_grad_()):
            with pytest.raises((ValueError, RuntimeError), match="too coarse to weigh the parts"):
                function(tracked, lses, None)
            beside_a_visible_part = torch.stack([lses[0], lses[1] * 0])
            assert function(tracked, beside_a_visible_part, None)[0].item() == 5
            assert function(tracked, lses, torch.zeros(1))[0].item() == 0


@needs_torch("is_exporting")
def test_an_exported_merge_holds_only_torchs_operators():
    class Merging(torch.nn.Module):
        def forward(self, outs, lses):
            return merged(outs, lses, None)

    inputs = torch.ones(2, 1, 3, 4), torch.zeros(2, 1, 3)
    assert "ops.eaves" not in torch.export.export(Merging(), inputs, strict=False).graph_module.code


def test_a_differentiated_merge_takes_meta_tensors_and_narrow_lses():
    outs, lses = torch.ones(2, 1, 3, 4, requires_grad=True), torch.full((2, 1, 3), 20.0)
    assert merged(outs.to("meta"), lses.to("meta"), None)[0].shape == (1, 3, 4)
    assert merged(outs, lses.bfloat16(), None)[0].eq(1).all()


def test_a_check_among_inductors_threads_raises_and_does_not_abort():
    outs, lses = torch.ones(2, 8, 2048, 16), torch.zeros(2, 8, 2048)
    function = torch.compile(merged, fullgraph=True)
    assert function(outs, lses, None)[0].eq(1).all()
    lses[:, 3, 5] = -1e9
    with pytest.raises(RuntimeError, match="too coarse"):
        function(outs, lses, None)


def test_a_recorded_merge_agrees_with_a_plain_one():
    def loss(*inputs, function=merged):
        return sum(x.square().sum() for x in function(*inputs))

    inputs = leaves(*parts(2, 2, 3))
    with torch.no_grad():
        plain = merged(*inputs)
    for function in (merged, compiled(merged, dynamic=True)):
        torch.testing.assert_close(function(*inputs), plain)
    expected = torch.autograd.grad(loss(*inputs), inputs)
    torch.testing.assert_close(torch.autograd.grad(loss(*inputs, function=function), inputs), expected)
    mapped = torch.vmap(torch.func.grad(loss, (0, 1, 2)))(*(x[None] for x in inputs))
    torch.testing.assert_close([x[0] for x in mapped], list(expected))
    inputs = [x.detach() for x in inputs]
    torch.testing.assert_close(compiled(torch.func.grad(loss, (0, 1, 2)))(*inputs), expected)


def test_a_tracer_of_real_tensors_records_the_call():
    q, k, v = qkv()
    assert torch.equal(make_fx(drop_in)(q, k, v)(-q, k, v), drop_in(-q, k, v))


@pytest.mark.parametrize("function", [drop_in, eaves.attention], ids=["drop-in", "attention"])
def test_autocast(function):
    q, k, v = qkv()
    expected = function(q.bfloat16(), k.bfloat16(), v.bfloat16())
    with torch.autocast("cpu"):
        assert torch.equal(function(q, k, v.bfloat16()), expected)
        assert function(*qkv(dtype=torch.float64)).dtype == torch.float64
        out = compiled(function)(q.requires_grad_(), k, v)
    assert torch.equal(out, expected)
    assert torch.autograd.grad(out.sum(), q)[0].dtype == torch.float32


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_per_sample_gradients_with_torch_func():
    def per_sample(function):
        return torch.vmap(torch.func.grad(lambda *tensors: function(*tensors).square().sum()))(
            *qkv(kv_heads=4)
        )

    assert_close(per_sample(eaves.scaled_dot_product_attention), per_sample(torch_math))


def test_a_tensor_subclass_sees_the_operator():
    class Tagged(torch.Tensor):
        pass

    q, k, v = qkv()
    out = drop_in(q.as_subclass(Tagged), k, v)
    assert type(out) is Tagged
    assert torch.equal(out, drop_in(q, k, v))
