"""Block formats: the bytes against the gguf package, and attention against the reference."""

import gguf
import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import eaves
import eaves.torch
import reference
import variants
from support import assert_close, leaves, qkv, randn
from test_arrays import Producer, StandardProducer

FORMATS = ["q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "iq4_nl"]


def ggml_bytes(x, format):
    with np.errstate(all="ignore"):
        return gguf.quantize(np.asarray(x), gguf.GGMLQuantizationType[format.upper()])


def ggml_values(blocks):
    if not isinstance(blocks, eaves.Quantized):
        return blocks
    with np.errstate(all="ignore"):
        kind = gguf.GGMLQuantizationType[blocks.format.upper()]
        return torch.from_numpy(gguf.dequantize(np.ascontiguousarray(blocks.data), kind))


def stored(queries=5, keys=37, formats=("q8_0", "q4_0")):
    q, *kv = qkv(queries, keys, width=64, value_width=32)
    return q, *(eaves.quantize(x, name) if name else x for x, name in zip(kv, formats, strict=True))


def hard_blocks():
    random = np.random.default_rng(0)
    normal = random.standard_normal((40, 32))
    # With a largest magnitude of 127, 8 or 16 the scale is 1, so these are ties and their neighbours.
    ties = [
        np.r_[peak, random.integers(-7, 7, 31) + 0.5].astype(np.float32) for peak in (127, -127, 8, -8, 16)
    ]
    ties += [np.r_[0, top, random.integers(0, 15, 30) + 0.5].astype(np.float32) for top in (15, 31)]
    near = [np.r_[row[0], np.nextafter(row[1:], np.float32(side))] for row in ties for side in (-9, 9)]
    level = [np.zeros(32), -np.zeros(32), np.ones(32), np.tile([3, -3], 16), np.tile([-3, 3], 16)]
    sized = [normal * size for size in (1, 1e-4, 1e-7, 1e-30, 1e4)]
    return np.vstack([*ties, *near, *level, *sized]).astype(np.float32)


@pytest.mark.parametrize("format", FORMATS)
def test_the_bytes_and_values_are_ggmls(format):
    x = hard_blocks()
    blocks = eaves.quantize(x, format)
    # The package cannot quantise to iq4_nl, so tests/llama/prebuilt.py compares those bytes with ggml's own.
    if format != "iq4_nl":
        np.testing.assert_array_equal(blocks.data, ggml_bytes(x, format))
    np.testing.assert_array_equal(blocks.dequantize(), ggml_values(blocks))
    assert (blocks.shape, blocks.format, blocks.nbytes) == (x.shape, format, blocks.data.nbytes)


@pytest.mark.parametrize("format", FORMATS)
def test_a_block_too_small_for_its_scale_is_zero_and_a_nan_stays_in_its_block(format):
    x = randn(96)
    x[:32] *= 1e-40
    x[40] = torch.nan
    tiny, spoilt, rest = eaves.quantize(x, format).dequantize().view(3, 32)
    assert not tiny.any() and spoilt.isnan().all() and rest.isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_any_float_type_and_strides_quantise(dtype):
    x = randn(64, 3, 5, dtype=dtype).permute(2, 1, 0)
    assert np.array_equal(eaves.quantize(x, "Q4_0").data, ggml_bytes(x.float().contiguous(), "q4_0"))
    assert eaves.quantize(x[:0], "q8_0").dequantize().shape == (0, 3, 64)


@pytest.mark.parametrize(
    ("kind", "result"),
    [
        (torch.from_numpy, torch.Tensor),
        (np.asarray, np.ndarray),
        (Producer, np.ndarray),
        (StandardProducer,) * 2,
    ],
)
def test_results_are_of_the_inputs_kind(kind, result):
    q, k, v = stored()
    data = kind(k.data.numpy())
    blocks = eaves.Quantized(data, "q8_0")
    assert blocks.data is data and blocks.shape == (2, 2, 37, 64)
    assert type(blocks.dequantize()) is type(eaves.quantize(kind(q.numpy()), "q8_0").data) is result
    assert torch.equal(eaves.attention(q, blocks, v), eaves.attention(q, k, v))


@pytest.mark.parametrize("queries", [1, 3, 70])
@pytest.mark.parametrize("format", FORMATS)
def test_decode_and_prefill_with_the_default_products(format, queries, tmp_path):
    q, k, v = qkv(queries, 300, width=64, value_width=32)
    cache = eaves.KVCache(*k.shape[:2], 64, value_dim=32, dtype=format)
    cache.append(k, v + 3)
    cache.save(tmp_path / "cache")
    k, v = eaves.quantize(k, format), eaves.quantize(v + 3, format)
    expected = reference.attention(q, ggml_values(k), ggml_values(v))[0]
    for out in (eaves.attention(q, k, v), eaves.KVCache.load(tmp_path / "cache").attend(q)):
        torch.testing.assert_close(out.double(), expected, rtol=0, atol=2e-3)


@pytest.mark.parametrize("size", [(1, 300), (70, 33)])
@pytest.mark.parametrize("formats", [("q8_0", "q8_0"), ("q4_1", "q5_0"), ("iq4_nl", None), (None, "q4_0")])
def test_every_option(size, formats):
    q, k, v = stored(*size, formats)
    for options in variants.variants(*size).values():
        results = eaves.attention(q, k, v, compute="f32", return_lse=True, **options)
        expected = reference.attention(q, ggml_values(k), ggml_values(v), **options)
        for actual, wanted in zip(results, expected, strict=True):
            assert_close(actual, wanted)


@pytest.mark.parametrize("queries", [1, 40])
def test_pages_whose_hidden_blocks_hold_any_bytes(queries):
    q, k, v = stored(queries, 48)
    lengths, table = [41, 17], [[4, 0, 2], [5, 1, 3]]
    expected, _ = reference.attention(q, ggml_values(k), ggml_values(v), kv_lens=lengths)
    pools = []
    for blocks in (k, v):
        for item, length in enumerate(lengths):
            blocks.data[item, :, length:] = 0xFF  # The scales are NaN.
        pages = blocks.data.unflatten(2, (3, 16)).transpose(1, 2).flatten(0, 1)
        pools.append(eaves.Quantized(pages[np.argsort(np.ravel(table))], blocks.format))
    assert_close(eaves.attention(q, k, v, kv_lens=lengths, compute="f32"), expected)
    assert_close(eaves.attention(q, *pools, kv_lens=lengths, page_table=table, compute="f32"), expected)


def test_packed_sequences_and_plans():
    q, k, v = (
        randn(9, 4, 32),
        eaves.quantize(randn(20, 2, 32), "q8_0"),
        eaves.quantize(randn(20, 2, 64), "q4_0"),
    )
    ends = {"cu_seqlens_q": [0, 1, 9], "cu_seqlens_k": [0, 12, 20], "compute": "f32"}
    expected = eaves.attention_varlen(
        q.double(), ggml_values(k).double(), ggml_values(v).double(), **ends | {"compute": "auto"}
    )
    assert_close(eaves.attention_varlen(q, k, v, **ends), expected)
    assert all(name in str(eaves.explain(q, k, v, **ends)) for name in ("q8_0", "q4_0"))


def padded(data, before, after):
    return np.pad(data, [(0, 0)] * 3 + [(before, after)])[..., before : before + data.shape[-1]]


LAYOUTS = {
    "token-major": lambda data: data.swapaxes(1, 2).copy().swapaxes(1, 2),
    "reversed": lambda data: data[:, :, ::-1].copy()[:, :, ::-1],
    "odd address": lambda data: padded(data, 1, 33),
    "rows apart by no whole block": lambda data: padded(data, 0, 3),
    "bytes apart": lambda data: np.asfortranarray(data),
    "tensor with bytes apart": lambda data: torch.from_numpy(np.asfortranarray(data)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides(layout):
    q, k, v = stored()
    moved = eaves.Quantized(LAYOUTS[layout](k.data.numpy()), "q8_0")
    assert torch.equal(eaves.attention(q, moved, v), eaves.attention(q, k, v))
    assert np.array_equal(moved.dequantize(), k.dequantize())


def test_compile_export_autocast_and_the_flop_counter():
    q, k, v = stored()

    def step(q, k, values):
        v = eaves.quantize(values, "q4_0")
        return eaves.attention(q, k, v, causal=True), v.dequantize()

    class Step(torch.nn.Module):
        def forward(self, q, data, values):
            return step(q, eaves.Quantized(data, "q8_0"), values)

    values = v.dequantize()
    expected = step(q, k, values)
    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager", dynamic=True)
    exported = torch.export.export(Step(), (q, k.data, values)).module()
    for results in (compiled(q, k, values), exported(q, k.data, values)):
        assert all(map(torch.equal, results, expected))
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(eaves.attention(q, k, v), eaves.attention(q.bfloat16(), k, v))
    with FlopCounterMode(display=False) as counter:
        eaves.attention(q, k, v)
    assert counter.get_total_flops() == 2 * (2 * 4 * 5 * 37) * (64 + 32)


BYTES = np.zeros((2, 68), np.uint8)
REFUSALS = [
    (ValueError, "multiple of 32", lambda: eaves.quantize(randn(2, 48), "q8_0")),
    (ValueError, "multiple of 32", lambda: eaves.quantize(np.float32(1), "q8_0")),
    (ValueError, "one of q8_0, q4_0, q4_1, q5_0, q5_1, iq4_nl", lambda: eaves.quantize(randn(32), "q6_k")),
    (TypeError, "format must be a str", lambda: eaves.quantize(randn(32), torch.int8)),
    (TypeError, "x must be .* got list", lambda: eaves.quantize([0.0] * 32, "q8_0")),
    (TypeError, "x has dtype uint8", lambda: eaves.quantize(BYTES, "q8_0")),
    (TypeError, "is i64", lambda: eaves.quantize(torch.arange(32), "q8_0")),
    (ValueError, "x requires a gradient", lambda: eaves.quantize(randn(32).requires_grad_(), "q8_0")),
    (ValueError, "multiple of 18 bytes", lambda: eaves.Quantized(BYTES, "q4_0")),
    (TypeError, "must be uint8", lambda: eaves.Quantized(BYTES.view(np.float32), "q8_0")),
    (TypeError, "must be uint8", lambda: eaves.Quantized(randn(34), "q8_0")),
    (TypeError, "data must be .* got bytes", lambda: eaves.Quantized(bytes(34), "q8_0")),
    (TypeError, "k has dtype uint8.*Quantized", lambda: eaves.attention(randn(1, 64), BYTES, BYTES)),
    (TypeError, "mask has dtype uint8", lambda: eaves.attention(*stored(), mask=BYTES[0, :37])),
    (TypeError, "q must be .* got Quantized", lambda: eaves.attention(*[stored()[1]] * 3)),
    (TypeError, "out_dtype", lambda: eaves.attention(*stored(), out_dtype="q8_0")),
    (ValueError, "k has width 64", lambda: eaves.attention(randn(2, 4, 1, 32), *stored()[1:])),
    (ValueError, "gradient.*q8_0", lambda: eaves.attention(*leaves(stored()[0]), *stored()[1:])),
    (ValueError, "head_dim is 48, but q4_0", lambda: eaves.KVCache(1, 1, 48, dtype="q4_0")),
    (TypeError, "float32.*q8_0, q4_0", lambda: eaves.KVCache(1, 1, 32, dtype="q6_k")),
]  # fmt: skip


@pytest.mark.parametrize(("kind", "message", "call"), REFUSALS, ids=[case[1] for case in REFUSALS])
def test_refusals(kind, message, call):
    with pytest.raises(kind, match=message):
        call()


@pytest.mark.parametrize("format", FORMATS)
def test_a_cache_quantises_as_it_appends(format):
    q, k, v = qkv(3, 140, width=64, value_width=32)
    cache = eaves.KVCache(2, 2, 64, dtype=format, value_dim=32)
    for part in (slice(127), slice(127, None)):
        cache.append(k[:, :, part], v[:, :, part])
    expected = [ggml_values(eaves.quantize(x, format)) for x in (k, v)]
    assert all(map(np.array_equal, cache.read(), expected))
    assert_close(
        cache.attend(q, causal=True, compute="f32"), reference.attention(q, *expected, causal=True)[0]
    )


def hadamard(width, group):
    signs = [[(-1.0) ** (row & column).bit_count() for column in range(group)] for row in range(group)]
    return torch.block_diag(*[torch.tensor(signs, dtype=torch.float64) / group**0.5] * (width // group))


@pytest.mark.parametrize(("width", "group"), [(64, 64), (80, 16), (256, 128), (7, 1)])
@pytest.mark.parametrize(
    "sides", [{"rotate_k": True}, {"rotate_v": True}, {"rotate_k": True, "rotate_v": True}]
)
def test_a_rotated_cache_takes_and_gives_real_values(width, group, sides):
    q, k, v = qkv(70, 140, width=width)
    cache = eaves.KVCache(2, 2, width, dtype=torch.float32, k_scale=[0.5, 2], **sides)
    cache.append(k, v, [140, 90])
    options = {"causal": True, "sinks": [1.0, 0.0, -1.0, 2.0]}
    results = cache.attend(q, return_lse=True, **options)
    for actual, wanted in zip(
        results, reference.attention(q, k, v, kv_lens=[140, 90], **options), strict=True
    ):
        assert_close(actual, wanted)
    assert_close(cache.read()[0][0], k[0])
    held = cache.__getstate__()[2]["v"].view(np.float32)[:, :140]
    assert_close(held, v[0].double() @ hadamard(width, group) if "rotate_v" in sides else v[0])
    with pytest.raises(ValueError, match=r"out.*q"):
        cache.attend(q, out=q)


def test_rotation_saves_keys_with_an_outlier_channel():
    _, k, v = qkv(width=64)
    k[..., 5] += 30
    errors = []
    for rotate in (False, True):
        cache = eaves.KVCache(2, 2, 64, dtype="q8_0", rotate_k=rotate, center_k=False)
        cache.append(k, v)
        errors.append((cache.read(torch.float32)[0] - k).norm())
    assert errors[1] < errors[0] / 2
