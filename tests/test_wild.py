"""Random calls on arrays of any strides against guard pages, compared with the reference or refused.

`EAVES_TEST_SEED` picks other calls, and `EAVES_TEST_CASES` how many.
"""

import ctypes
import functools
import math
import mmap
import os
import random
import sys

import numpy as np
import pytest
import torch

import eaves
import flex_reference
import gpu_reference
import linear_reference
import reference
from eaves import flash_attn
from eaves.torch import flex_attention
from support import assert_close
from test_quantized import FORMATS, ggml_bytes, ggml_values

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")

SEED, CASES = int(os.environ.get("EAVES_TEST_SEED", 0)), int(os.environ.get("EAVES_TEST_CASES", 100))
NONSENSE = [
    -1,
    1 << 62,
    1 << 70,
    math.nan,
    "1",
    [],
    [[1], 2],
    (None,),
    range(1 << 50),
    np.ones((2, 0)),
    object(),
]


def guarded(size, rng):
    """Bytes that touch a forbidden page at one end or the other."""
    page = mmap.PAGESIZE
    room = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for guard in (0, page + room):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + guard), page, 0) == 0
    start = page + rng.choice([0, room - size])
    return memory[start : start + size]


def scattered(values, rng, *, repeats=True, tensor=False):
    """A copy with its axes in any order, and gaps. Some may run backwards, or repeat their first entry."""
    strides, span, offset = [0] * values.ndim, 1, 0
    for axis in sorted(range(values.ndim), key=lambda axis: -axis + 4 * rng.random() * (rng.random() < 0.2)):
        step = 0 if repeats and rng.random() < 0.1 else span + (rng.random() < 0.15)
        reach, backwards = max(values.shape[axis] - 1, 0) * step, not tensor and rng.random() < 0.15
        strides[axis] = (-step if backwards else step) * values.itemsize
        span, offset = span + reach, offset + reach * backwards
    memory = guarded(span * values.itemsize, rng)
    memory[:] = 1 if values.dtype == bool else 255  # NaN, in every float type
    array = np.ndarray(values.shape, values.dtype, memory, offset * values.itemsize, strides)
    array[...] = values
    return torch.from_numpy(array) if tensor else array


def plain(array):
    return torch.from_numpy(np.array(np.asarray(array), order="C"))


class Call:
    """A valid call, and its answer by the reference."""

    def __init__(self, rng, *, axes=None, tensor=None, blocks=False):
        self.rng, numbers = rng, np.random.default_rng(rng.getrandbits(32))
        self.tensor = rng.random() < 0.5 if tensor is None else tensor
        self.batch = [rng.choice([1, 2]) for _ in range(rng.choice([0, 1, 1, 3]) if axes is None else axes)]
        kv_heads, queries, keys = (
            rng.choice([1, 2]),
            rng.choice([0, 1, 1, 3, 17, 70]),
            rng.choice([0, 1, 9, 65, 130]),
        )
        heads, (width, value_width) = (
            kv_heads * rng.choice([1, 3]),
            rng.choices([32, 64, 96] if blocks else [1, 3, 8, 17, 32], k=2),
        )
        self.dtype = rng.choice([np.float32, np.float32, np.float16, *[np.float64] * (not blocks)])
        self.tolerance = {np.float16: 2e-3, np.float32: 1e-5, np.float64: 1e-12}[self.dtype]

        def array(*shape, dtype=self.dtype):
            values = numbers.standard_normal(shape)
            return scattered(
                (values > -0.5 if dtype is bool else values).astype(dtype), rng, tensor=self.tensor
            )

        def over_scores(dtype):
            shape = [*self.batch, heads, queries, keys][rng.randrange(len(self.batch) + 3) :]
            return array(*(rng.choice([size, size, 1]) for size in shape), dtype=dtype)

        self.shape = (*self.batch, heads, queries, value_width)
        self.arrays = [
            array(*self.batch, *last)
            for last in [(heads, queries, width), (kv_heads, keys, width), (kv_heads, keys, value_width)]
        ]
        choices = {
            "mask": lambda: over_scores(bool),
            "bias": lambda: over_scores(self.dtype),
            "causal": lambda: True,
            "window": lambda: tuple(rng.choices([None, 0, 5, 100], k=2)),
            "kv_lens": lambda: scattered(numbers.integers(0, keys + 1, self.batch), rng),
            "q_offset": lambda: rng.randrange(-3, keys + 3),
            "scale": lambda: rng.choice([0.0, -0.2]),
            "softcap": lambda: 2.0,
            "alibi_slopes": lambda: (numbers.random(heads) / 20).tolist(),
            "sinks": lambda: numbers.standard_normal(heads).tolist(),
        }
        self.options = {name: make() for name, make in choices.items() if rng.random() < 0.2}

    def expected(self, q, k, v, **changes):
        def flat(x):
            return x.reshape(math.prod(self.batch), *x.shape[-3:])

        options = self.options | changes
        for name in options.keys() & {"mask", "bias"}:
            options[name] = flat(plain(options[name]).expand(*self.shape[:-1], k.shape[-2]))
        if "kv_lens" in options:
            options["kv_lens"] = plain(options["kv_lens"]).flatten()
        return reference.attention(flat(q), flat(k), flat(v), **options)[0].reshape(self.shape)

    def new_out(self):
        return scattered(np.full(self.shape, 7, self.dtype), self.rng, repeats=False, tensor=self.tensor)


def for_all(check):
    for case in range(CASES):
        try:
            check(random.Random(f"{SEED} {case}"))
        except BaseException as error:
            raise AssertionError(f"case {case} of seed {SEED} failed") from error


def test_forward():
    def check(rng):
        call = Call(rng)
        out = eaves.attention(*call.arrays, **call.options, out=call.new_out(), threads=rng.choice([None, 3]))
        assert_close(plain(out), call.expected(*map(plain, call.arrays)), call.tolerance)

    for_all(check)


def test_backward():
    def check(rng):
        call = Call(rng, tensor=True)
        exact = [plain(x).double().requires_grad_() for x in call.arrays]
        ours, d_out = [x.requires_grad_() for x in call.arrays], call.new_out()
        # Equal rows would round alike, and their errors add up.
        d_out.copy_(torch.randn(d_out.shape, generator=torch.Generator().manual_seed(rng.getrandbits(32))))
        gradients = torch.autograd.grad(eaves.attention(*ours, **call.options), ours, d_out)
        for got, want in zip(
            gradients, torch.autograd.grad(call.expected(*exact), exact, d_out), strict=True
        ):
            # A gradient is a sum over up to 210 rows, of terms that each hold the rounding of `out`.
            assert_close(got, want, 30 * call.tolerance)

    for_all(check)


def test_cache():
    def check(rng):
        call = Call(rng, axes=1)
        (q, k, v), lengths = call.arrays, call.options.pop("kv_lens", None)
        batch, kv_heads, keys, width = k.shape
        cache, cut = (
            eaves.KVCache(batch, kv_heads, width, dtype=call.dtype, value_dim=v.shape[3]),
            rng.randint(0, keys),
        )
        cache.append(k[:, :, :cut], v[:, :, :cut])
        cache.append(k[:, :, cut:], v[:, :, cut:])
        if lengths is not None and not call.options.keys() & {"mask", "bias"}:
            cache.crop(lengths)
        out = cache.attend(q, **call.options, out=call.new_out())
        expected = call.expected(*map(plain, call.arrays), kv_lens=np.array(cache.lengths))
        assert_close(plain(out), expected, call.tolerance)

    for_all(check)


def test_blocks():
    def check(rng):
        call = Call(rng, blocks=True)
        (q, *kv), stored = call.arrays, []
        for x in kv:
            blocks = eaves.quantize(x, rng.choice(FORMATS))
            data = guarded(blocks.nbytes, rng).reshape(blocks.data.shape)
            data[...] = np.asarray(blocks.data)
            # gguf cannot quantise to iq4_nl, so there the same numbers in a plain array are the reference.
            if blocks.format == "iq4_nl":
                assert np.array_equal(data, eaves.quantize(plain(x).float().contiguous(), "iq4_nl").data)
            elif data.size:
                assert np.array_equal(data, ggml_bytes(plain(x).float(), blocks.format))
            stored.append(eaves.Quantized(torch.from_numpy(data) if call.tensor else data, blocks.format))
        compute = rng.choice(["f32", "auto"])
        out = eaves.attention(q, *stored, **call.options, compute=compute, out=call.new_out())
        expected = call.expected(
            plain(q), *(ggml_values(x) if x.nbytes else torch.empty(x.shape) for x in stored)
        )
        # `auto` may round to 16 bits, beside the blocks' 8 or 4.
        assert_close(plain(out), expected, call.tolerance + 2e-3 * (compute == "auto"))

    for_all(check)


def test_a_cache_file_keeps_the_bits_and_a_damaged_one_is_refused_or_harmless(tmp_path):
    refusals, path = [], tmp_path / "cache"

    def check(rng):
        call = Call(rng, axes=1, blocks=True)
        q, k, v = call.arrays
        batch, kv_heads, keys, width = k.shape
        form = {name: rng.random() < 0.3 for name in ("rotate_k", "rotate_v")}
        dtype = rng.choice([*FORMATS, "f16", "float8_e4m3fn"])
        cache = eaves.KVCache(batch, kv_heads, width, dtype=dtype, value_dim=v.shape[3], **form)
        cache.append(k, v, [rng.randint(0, keys) for _ in range(batch)])
        cache.save(path)
        assert np.array_equal(eaves.KVCache.load(path).attend(q), cache.attend(q))
        data = bytearray(path.read_bytes())
        data[rng.randrange(min(len(data), 600))] = rng.choice(b'09-e"{] \xff')
        path.write_bytes(data[: rng.choice([None, None, rng.randrange(len(data))])])
        try:
            loaded = eaves.KVCache.load(path)
        except ValueError as error:
            refusals.append(error)
        else:
            assert loaded.read("f32")[0].shape[2] == max(loaded.lengths)

    for_all(check)
    assert len(refusals) > CASES / 2


def test_flash_attn_over_packed_sequences_and_pages():
    def check(rng):
        queries, keys = ([rng.choice([0, 1, 3, 17, 70]) for _ in range(2)] + [1] for _ in range(2))
        q, k, v = (scattered(x.numpy(), rng, tensor=True) for x in gpu_reference.packed(queries, keys))
        causal, window = rng.random() < 0.5, tuple(rng.choices([-1, -1, 0, 5], k=2))
        meaning = functools.partial(gpu_reference.attend_as_flash, most_keys=max(keys))
        expected, _ = gpu_reference.attend_packed(
            q, k, v, queries, keys, meaning=meaning, causal=causal, window=window
        )
        table = None
        if rng.random() < 0.5:
            pages = gpu_reference.in_pages([k.split(keys), v.split(keys)], rng.choice([1, 7, 16]))
            k, v, table = (scattered(x.numpy(), rng, repeats=False, tensor=True) for x in pages)
        lengths = *map(gpu_reference.cumulative, (queries, keys)), max(queries), max(keys)
        out = flash_attn.flash_attn_varlen_func(
            q, k, v, *lengths, causal=causal, window_size=window, block_table=table
        )
        assert_close(out, expected, 1e-5)

    for_all(check)


def test_nonsense_is_refused_with_nothing_written_or_else_harmless():
    names = ["q", "k", "v", *eaves.attention.__kwdefaults__.keys() - {"out"}]
    refusals = []

    def check(rng):
        call = Call(rng)
        arguments, out = dict(zip("qkv", call.arrays, strict=True)) | call.options, call.new_out()
        arguments[rng.choice(sorted(names))] = rng.choice([*NONSENSE, *Call(rng).arrays])
        recorded = call.tensor and rng.random() < 0.5
        if recorded:
            call.arrays[0].requires_grad_()
        try:
            eaves.attention(**arguments, out=None if recorded else out)
        except (ValueError, TypeError, MemoryError) as error:
            refusals.append(error)
            assert (plain(out) == 7).all()
        else:
            assert recorded or (plain(out) != 7).all()

    for_all(check)
    assert len(refusals) > CASES / 2


def linear_call(rng):
    """One of the two kernels, its formula, and valid arguments."""
    numbers, tensor = np.random.default_rng(rng.getrandbits(32)), rng.random() < 0.5
    batch, length = rng.choice([1, 2]), rng.choice([0, 1, 1, 2, 17, 70])

    def array(*shape, shaped=lambda x: x):
        return scattered(shaped(numbers.standard_normal(shape)).astype(np.float32), rng, tensor=tensor)

    def sometimes(**options):
        return {name: value for name, value in options.items() if rng.random() < 0.5}

    if rng.random() < 0.5:
        channels, taps = rng.choice([1, 7, 16, 70]), rng.choice([1, 2, 4, 9])
        state = array(batch, taps - rng.choice([0, 1]), channels)
        arguments = {"x": array(batch, length, channels), "weight": array(channels, taps)}
        options = sometimes(bias=array(channels), state=state, activation="silu")
        return eaves.causal_conv1d, linear_reference.convolved, arguments | options
    key_heads, (width, value_width) = rng.choice([1, 2]), rng.choices([1, 3, 16, 33, 64, 72], k=2)
    tokens = batch, key_heads * rng.choice([1, 3]), length
    arguments = {
        "q": array(batch, key_heads, length, width),
        "k": array(batch, key_heads, length, width),
        "v": array(*tokens, value_width),
        "g": array(*tokens, *[width] * rng.choice([0, 1]), shaped=lambda x: -np.exp(3 * x)),
        "beta": array(*tokens, shaped=lambda x: 1 / (1 + np.exp(x))),
        "normalize_qk": True,
    }
    options = sometimes(state=array(*tokens[:2], width, value_width), scale=-0.3)
    return eaves.gated_delta_rule, linear_reference.by_tokens, arguments | options


def test_linear_attention():
    def check(rng):
        kernel, formula, arguments = linear_call(rng)
        expected = formula(**{name: plain(x) if hasattr(x, "shape") else x for name, x in arguments.items()})
        for got, want in zip(kernel(**arguments, threads=rng.choice([None, 3])), expected, strict=True):
            assert_close(plain(got), want, 1e-5)

    for_all(check)


def test_linear_attention_refuses_nonsense_or_else_keeps_its_shapes():
    refusals = []

    def check(rng):
        kernel, _, arguments = linear_call(rng)
        name = rng.choice([*arguments, *kernel.__kwdefaults__])
        arguments[name] = rng.choice([*NONSENSE, *linear_call(rng)[2].values()])
        try:
            out, _ = kernel(**arguments)
        except (ValueError, TypeError, MemoryError) as error:
            refusals.append(error)
        else:
            assert out.shape == arguments.get("v", arguments.get("x")).shape

    for_all(check)
    assert len(refusals) > CASES / 2


@pytest.mark.filterwarnings("ignore:return_lse is deprecated")
def test_flex_attention_reads_captured_tensors_where_they_lie():
    def check(rng):
        numbers = np.random.default_rng(rng.getrandbits(32))
        batch, heads, queries, keys = 2, 2, rng.choice([1, 3, 17, 70]), rng.choice([1, 9, 65, 130])

        def array(*shape, shaped=lambda x: x.astype(np.float32)):
            return scattered(shaped(numbers.standard_normal(shape)), rng, tensor=True)

        table, dense = array(heads, queries + keys - 1), array(batch, heads, queries, keys)
        kinds = array(keys, shaped=lambda x: (x > 0).astype(rng.choice([np.int32, np.int64])))
        shown = array(queries, keys, shaped=lambda x: x > -0.5)
        score_mod = rng.choice(
            [
                lambda s, b, h, i, j: s + table[h, i - j + keys - 1],
                lambda s, b, h, i, j: s + dense[b, h, i, j],
                lambda s, b, h, i, j: s * dense[b, h, i, j] + table[kinds[j], -i],
            ]
        )
        mask_mod = rng.choice([None, lambda b, h, i, j: shown[i, j], lambda b, h, i, j: kinds[j] == i % 2])
        inputs = [array(batch, *last, 8) for last in [(heads, queries), (1, keys), (1, keys)]]
        learned, size = [table.requires_grad_(), dense.requires_grad_()], rng.choice([1, 24, 128])
        flex_reference.check(flex_attention, inputs, score_mod, mask_mod, learned, size)

    for_all(check)
