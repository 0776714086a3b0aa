"""`eaves.flash_attn` against the meaning that flash-attn 2.8.3 has."""

import pytest
import torch

from eaves import flash_attn
from eaves.flash_attn import bert_padding, flash_attn_with_kvcache
from gpu_reference import (
    assert_same_with_gradients,
    attend_as_flash,
    attend_each,
    attend_packed,
    cumulative,
    in_pages,
    packed,
    turned,
)
from support import assert_close, randn, run_python

QUERIES, KEYS = [5, 40, 9], [5, 150, 6]
LENGTHS = cumulative(QUERIES), cumulative(KEYS), max(QUERIES), max(KEYS)
SLOPES = randn(3, 4, seed=5).abs() / 4
NAMES = {"scale": "softmax_scale", "window": "window_size", "slopes": "alibi_slopes"}
VARIANTS = {
    "plain": {},
    "causal": {"causal": True, "scale": 0.4},
    "window": {"window": (4, 2)},
    "causal window": {"window": (4, 2), "causal": True},
    "open window": {"window": (-1, 3)},
    "softcap": {"softcap": 1.5},
    "slopes": {"slopes": SLOPES[0]},
    "slopes by item": {"slopes": SLOPES, "causal": True, "softcap": 3.0},
}
each_variant = pytest.mark.parametrize("options", VARIANTS.values(), ids=VARIANTS)


def theirs(options):
    return {NAMES.get(name, name): value for name, value in options.items()}


def batched(queries, keys):
    return [x.unflatten(0, (3, -1)) for x in packed([queries] * 3, [keys] * 3)]


def expected(q, k, v, **options):
    results = attend_each(zip(q, k, v, strict=True), meaning=attend_as_flash, **options)
    return [torch.stack(parts) for parts in results]


@each_variant
@pytest.mark.parametrize("lengths", [(7, 20), (20, 7)])
def test_batches(options, lengths):
    assert_same_with_gradients(
        lambda *qkv: flash_attn.flash_attn_func(*qkv, **theirs(options)),
        lambda *qkv: expected(*qkv, **options)[0],
        *batched(*lengths),
    )


@each_variant
def test_packed_sequences(options):
    assert_same_with_gradients(
        lambda *qkv: flash_attn.flash_attn_varlen_func(*qkv, *LENGTHS, **theirs(options)),
        lambda *qkv: attend_packed(*qkv, QUERIES, KEYS, **options)[0],
        *packed(QUERIES, KEYS),
    )


@each_variant
def test_packed_queries_over_pages(options):
    q, k, v = packed(QUERIES, KEYS)
    *pools, table = in_pages([k.split(KEYS), v.split(KEYS)], 16)
    out = flash_attn.flash_attn_varlen_func(q, *pools, *LENGTHS, block_table=table, **theirs(options))
    assert_close(out, attend_packed(q, k, v, QUERIES, KEYS, **options)[0])


# Around the 7 keys of the longest sequence, which has more queries.
EDGES = [
    {"window": (left, right), "causal": causal, "slopes": slopes}
    for left in (-1, 2, 6, 7)
    for right in (-1, 0, 6, 7)
    for causal in (False, True)
    for slopes in (None, SLOPES[0], SLOPES)
]


def assert_all_close(results, references, options):
    for ours, reference in zip(results[:2], references, strict=True):
        torch.testing.assert_close(ours, reference.float(), atol=2e-5, rtol=1e-5, msg=str(options))


@pytest.mark.parametrize("lengths", [(20, 7), (3, 7), (1, 7), (2, 0)])
def test_wide_windows_empty_rows_and_causal_alibi_in_a_batch(lengths):
    q, k, v = batched(*lengths) if lengths[1] else (batched(2, 1)[0], *torch.zeros(2, 3, 0, 2, 16))
    for options in EDGES:
        results = flash_attn.flash_attn_func(q, k, v, return_attn_probs=True, **theirs(options))
        references = expected(q, k, v, **options)
        assert_all_close(results, references, options)
        assert_close(flash_attn.flash_attn_func(q, k, v, **theirs(options)), references[0])


@pytest.mark.parametrize(("stated", "most_keys"), [(7, 7), (9, 9), (torch.tensor(9), 9), (0, 7), (None, 7)])
@pytest.mark.parametrize("paged", [False, True])
def test_the_same_in_packed_sequences(stated, most_keys, paged):
    queries, keys = [20, 4, 3], [7, 0, 5]
    q, k, v = packed(queries, keys)
    *stored, table = in_pages([k.split(keys), v.split(keys)], 4) if paged else (k, v, None)
    lengths = cumulative(queries), cumulative(keys), 20, stated
    for options in EDGES if stated == 7 else EDGES[::5]:
        results = flash_attn.flash_attn_varlen_func(
            q, *stored, *lengths, return_attn_probs=True, block_table=table, **theirs(options)
        )
        references = attend_packed(
            q, k, v, queries, keys, meaning=attend_as_flash, most_keys=most_keys, **options
        )
        assert_all_close(results, references, options)


def test_the_same_in_a_cache_with_left_padding():
    (q, k, v), first, ends = batched(3, 7), [0, 2, 4], [7, 6, 4]
    step = {
        "cache_leftpad": torch.tensor(first),
        "cache_seqlens": torch.tensor(ends),
        "return_softmax_lse": True,
    }
    kept = [[row[at:end] for row, at, end in zip(x, first, ends, strict=True)] for x in (k, v)]
    for options in EDGES:
        results = flash_attn_with_kvcache(q, k, v, **step, **theirs(options))
        assert_all_close(results, expected(q, *kept, most_keys=7, **options), options)


def test_a_window_as_long_as_the_cache_leaves_all_queries_at_one_position():
    (q, k, v), angles = batched(3, 3), randn(8, 4)
    step = {"rotary_cos": angles.cos(), "rotary_sin": angles.sin(), "cache_seqlens": 0}
    none, wide, narrower = (
        flash_attn_with_kvcache(q, *torch.zeros(2, 3, 8, 2, 16), k, v, window_size=window, **step)
        for window in [(-1, -1), (8, 8), (7, 8)]
    )
    assert torch.equal(wide, none) and not torch.allclose(narrower, none)


def test_a_graph_has_the_conventions_and_is_not_tied_to_its_lengths():
    class Windowed(torch.nn.Module):
        def forward(self, x):
            return flash_attn.flash_attn_func(x, x, x, window_size=(8, 8))

    length = {"x": {1: torch.export.Dim("length", max=1000)}}
    program = torch.export.export(Windowed(), (randn(1, 20, 2, 8),), dynamic_shapes=length).module()
    assert torch.equal(program(randn(1, 5, 2, 8)), Windowed()(randn(1, 5, 2, 8)))

    arguments = *packed([20, 4], [7, 0]), cumulative([20, 4]), cumulative([7, 0]), 20, 7
    compiled = torch.compile(flash_attn.flash_attn_varlen_func, fullgraph=True, backend="eager")
    for window in [(7, 7), (7, 0)]:
        options = {"window_size": window, "alibi_slopes": SLOPES[0], "return_attn_probs": True}
        results = compiled(*arguments, **options)
        assert_all_close(results, flash_attn.flash_attn_varlen_func(*arguments, **options)[:2], options)


def test_the_stacked_forms_take_the_same_options_in_the_same_order():
    qkv, (cu, most) = randn(3, 10, 3, 4, 16), (cumulative([10] * 3), 10)
    flat = qkv.flatten(0, 1)
    options = 0.0, 0.4, True, (4, -1), 2.0, SLOPES[0], True, True
    out, lse = expected(*qkv.unbind(2), scale=0.4, causal=True, window=(4, -1), softcap=2.0, slopes=SLOPES[0])
    for got in (
        flash_attn.flash_attn_func(*qkv.unbind(2), *options),
        flash_attn.flash_attn_qkvpacked_func(qkv, *options),
        flash_attn.flash_attn_kvpacked_func(qkv[:, :, 0], qkv[:, :, 1:], *options),
    ):
        assert_close(got[0], out)
        assert_close(got[1], lse)
    for got in (
        flash_attn.flash_attn_varlen_qkvpacked_func(flat, cu, most, *options),
        flash_attn.flash_attn_varlen_kvpacked_func(flat[:, 0], flat[:, 1:], cu, cu, most, most, *options),
    ):
        assert_close(got[0], out.flatten(0, 1))
        assert_close(got[1], lse.transpose(0, 1).flatten(1))


def test_dropout_follows_torchs_seed_and_keeps_the_mean():
    q, v = torch.zeros(1, 200, 2, 8), torch.ones(1, 200, 2, 8)
    outs = []
    for _ in range(2):
        torch.manual_seed(0)
        outs.append(flash_attn.flash_attn_func(q, q, v, 0.5))
    assert torch.equal(*outs)
    assert abs(outs[0].mean() - 1) < 0.02 < outs[0].std()


@each_variant
@pytest.mark.parametrize("storage", ["rows", "chosen rows", "pages"])
@pytest.mark.parametrize("interleaved", [None, False, True])
def test_a_step_updates_the_cache_in_place(options, storage, interleaved):
    before, (q, k, v), angles = [0, 17, 30], batched(3, 3), randn(48, 4, seed=6)
    old = [[randn(count, 2, 16, seed=count + half) for count in before] for half in (0, 1)]
    step = {"cache_seqlens": torch.tensor(before, dtype=torch.int32), **theirs(options)}
    final_q, final_k = list(q), list(k)
    if interleaved is not None:
        step |= {"rotary_cos": angles.cos(), "rotary_sin": angles.sin(), "rotary_interleaved": interleaved}
        spread = 3 if "causal" in options or "window" in options else 1
        final_q = [turned(x, angles[at : at + spread], interleaved) for x, at in zip(q, before, strict=True)]
        final_k = [turned(x, angles[at : at + 3], interleaved) for x, at in zip(k, before, strict=True)]
    final = [
        list(map(torch.cat, zip(half, new, strict=True))) for half, new in zip(old, (final_k, v), strict=True)
    ]

    *want, table = in_pages(final, 8 if storage == "pages" else 40)
    empty = [[torch.cat([x, torch.full_like(k[0], torch.nan)]) for x in half] for half in old]
    *caches, _ = in_pages(empty, want[0].shape[1])
    if storage == "rows":
        caches, want = ([x[table[:, 0]] for x in pair] for pair in (caches, want))
    else:
        step |= {"block_table": table} if storage == "pages" else {"cache_batch_idx": table[:, 0]}
    results = flash_attn_with_kvcache(q, *caches, k, v, return_softmax_lse=True, **step)
    for ours, reference in zip(
        [*results, *caches], [*expected(final_q, *final, most_keys=40, **options), *want], strict=True
    ):
        assert_close(ours, reference)
    assert step["cache_seqlens"].tolist() == before


def test_reading_a_cache_whole_by_one_length_and_after_left_padding():
    q, k, v = batched(2, 12)
    assert_close(flash_attn_with_kvcache(q, k, v), expected(q, k, v)[0])
    assert_close(flash_attn_with_kvcache(q, k, v, cache_seqlens=7), expected(q, k[:, :7], v[:, :7])[0])
    first = [0, 3, 9]
    out = flash_attn_with_kvcache(q, k, v, cache_leftpad=torch.tensor(first), causal=True)
    kept = ([row[at:] for row, at in zip(x, first, strict=True)] for x in (k, v))
    assert_close(out, expected(q, *kept, causal=True)[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cache_seqlens": 11}, "must fit in the cache"),
        ({"cache_seqlens": -1}, "must not be negative"),
        ({"cache_seqlens": None}, "cache_seqlens must be given"),
        ({"cache_batch_idx": torch.tensor([0, 1, 3])}, "must name rows of the cache"),
        ({"block_table": torch.tensor([[0], [1], [3]])}, "must name a page"),
        ({"k": torch.zeros(3, 2, 2, 16).half()}, "k is torch.float16"),
        ({"v": None}, "v must be a tensor"),
        ({"rotary_cos": torch.ones(5, 4), "rotary_sin": torch.ones(5, 4)}, "a row for each new position"),
        ({"alibi_slopes": torch.ones(3)}, "alibi_slopes has shape"),
        ({"softmax_scale": "a half"}, "scale"),
    ],
)
def test_a_refused_step_leaves_the_cache_alone(change, message):
    (q, k, v), (_, *caches) = batched(2, 2), batched(2, 12)
    kept = [x.clone() for x in caches]
    with pytest.raises((TypeError, ValueError), match=message):
        flash_attn_with_kvcache(q, *caches, **{"k": k + 1, "v": v + 1, "cache_seqlens": 4, **change})
    assert all(map(torch.equal, caches, kept))


def test_what_cannot_be_honoured_is_an_error():
    q, k, v = batched(2, 12)
    with pytest.raises(ValueError, match="return_attn_probs with dropout"):
        flash_attn.flash_attn_func(q, k, v, 0.1, return_attn_probs=True)
    out = flash_attn_with_kvcache(q.requires_grad_(), k, v)
    with pytest.raises(NotImplementedError, match="no backward pass"):
        out.sum().backward()


def test_padding_helpers():
    states, mask = randn(2, 4, 3), torch.tensor([[1, 1, 0, 0], [0, 1, 1, 1]])
    tokens, indices, cu, longest, used = bert_padding.unpad_input(states, mask)
    assert (indices.tolist(), cu.tolist(), longest, used.tolist()) == ([0, 1, 5, 6, 7], [0, 2, 5], 3, [2, 3])
    assert cu.dtype == torch.int32
    assert torch.equal(bert_padding.pad_input(tokens, indices, 2, 4), states * mask[..., None])
    lengths = torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]])
    _, indices, cu, longest = bert_padding.unpad_input_for_concatenated_sequences(states, lengths)
    assert (indices.tolist(), cu.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 7], 4)


def test_install_is_explicit_and_leaves_transformers_working():
    code = """
        import importlib.util, eaves.flash_attn
        print(importlib.util.find_spec("flash_attn"))
        eaves.flash_attn.install()
        eaves.flash_attn.install()
        from flash_attn import flash_attn_func
        from flash_attn.bert_padding import pad_input
        from flash_attn.flash_attn_interface import flash_attn_varlen_func
        from transformers.utils import is_flash_attn_2_available
        print(flash_attn_func is eaves.flash_attn.flash_attn_func, is_flash_attn_2_available())
        from flash_attn.layers.rotary import RotaryEmbedding, apply_rotary_emb
        from flash_attn.losses.cross_entropy import CrossEntropyLoss
        from flash_attn.ops.triton.cross_entropy import cross_entropy_loss
        import flash_attn.ops.triton.rotary, importlib.metadata
        print(flash_attn.ops.triton.rotary.apply_rotary is eaves.flash_attn.rotary.apply_rotary)
        print(importlib.metadata.version("flash_attn"), importlib.util.find_spec("flash_attn.ops.rms_norm"))
    """
    assert run_python(code).split() == ["None", "True", "False", "True", "2.8.3", "None"]


def test_install_will_not_hide_the_real_package(tmp_path, monkeypatch):
    (tmp_path / "flash_attn.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(RuntimeError, match="will not hide"):
        flash_attn.install()
