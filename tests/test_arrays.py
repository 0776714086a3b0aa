"""Arrays of every kind and state, as inputs and as `out`."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import eaves
from support import qkv

Q, K, V = qkv()
EXPECTED = eaves.attention(Q, K, V)


class Producer:
    """An array that offers nothing but DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class LegacyProducer(Producer):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


class StandardProducer(Producer):
    def __array_namespace__(self):
        return type(self)

    @classmethod
    def from_dlpack(cls, array):
        return cls(np.from_dlpack(array))


def read_only(x):
    return np.broadcast_to(x.numpy(), x.shape)


def misaligned(x):
    return np.frombuffer(bytearray(b"\0" + x.numpy().tobytes()), np.float32, offset=1).reshape(x.shape)


def misaligned_tensor(x):
    return torch.frombuffer(bytearray(b"\0" + x.numpy().tobytes()), dtype=x.dtype, offset=1).view(x.shape)


def odd_strides(x):
    records = np.zeros(x.shape, [("value", np.float32), ("tag", np.uint8)])
    records["value"] = x.numpy()
    return records["value"]


def byte_swapped(x):
    return x.numpy().astype(np.dtype(np.float32).newbyteorder())


def lazily_negated(x):
    return torch.complex(x, -x).conj().imag


NOT_WRITABLE = [read_only, misaligned, misaligned_tensor, odd_strides, byte_swapped, lazily_negated]
KINDS = [torch.Tensor.numpy, Producer, LegacyProducer, *NOT_WRITABLE]


@pytest.mark.parametrize("convert", KINDS, ids=lambda convert: convert.__name__)
def test_every_kind_of_input_gives_the_same_bits(convert):
    q, k, v = map(convert, (Q, K, V))
    for out in (eaves.attention(q, k, v), eaves.scaled_dot_product_attention(q, k, v, enable_gqa=True)):
        assert type(out) is (torch.Tensor if isinstance(q, torch.Tensor) else np.ndarray)
        assert torch.equal(torch.as_tensor(out), EXPECTED)


def test_a_standard_producer_gets_its_own_kind_back():
    out = eaves.attention(StandardProducer(Q), K, V)
    assert isinstance(out, StandardProducer)
    np.testing.assert_array_equal(out.array, EXPECTED.numpy())


@pytest.mark.parametrize(("ours", "torchs"), [(ml_dtypes.bfloat16, torch.bfloat16), (np.float16, torch.half)])
def test_sixteen_bit_numpy_arrays(ours, torchs):
    out = eaves.attention(*(x.numpy().astype(ours) for x in (Q, K, V)))
    assert out.dtype == ours
    expected = eaves.attention(*(x.to(torchs) for x in (Q, K, V)))
    np.testing.assert_array_equal(out.astype(np.float32), expected.float().numpy())


def test_a_numpy_result_has_the_axis_order_of_the_query():
    q = Q.permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3).numpy()
    out = eaves.attention(q, K, V)
    assert out.strides == q.strides
    np.testing.assert_array_equal(out, EXPECTED.numpy())


@pytest.mark.parametrize("convert", [list, tuple, np.uint8, torch.tensor, lambda x: Producer(np.array(x))])
def test_short_lists_may_be_of_any_kind(convert):
    expected = torch.cat([eaves.attention(Q[:1], K[:1], V[:1], kv_lens=7), EXPECTED[1:]])
    assert torch.equal(eaves.attention(Q, K, V, kv_lens=convert([7, 21])), expected)


@pytest.mark.parametrize("convert", [torch.Tensor.detach, torch.Tensor.numpy, lambda x: Producer(x.numpy())])
def test_out_is_written_in_place_and_returned(convert):
    buffer = torch.zeros(2, 4, 9, 32)
    out = convert(buffer[..., ::2])
    assert eaves.attention(Q, K, V, out=out) is out
    assert torch.equal(buffer[..., ::2], EXPECTED)
    assert not buffer[..., 1::2].any()


def test_autograd_notices_a_write_to_out():
    weight, out = torch.ones((), requires_grad=True), torch.ones_like(Q)
    loss = (weight * out).sum()
    eaves.attention(Q, K, V, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("convert", [*NOT_WRITABLE, lambda x: Producer(read_only(x))])
def test_an_out_that_cannot_be_written_in_place_is_refused(convert):
    with pytest.raises(ValueError, match=r"out is .*writable in place"):
        eaves.attention(Q, K, V, out=convert(torch.zeros_like(Q)))


@pytest.mark.parametrize("convert", [LegacyProducer, torch.utils.dlpack.to_dlpack])
def test_an_out_that_does_not_say_that_it_is_writable_is_refused(convert):
    # JAX exports its immutable arrays in this way.
    out, cache = torch.zeros_like(Q), eaves.KVCache(2, 2, 16, dtype="float32")
    cache.append(K, V)
    for call in (partial(eaves.attention, Q, K, V), partial(cache.attend, Q)):
        with pytest.raises(ValueError, match="out is possibly immutable"):
            call(out=convert(out))
    assert not out.any()


def test_a_recorded_call_writes_only_into_a_tensor():
    with pytest.raises(TypeError, match="out must be a tensor"):
        make_fx(lambda q: eaves.attention(q, K, V, out=np.zeros_like(Q.numpy())))(Q)


def masked(values):
    array = np.ma.array(np.array(values))
    array[(0,) * array.ndim] = np.ma.masked
    return array


MASKABLE = {
    "q": Q.numpy(),
    "k": K.numpy(),
    "v": V.numpy(),
    "mask": np.ones((9, 21), bool),
    "bias": np.ones((9, 21), np.float32),
    "out": np.zeros_like(Q.numpy()),
    "page_table": [[0], [1]],
    "kv_lens": [3, 4],
    "q_offset": 2,
    "sinks": [1.0] * 4,
    "scale": 0.5,
    "seed": 1,
    "threads": 1,
}


@pytest.mark.parametrize("name", MASKABLE)
def test_masked_elements_are_refused_in_any_argument(name):
    arguments = {"q": Q, "k": K, "v": V, "kv_lens": 21, name: masked(MASKABLE[name])}
    with pytest.raises(TypeError, match=f"^{name} is a masked array"):
        eaves.attention(**arguments)
    if name not in ("q", "k", "v", "out", "page_table"):
        with pytest.raises(TypeError, match=f"^{name} is a masked array"):
            eaves.attention(**arguments | {"q": Q.clone().requires_grad_()})


def test_masked_elements_are_refused_by_every_function():
    q, k, v = (x.numpy() for x in (Q, K, V))
    calls = [
        lambda: eaves.scaled_dot_product_attention(q, masked(k), v, enable_gqa=True),
        lambda: eaves.scaled_dot_product_attention(masked(q[:, :1]), k, v),
        lambda: eaves.attention(q, k, v, window=(masked(3), 0)),
        lambda: eaves.attention(q, k, v, kv_lens=1, page_table=[masked([0]), [1]]),
        lambda: eaves.explain(q, masked(k), v),
        lambda: eaves.merge([masked(q)], [q[..., 0]]),
        lambda: eaves.KVCache(2, 2, 16, dtype="float32").append(k, masked(v)),
    ]
    for call in calls:
        with pytest.raises(TypeError, match="is a masked array"):
            call()


def test_a_masked_array_in_which_nothing_is_masked_is_its_data():
    assert torch.equal(eaves.attention(Q, np.ma.masked_invalid(K.numpy()), V), EXPECTED)


@pytest.mark.parametrize("out", [Q, torch.zeros(16).expand_as(Q)], ids=["an input", "itself"])
def test_an_out_that_overlaps_is_refused(out):
    with pytest.raises(ValueError, match="overlap"):
        eaves.attention(Q, K, V, out=out)


@pytest.mark.parametrize("nbytes", [0, 64])
def test_freed_or_shrunken_storage_is_refused(nbytes):
    k = torch.cat([K, K])[2:]
    k.untyped_storage().resize_(nbytes)
    with pytest.raises((ValueError, TypeError), match=r"^k"):
        eaves.attention(Q, k, V)


def test_tensors_without_dense_cpu_data_are_refused():
    for k in (K.to("meta"), K.to_sparse()):
        with pytest.raises((ValueError, TypeError), match=r"^k .*CPU"):
            eaves.attention(Q, k, V)
    with pytest.raises((ValueError, TypeError), match=r"^k "):
        eaves.explain(Q, FakeTensorMode().from_tensor(K), V)


def test_a_result_too_large_to_allocate_is_an_error():
    with pytest.raises((MemoryError, RuntimeError), match="allocate"):
        eaves.attention(Q[:1].expand(1 << 30, 4, 9, 16), K[:1], V[:1, ..., :1].expand(1, 2, 21, 1 << 14))
