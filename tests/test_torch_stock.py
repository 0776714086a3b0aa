"""Programs that run on stock torch, run again under the patch. Each must work, and give the same."""

import random

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import eaves.torch
from eaves.torch import Route
from support import leaves, randn

SERVED = Route("eaves")
# It sends a call to torch's MATH kernel, and drops nothing, so that the results can be compared.
NO_DROPS = 1e-12


def laid_out(rng, shape):
    """Random numbers with their axes in any order, perhaps with gaps or a broadcast axis."""
    order = list(range(len(shape)))
    if rng.random() < 0.7:
        count = len(shape) - (rng.random() < 0.8)
        order[:count] = rng.sample(order[:count], count)
    stored = [size + (rng.random() < 0.1) for size in shape]
    if rng.random() < 0.15:
        stored[rng.randrange(len(shape))] = 1
    x = randn(*(stored[axis] for axis in order), seed=rng.randrange(1 << 30), dtype=torch.float64)
    x = x.permute([order.index(axis) for axis in range(len(shape))])
    return x[tuple(map(slice, shape))].expand(shape)


def random_call(seed):
    rng = random.Random(seed)
    batch = [rng.choice([1, 2, 3]) for _ in range(rng.choice([0, 1, 2, 2, 2, 2, 3]))]
    queries, keys = rng.choice([1, 3, 5]), rng.choice([1, 4, 5, 5, 5, 5, 5, 0])
    kv_batch, options = [1 if rng.random() < 0.1 else size for size in batch], {}
    if batch and rng.random() < 0.2:
        batch[-1], options["enable_gqa"] = 2 * kv_batch[-1], True
    elif batch and rng.random() < 0.1:
        batch, kv_batch = rng.sample([batch, batch[1:]], 2)
    shapes = [*batch, queries, 4], [*kv_batch, keys, 4], [*kv_batch, keys, rng.choice([4, 4, 4, 3])]
    tensors = [laid_out(rng, shape) for shape in shapes]
    if rng.random() < 0.5:
        mask = laid_out(rng, rng.choice([[queries, keys], [*batch, queries, keys], [*batch, 1, keys]]))
        tensors.append(mask > -1 if rng.random() < 0.5 else mask)
    options["is_causal"] = rng.random() < 0.25
    options["dropout_p"] = rng.choice([0.0, 0.0, NO_DROPS])
    options["scale"] = rng.choice([None, 0.3])
    learned = [x.is_floating_point() and rng.random() < 0.7 for x in tensors]
    return tensors, [True, *learned[1:]] if not any(learned) else learned, options


def copies(tensors, learned):
    """Copies with the same strides, and those of them that need a gradient."""
    inputs = [
        x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())
        for x in tensors
    ]
    return inputs, [x.requires_grad_() for x, flag in zip(inputs, learned, strict=True) if flag]


def layout(x):
    """The strides that decide which views exist."""
    return [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]


def gradients(loss, wanted, **options):
    return torch.autograd.grad(loss, wanted, materialize_grads=True, **options)


def infers(inputs, wanted, options):
    with torch.inference_mode():
        out = sdpa(*inputs, **options)
    return out, layout(out)


def trains(inputs, wanted, options):
    out = sdpa(*inputs, **options)
    return out, layout(out), gradients(out.square().sum(), wanted)


def changes_the_result(inputs, wanted, options):
    out = sdpa(*inputs, **options)
    out += 1
    return gradients(out.square().sum(), wanted)


def changes(index):
    def program(inputs, wanted, options):
        out = sdpa(*inputs, **options)
        inputs[index].detach().zero_()
        return gradients(out.square().sum(), wanted)

    return program


def penalises_the_gradient(inputs, wanted, options):
    first = gradients(sdpa(*inputs, **options).square().sum(), wanted, create_graph=True)
    return first, gradients(sum(x.square().sum() for x in first), wanted)


def counts_flops(inputs, wanted, options):
    with FlopCounterMode(display=False) as counter:
        sdpa(*inputs, **options).sum().backward()
    return counter.get_total_flops()


PROGRAMS = {
    "inference": infers,
    "training": trains,
    "in-place result": changes_the_result,
    "in-place query": changes(0),
    "in-place key": changes(1),
    "in-place value or mask": changes(-1),
    "second derivative": penalises_the_gradient,
    "flops": counts_flops,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_random_calls(name):
    cases, compared, served = 30 if name == "flops" else 200, 0, 0
    for seed in range(cases):
        tensors, learned, options = random_call(seed)
        try:
            stock = PROGRAMS[name](*copies(tensors, learned), options)
        except RuntimeError:
            continue
        with eaves.torch.patch() as patch:
            patched = PROGRAMS[name](*copies(tensors, learned), options)
        assert_close(patched, stock, msg=lambda text, seed=seed: f"seed {seed}: {text}")
        compared, served = compared + 1, served + patch.calls[SERVED]
    assert compared > cases // 4
    assert served == 0 if name == "flops" else served > compared // 2


def test_a_mask_with_is_causal_is_left_to_torch():
    def outcome():
        try:
            return sdpa(*randn(3, 1, 2, 5, 4), randn(5, 5), is_causal=True).tolist()
        except RuntimeError as error:
            return str(error)

    stock = outcome()
    with eaves.torch.patch() as patch:
        assert outcome() == stock
    assert patch.calls == {
        Route("torch", "eaves refuses it: attn_mask must be None when is_causal is True"): 1
    }


@pytest.mark.parametrize("dropout_p", [0.4, 1.0])
@pytest.mark.parametrize("kv_shape", [(2, 4, 5, 3), (2, 2, 5, 3), (1, 1, 5, 3)], ids=str)
def test_second_derivatives_have_the_dropout_pattern_of_the_result(kv_shape, dropout_p):
    def function(*inputs):
        torch.manual_seed(0)
        return sdpa(*inputs, dropout_p=dropout_p, enable_gqa=True)

    shapes = (2, 4, 3, 3), kv_shape, kv_shape, (3, 5)
    inputs = leaves(*(randn(*shape, seed=seed).double() for seed, shape in enumerate(shapes)))
    with eaves.torch.patch() as patch:
        loss = function(*inputs).square().sum()
        assert_close(gradients(loss, inputs, create_graph=True), gradients(loss, inputs))
        assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)
    assert set(patch.calls) == {SERVED, Route("torch", "backward pass that is differentiated again")}


def test_a_gradient_penalty_through_an_encoder_layer():
    def penalty(dropout):
        torch.manual_seed(0)
        layer, x = torch.nn.TransformerEncoderLayer(8, 2, 8, dropout).double(), randn(5, 2, 8).double()
        out = checkpoint(layer, x.requires_grad_(), use_reentrant=False)
        (gradient,) = gradients(out[..., 0].sum(), x, create_graph=True)
        return gradients(gradient.square().sum(), layer.self_attn.in_proj_weight)

    stock = penalty(NO_DROPS)
    with eaves.torch.patch() as patch:
        assert_close(penalty(NO_DROPS), stock)
        assert penalty(0.1)[0].isfinite().all()
    assert patch.calls[SERVED] >= 2


def test_batched_and_forward_mode_derivatives_of_the_backward_pass():
    q, k, v = randn(3, 1, 2, 3, 4).double()

    def derivatives():
        def attend(q):
            return sdpa(q, k, v, dropout_p=NO_DROPS)

        (x,) = leaves(q)
        out = attend(x)
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(
                *gradients(out, x, grad_outputs=forward_ad.make_dual(k, v))
            ).tangent
        return tangent, torch.autograd.functional.hessian(
            lambda q: attend(q).square().sum(), q, vectorize=True
        )

    stock = derivatives()
    with eaves.torch.patch():
        assert_close(derivatives(), stock)


def test_compiled_autograd():
    def gradient():
        torch.compiler.reset()
        (x,) = leaves(randn(1, 2, 3, 4))
        loss = sdpa(x, x, x, dropout_p=NO_DROPS).square().sum()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            loss.backward()
        return x.grad

    stock = gradient()
    with eaves.torch.patch() as patch:
        assert_close(gradient(), stock)
    assert patch.calls == {SERVED: 1}


class Heads(torch.nn.Module):
    """Uses results in ways that only torch's MATH kernel allows."""

    def forward(self, x):
        q = x.transpose(1, 2)
        fused = sdpa(q, q, q, is_causal=True).transpose(1, 2).reshape(x.shape[0], -1)
        dropped = sdpa(q, q, q, dropout_p=NO_DROPS).view(x.shape[0], -1)
        narrow = sdpa(q, q, q[..., :3]).view(-1)
        return fused, dropped, narrow


class Residual(Heads):
    def forward(self, x):
        fused, dropped, narrow = super().forward(x)
        dropped += fused
        return dropped, narrow


class Selected(torch.nn.Module):
    def forward(self, x):
        x = x[x[:, 0, 0, 0] > -1]
        torch._check(x.shape[0] > 0)
        return (sdpa(x, x, x),)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("module", [Heads(), Selected()], ids=["strides", "sizes that depend on data"])
def test_an_exported_program_is_stock_torchs(module, strict):
    def export():
        program = torch.export.export(module, (x,), strict=strict)
        return program, program.run_decompositions()

    def operators(program):
        return [node.target for node in program.graph.nodes if node.op == "call_function"]

    x = randn(4, 5, 2, 4)
    stock = export()
    with eaves.torch.patch():
        patched = export()
        assert_close(patched[0].module()(x), module(x))
    for ours, theirs in zip(patched, stock, strict=True):
        assert operators(ours) == operators(theirs)
        assert_close(ours.module()(x), module(x))


@pytest.mark.parametrize(
    ("module", "dynamic", "route"),
    [
        (Residual(), False, SERVED),
        (Residual(), True, SERVED),
        (Selected(), False, Route("torch", "sizes that depend on data")),
    ],
    ids=["strides", "dynamic strides", "sizes that depend on data"],
)
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_compiled_training(module, dynamic, route):
    def train(function):
        (x,) = leaves(randn(4, 5, 2, 4).double())
        outs = function(x)
        return outs, gradients(sum(out.square().sum() for out in outs), x)

    stock = train(module)
    torch.compiler.reset()
    with eaves.torch.patch() as patch:
        assert_close(
            train(torch.compile(module, backend="aot_eager", fullgraph=True, dynamic=dynamic)), stock
        )
    assert patch.calls[route]


def test_a_function_that_torch_compile_leaves_alone():
    @torch.compiler.disable(recursive=False)
    def uncompiled(x):
        return sdpa(x, x, x, dropout_p=NO_DROPS), encoder(x[0].detach())

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    graphs = []
    encoder = torch.nn.TransformerEncoderLayer(4, 2, 4, batch_first=True).eval().requires_grad_(False)
    (x,) = leaves(randn(4, 5, 2, 4))
    stock = uncompiled(x)
    torch.compiler.reset()
    with eaves.torch.patch() as patch:
        assert_close(torch.compile(lambda x: uncompiled(x), backend=backend)(x), stock)
    assert not graphs
    assert patch.calls[SERVED] == patch.calls.total() == 2


@pytest.mark.parametrize("dropout_p", [0.0, NO_DROPS])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)], ids=str)
def test_gradients_lie_as_torchs_do(order, dropout_p):
    def layouts():
        q, k, v = leaves(*(randn(2, 3, 5, 4, seed=seed).permute(order) for seed in range(3)))
        found = gradients(sdpa(q, k, v, dropout_p=dropout_p).sum(), (q, v) if dropout_p else (q, k, v))
        return [layout(x) for x in found]

    stock = layouts()
    with eaves.torch.patch() as patch:
        assert layouts() == stock
    assert set(patch.calls) == {SERVED}


def test_what_only_a_compiled_call_accepts():
    def program(q, k, v):
        return sdpa(q, k, v, mask), sdpa(q[:, :1], k, v, mask[0]), sdpa(q, k, v, dropout_p=-1.0)

    def outcome():
        torch.compiler.reset()
        return torch.compile(program, backend="aot_eager", fullgraph=True)(*inputs)

    inputs, mask = (randn(1, 5, 4), randn(5, 4), randn(5, 3)), randn(2, 5, 5)
    stock = outcome()
    with eaves.torch.patch() as patch:
        assert_close(outcome(), stock)
    assert set(patch.calls) == {Route("torch", "dropout_p or attn_mask out of eaves' range")}
