"""The registered mask and attention functions, against transformers' own masks."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from transformers import masking_utils as stock

import reference
from eaves.transformers._attention.function import attention_forward
from eaves.transformers._attention.mask import StructuredMask, make_mask

TOKENS = torch.arange(32).view(2, 16)
PATTERNS = [
    lambda size: stock.causal_mask_function,
    lambda size: stock.bidirectional_mask_function,
    stock.sliding_window_causal_mask_function,
    stock.sliding_window_bidirectional_mask_function,
    lambda size: stock.chunked_causal_mask_function(size, torch.tensor([0, 1])),
    lambda size: stock.chunked_causal_mask_function(size, torch.tensor([0, 0])),
    lambda size: stock.and_masks(
        stock.sliding_window_causal_mask_function(3), stock.packed_sequence_mask_function(TOKENS // size)
    ),
    lambda size: stock.packed_sequence_mask_function(TOKENS % size),
    lambda size: stock.or_masks(stock.causal_mask_function, stock.sliding_window_bidirectional_overlay(size)),
    lambda size: stock.and_masks(stock.sliding_window_overlay(size), lambda b, h, q, k: k % 2 == 0),
]


def inputs(queries, keys):
    torch.manual_seed(0)
    return torch.randn(2, 4, queries, 8), torch.randn(2, 2, keys, 8), torch.randn(2, 2, keys, 8)


def assert_attends_as(qkv, mask, expected_options, **options):
    out, weights = attention_forward(torch.nn.Module(), *qkv, mask, **options)
    assert weights is None
    assert out.is_contiguous()
    assert_close(out, reference.attention(*qkv, **expected_options)[0].float().transpose(1, 2))


@settings(max_examples=300, deadline=None, derandomize=True)
@given(
    pattern=st.sampled_from(PATTERNS),
    size=st.integers(1, 6),
    lengths=st.tuples(st.integers(1, 6), st.integers(1, 9)),
    offsets=st.tuples(st.integers(0, 9), st.integers(0, 4)),
    padding=st.none() | st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=14),
)
def test_structure_and_dense_form_both_mean_the_stock_mask(pattern, size, lengths, offsets, padding):
    request = (2, *lengths, *offsets, pattern(size), padding and torch.tensor(padding).T)
    mask = make_mask(*request, local_size=size)
    assert_attends_as(inputs(*lengths), mask, {"mask": stock.sdpa_mask(*request, allow_is_causal_skip=False)})
    assert torch.equal(mask + 0, stock.eager_mask(*request))


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("size", [2, 5, 16])
def test_the_same_for_a_whole_prompt(pattern, size):
    request = (2, 16, 16, 0, 0, pattern(size))
    mask = make_mask(*request)
    assert_attends_as(inputs(16, 16), mask, {"mask": stock.sdpa_mask(*request, allow_is_causal_skip=False)})
    assert torch.equal(mask + 0, stock.eager_mask(*request))


def spans(size):
    return st.lists(st.integers(0, size), min_size=2, max_size=2, unique=True).map(
        lambda x: slice(*sorted(x))
    )


@settings(max_examples=100, deadline=None, derandomize=True)
@given(
    pattern=st.sampled_from(PATTERNS),
    size=st.integers(1, 6),
    block=st.tuples(spans(2), st.just(slice(None)), spans(16), spans(16)),
    again=st.sampled_from([(...,), (..., slice(-3, None), slice(None)), (..., slice(2))]),
    padding=st.sampled_from([None, TOKENS % 5 > 0]),
)
def test_a_block_of_a_mask_keeps_its_structure(pattern, size, block, again, padding):
    request = (2, 16, 16, 0, 0, pattern(size), padding)
    mask = make_mask(*request)[block][again]
    qkv = [x[block[0]] for x in inputs(*mask.shape[2:])]
    assert_attends_as(
        qkv, mask, {"mask": stock.sdpa_mask(*request, allow_is_causal_skip=False)[block][again]}
    )
    assert type(mask) is StructuredMask
    assert torch.equal(mask + 0, stock.eager_mask(*request)[block][again])


def test_a_mask_and_its_blocks_share_writes():
    shown = torch.ones(4, 4, dtype=torch.bool).tril()
    shown[2] = True
    for writes_to_block in (False, True):
        mask = make_mask(2, 4, 4)
        block = mask.narrow(-2, 2, 2)
        (block[:, :, :1] if writes_to_block else mask[:, :, 2:3]).fill_(0)
        assert_attends_as(inputs(4, 4), mask, {"mask": shown})
        assert_attends_as(inputs(2, 4), block, {"mask": shown[2:]})


def test_later_changes_to_offset_and_padding_do_not_reach_the_mask():
    offset, padding = torch.tensor(1), torch.tensor([[False, True, True, True, True]] * 2)
    mask = make_mask(2, 2, 5, q_offset=offset, attention_mask=padding)
    expected = {"causal": True, "q_offset": 1, "mask": padding.clone()[:, None, None]}
    offset += 2
    padding.fill_(True)
    assert_attends_as(inputs(2, 5), mask, expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_through_a_view_of_the_mask_counts(mode):
    with mode():
        mask = make_mask(2, 4, 4)
        mask[:, :, 0].fill_(0)
        shown = torch.ones(4, 4, dtype=torch.bool).tril()
        shown[0] = True
        assert_attends_as(inputs(4, 4), mask, {"mask": shown})


def test_passing_a_mask_on_builds_nothing():
    mask = make_mask(1, 2**20, 2**20)
    assert mask.contiguous().to("cpu").to(torch.float32) is mask
    assert (mask.shape, mask.ndim, mask.size(2)) == ((1, 1, 2**20, 2**20), 4, 2**20)
    assert mask[:, :, -5:, : 2**19].shape == (1, 1, 5, 2**19)


def test_no_mask_means_top_left_causality_and_no_window():
    options = {"is_causal": True, "sliding_window": 2}
    assert_attends_as(inputs(4, 7), None, {"causal": True, "q_offset": 0}, **options)
    assert_attends_as(inputs(1, 7), None, {}, **options)
    assert_attends_as(inputs(7, 7), None, {}, sliding_window=2)


@pytest.mark.parametrize("index_heads", [(), (4,)])
def test_indices_select_among_the_keys_that_the_mask_shows(index_heads):
    qkv = inputs(6, 6)
    indices = torch.randint(-1, 7, (2, *index_heads, 6, 3), dtype=torch.int32)
    selected = (indices[..., None] == torch.arange(6)).any(-2).view(2, -1, 6, 6)
    assert_attends_as(qkv, make_mask(2, 6, 6), {"causal": True, "mask": selected}, indices=indices)


def test_block_indices_are_refused_beside_a_mask_too():
    with pytest.raises(ValueError, match="block_indices"):
        attention_forward(torch.nn.Module(), *inputs(2, 2), make_mask(2, 2, 2), block_indices=torch.ones(4))


def test_a_module_in_evaluation_drops_nothing():
    out, _ = attention_forward(torch.nn.Module().eval(), *inputs(4, 7), None, dropout=0.5)
    assert_close(out, reference.attention(*inputs(4, 7))[0].float().transpose(1, 2))


def test_a_plain_mask_suits_a_pruned_layer_and_a_padded_one_does_not():
    assert_attends_as(inputs(1, 5), make_mask(2, 1, 9, q_offset=8), {})
    assert_attends_as(inputs(4, 4), make_mask(2, 9, 9), {"causal": True})
    padded = make_mask(2, 1, 9, q_offset=8, attention_mask=torch.arange(9).expand(2, 9) > 0)
    with pytest.raises(ValueError, match="broadcast"):
        attention_forward(torch.nn.Module(), *inputs(1, 5), padded)


@pytest.mark.parametrize("name", ["head_mask", "indices", "block_indices"])
def test_a_feature_that_cannot_be_honoured_is_an_error(name):
    with pytest.raises(ValueError, match="cannot honour"):
        attention_forward(torch.nn.Module(), *inputs(2, 2), None, **{name: torch.ones(4)})


def test_an_export_to_onnx_is_refused(tmp_path):
    class Layer(torch.nn.Module):
        def forward(self, q, k, v):
            return attention_forward(self, q, k, v)[0]

    with pytest.raises(ValueError, match="export to ONNX"):
        torch.onnx.export(Layer(), inputs(2, 2), tmp_path / "layer.onnx", dynamo=False)
