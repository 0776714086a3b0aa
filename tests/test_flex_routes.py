"""FlexAttention under `patch()`, `torch.compile` and `torch.export`."""

import contextlib
import inspect
import io

import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention as imported_earlier
from torch.utils import checkpoint

import eaves.torch
from eaves.torch import Route, flex_attention
from flex_reference import blocks, check, dense, learned, mask_mods, score_mods
from support import assert_close, needs_torch, qkv, randn, torch_has

pytestmark = pytest.mark.filterwarnings("ignore:.*(flex_attention called without|return_lse is deprecated)")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def check_case(flex, name="table", mask="documents", queries=70, keys=131):
    score_mod, captured = score_mods(2, 4, queries, keys)[name]
    check(flex, qkv(queries, keys), score_mod, mask and mask_mods(2, queries, keys)[mask], captured)


def refused_by_torch():
    if not torch_has("refusal of FlexAttention's gradients on a CPU"):
        return contextlib.nullcontext()
    return pytest.raises(NotImplementedError, match="backward")


def lacking(s, b, h, i, j):
    return s + torch.lgamma(j + 1.0) / 50


def test_the_patch_serves_torchs_function_and_ends():
    signature = inspect.signature(imported_earlier)
    with eaves.torch.patch() as patch:
        check_case(imported_earlier)
        assert inspect.signature(imported_earlier) == signature
    assert patch.calls == {Route("eaves"): 1}
    with refused_by_torch():
        check_case(imported_earlier)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_the_patch_leaves_to_torch_what_eaves_lacks(backend):
    inputs = qkv(kv_heads=4)
    flex = torch.compile(imported_earlier, backend=backend, fullgraph=True) if backend else imported_earlier
    with eaves.torch.patch() as patch:
        assert_close(flex(*inputs, lacking), dense(*inputs, lacking)[0])
    assert all(route.where == "torch" and "lgamma" in route.why for route in patch.calls) and patch.calls


def test_under_the_patch_an_index_out_of_range_is_still_an_error():
    table = torch.zeros(3)
    with eaves.torch.patch(), pytest.raises(IndexError, match="out of range"):
        imported_earlier(*qkv(kv_heads=4), lambda s, b, h, i, j: s + table[j])


@pytest.mark.parametrize(
    ("name", "mask"),
    [
        ("table", "documents"),
        ("t5", None),
        ("bias in steps", "prefix"),
        ("temperature", "all"),
        ("activations", "dense"),
        ("in place", "window"),
    ],
)
def test_compiled(name, mask):
    check_case(torch.compile(flex_attention, backend="aot_eager", fullgraph=True), name, mask)


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_torchs_function_compiled_under_the_patch(backend):
    with eaves.torch.patch() as patch:
        check_case(torch.compile(imported_earlier, backend=backend, fullgraph=True))
    assert list(patch.calls) == [Route("eaves")]


def test_compiled_code_follows_the_patch():
    inputs = [x.requires_grad_() for x in qkv(kv_heads=4)]
    attend = torch.compile(lambda *qkv: imported_earlier(*qkv) * 2, backend="aot_eager")
    for _ in range(2):
        with refused_by_torch():
            attend(*inputs)
        with eaves.torch.patch():
            assert_close(attend(*inputs), dense(*inputs)[0] * 2)


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_compiled_function_follows_lengths_and_captured_values(dynamic):
    table, offset = randn(300), torch.tensor(0)

    def mods(keys):
        return lambda s, b, h, i, j: s + table[keys - 1 - j] * (i / keys), lambda b, h, i, j: j <= i + offset

    @torch.compile(backend="aot_eager", fullgraph=True, dynamic=dynamic)
    def attend(q, k, v, block_mask):
        return flex_attention(q * 2, k, v, mods(k.shape[2])[0], block_mask) + 1

    for keys in (40, 40, 150, 290):
        q, k, v = qkv(keys, keys, kv_heads=4)
        table.neg_()
        offset.add_(2)
        assert_close(attend(q, k, v, blocks(mods(keys)[1], q, k)), dense(q * 2, k, v, *mods(keys))[0] + 1)


def test_a_compiled_function_follows_the_length_of_a_row():
    compiled = torch.compile(flex_attention, backend="aot_eager", fullgraph=True, dynamic=True)

    def product_of(rows):
        return lambda s, b, h, i, j: s + (rows[i] * rows[j]).sum(-1) / rows[j].shape[0]

    for width in (3, 5):
        score_mod, inputs = product_of(randn(21, width)), qkv(kv_heads=4)
        assert_close(compiled(*inputs, score_mod), dense(*inputs, score_mod)[0])


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.slopes = torch.nn.Parameter(learned(4))

    def score_mod(self, s, b, h, i, j):
        return s - self.slopes[h] * (i - j).abs() / 10

    def forward(self, q, k, v):
        return flex_attention(q, k, v, self.score_mod, enable_gqa=True)


@pytest.mark.parametrize(
    "strict", [False, pytest.param(True, marks=needs_torch("strict export of block masks"))]
)
def test_an_exported_program_is_saved_and_loaded(strict):
    layer, inputs, file = Layer(), qkv(), io.BytesIO()
    torch.export.save(torch.export.export(layer, inputs, strict=strict), file)
    file.seek(0)
    assert_close(torch.export.load(file).module()(*inputs), dense(*inputs, layer.score_mod)[0])


def test_checkpointing_and_autocast():
    layer, (q, k, v) = Layer(), qkv()
    plain, again = (
        torch.autograd.grad(out.sum(), layer.slopes)[0]
        for out in (layer(q, k, v), checkpoint.checkpoint(layer, q, k, v, use_reentrant=False))
    )
    assert torch.equal(plain, again)
    with torch.autocast("cpu"):
        assert layer(q, k, v).dtype == torch.bfloat16
    with torch.inference_mode():
        assert_close(layer(q, k, v), dense(q, k, v, layer.score_mod)[0])


def test_a_transformers_model_trains_with_flex_attention():
    import transformers  # Only this test needs it, and it is slow to import.

    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    ids = torch.randint(50, (2, 40), generator=torch.Generator().manual_seed(0))
    padding = torch.arange(40) < torch.tensor([[40], [31]])
    gradients = []
    for name in ("eager", "flex_attention"):
        torch.manual_seed(0)
        config = transformers.Gemma2Config(
            vocab_size=50, sliding_window=9, attn_logit_softcapping=0.01, **sizes, **heads
        )
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=name)
        with eaves.torch.patch() as patch, torch.compiler.set_stance("force_eager"):
            model(ids, attention_mask=padding, labels=ids.masked_fill(~padding, -100)).loss.backward()
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))
    assert list(patch.calls) == [Route("eaves")]
    assert_close(*gradients)


@pytest.mark.parametrize("policy", ["MUST_SAVE", "PREFER_RECOMPUTE"])
def test_selective_checkpointing_under_the_patch(policy):
    def context():
        return checkpoint.create_selective_checkpoint_contexts(
            lambda *_, **__: checkpoint.CheckpointPolicy[policy]
        )

    def flex(*arguments, **options):
        return checkpoint.checkpoint(
            imported_earlier, *arguments, use_reentrant=False, context_fn=context, **options
        )

    with eaves.torch.patch() as patch:
        check_case(flex, "t5")
    assert list(patch.calls) == [Route("eaves")]


@needs_torch("refusal of FlexAttention's gradients on a CPU")
@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_where_torch_cannot_take_over_the_reason_is_ours(backend):
    inputs = [x.requires_grad_() for x in qkv(kv_heads=4)]
    flex = torch.compile(imported_earlier, backend=backend, fullgraph=True) if backend else imported_earlier
    with eaves.torch.patch(), pytest.raises(Exception, match="eaves has no lgamma"):
        flex(*inputs, lacking)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_large_and_narrow_numbers_mean_what_they_do_to_torchs_own_function(backend):
    times, ids = 1.7e9 + torch.arange(21).double(), torch.arange(21).int() * 104_729
    rows, bits = randn(21, 5).bfloat16(), (torch.arange(27).view(9, 3) * 37).to(torch.uint8)

    def score_mod(s, b, h, i, j):
        return s + times[j] / 8 + (ids[i] * ids[j]) % 5 + (rows[i] * rows[j] > 0.3).sum(-1)

    inputs = qkv(kv_heads=4)
    block_mask = blocks(lambda b, h, i, j: (bits[i, j >> 3] & (1 << (j & 7))) != 0, *inputs[:2])
    flex = torch.compile(flex_attention, backend=backend, fullgraph=True) if backend else flex_attention
    assert_close(flex(*inputs, score_mod, block_mask), imported_earlier(*inputs, score_mod, block_mask))
