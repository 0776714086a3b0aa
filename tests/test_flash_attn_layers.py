"""The rotary embeddings and the loss that code imports from flash-attn, against their formulas."""

import pytest
import torch

from eaves.flash_attn import cross_entropy, rotary
from gpu_reference import assert_same_with_gradients, cumulative, turned
from support import assert_close, randn

ANGLES = randn(40, 6, seed=7)
TABLES = ANGLES.cos(), ANGLES.sin()
OFFSETS = torch.tensor([0, 11, 3], dtype=torch.int32)
each_pairing = pytest.mark.parametrize("interleaved", [False, True])
each_offset = pytest.mark.parametrize("offsets", [5, OFFSETS], ids=["one offset", "an offset each"])


def each_turned(sequences, offsets, interleaved, angles=ANGLES):
    starts = torch.as_tensor(offsets).expand(len(sequences)).tolist()
    return [turned(x, angles[at : at + len(x)], interleaved) for x, at in zip(sequences, starts, strict=True)]


def batch_turned(*arguments, **options):
    return torch.stack(each_turned(*arguments, **options))


@each_pairing
@each_offset
@pytest.mark.parametrize("inplace", [False, True])
def test_a_batch_and_packed_sequences(interleaved, offsets, inplace):
    def turn(x, **packing):
        given = x.clone()
        out = rotary.apply_rotary_emb(given, *TABLES, interleaved, inplace, offsets, **packing)
        assert torch.equal(given, out if inplace else x)
        return out

    def packed_turned(x):
        *sequences, spare = x.split([*lengths, 2])
        return torch.cat([*each_turned(sequences, offsets, interleaved), spare])

    lengths = [4, 0, 9]
    assert_same_with_gradients(turn, lambda x: batch_turned(x, offsets, interleaved), randn(3, 9, 2, 16))
    packing = {"cu_seqlens": cumulative(lengths), "max_seqlen": 9}
    assert_same_with_gradients(lambda x: turn(x, **packing), packed_turned, randn(15, 2, 16))


@each_pairing
def test_the_kernel_turns_back_and_rounds_once(interleaved):
    x, options = randn(3, 9, 2, 12), {"interleaved": interleaved, "seqlen_offsets": 2}
    assert_close(
        rotary.apply_rotary(x, *TABLES, conjugate=True, **options), batch_turned(x, 2, interleaved, -ANGLES)
    )
    narrow = x.bfloat16()
    expected = rotary.apply_rotary(narrow.float(), *TABLES, **options).bfloat16()
    assert rotary.apply_rotary(narrow, *TABLES, inplace=True, **options) is narrow
    assert torch.equal(narrow, expected)


@each_pairing
def test_the_plain_forms(interleaved):
    x = randn(3, 40, 2, 12)
    for tables in (TABLES, [table.expand(3, 40, 6) for table in TABLES]):
        assert_close(rotary.apply_rotary_emb_torch(x, *tables, interleaved), batch_turned(x, 0, interleaved))
    right_angles = torch.full((40, 6), torch.pi / 2)
    assert_close(rotary.rotate_half(x, interleaved), batch_turned(x, 0, interleaved, right_angles))


@each_pairing
@each_offset
@pytest.mark.parametrize("form", ["stacked", "grouped", "apart"])
@pytest.mark.parametrize("scale_base", [None, 64])
def test_the_module_turns_q_and_k_in_place(interleaved, offsets, form, scale_base):
    module = rotary.RotaryEmbedding(12, 100, interleaved, scale_base)
    module.inv_freq = module.inv_freq.bfloat16()  # As when a model is cast. It must not be used then.
    heads, pairs = [2, 2, 2] if form == "stacked" else [4, 1, 1], torch.arange(6) / 6
    positions = torch.arange(9 + int(torch.as_tensor(offsets).max()))[:, None]
    angles = positions * 100**-pairs
    # XPos scales by a complex angle.
    decay = ((pairs + 0.4) / 1.4).log() * (positions - len(positions) // 2) / (scale_base or torch.inf)

    def expected(x):
        q, k, v = x.split(heads, 2)
        q, k = (
            batch_turned(y, offsets, interleaved, angles - sign * 1j * decay) for y, sign in ((q, 1), (k, -1))
        )
        return torch.cat([q, k, v], 2)

    def ours(x):
        x = x.clone()
        if form == "stacked":
            out = module(x.unflatten(2, (3, 2)), seqlen_offset=offsets).flatten(2, 3)
        elif form == "grouped":
            out = module(x, seqlen_offset=offsets, num_heads_q=4)
        else:
            q, kv = x.split([4, 2], 2)
            q, kv = module(q, kv.unsqueeze(3), offsets)
            out = torch.cat([q, kv.squeeze(3)], 2)
        assert torch.equal(x, out)
        return out

    with torch.inference_mode():
        ours(randn(3, 9, 6, 16))
    assert_same_with_gradients(ours, expected, randn(3, 9, 6, 16))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seqlen_offsets": 32}, "a row for each"),
        ({"seqlen_offsets": torch.tensor([0, 0, -1])}, "a row for each"),
        ({"seqlen_offsets": torch.tensor([0])}, "seqlen_offsets has shape"),
        ({"seqlen_offsets": 0.5}, "must be int32 or int64"),
        ({"sin": TABLES[1][:20]}, "sin has shape"),
        ({"cos": torch.ones(40, 9), "sin": torch.ones(40, 9)}, "at most 8"),
        ({"cu_seqlens": cumulative([3])}, "x has shape"),
    ],
)
def test_a_refused_rotation_writes_nothing(change, message):
    x = randn(3, 9, 2, 16)
    with pytest.raises((TypeError, ValueError), match=message):
        rotary.apply_rotary(x, **{"cos": TABLES[0], "sin": TABLES[1], **change}, inplace=True)
    assert torch.equal(x, randn(3, 9, 2, 16))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(("smoothing", "scale", "z_scale"), [(0.0, 1.0, 0.0), (0.1, 0.7, 0.01)])
def test_the_loss(reduction, smoothing, scale, z_scale):
    labels = torch.tensor([3, -1, 0, 6], dtype=torch.int32)
    loss = cross_entropy.CrossEntropyLoss(-1, reduction, smoothing, scale, z_scale, return_z_loss=True)

    def expected(logits):
        logits = logits.double() * scale
        lse, chosen = logits.logsumexp(1), logits[range(4), labels]
        z = z_scale * lse**2
        both = torch.stack([lse - (1 - smoothing) * chosen - smoothing * logits.mean(1) + z, z.detach()])
        both = both * (labels >= 0)
        return {"mean": both.sum(1) / 3, "sum": both.sum(1), "none": both}[reduction]

    assert_same_with_gradients(lambda logits: torch.stack(loss(logits, labels)), expected, randn(4, 7))
