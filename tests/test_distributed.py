"""`eaves.distributed.attention` in three real processes, joined by gloo on loopback."""

import datetime
import multiprocessing
import os
import sys

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import eaves.distributed
import reference

RANKS, QUERIES, KEYS = 3, 5, 90
PATIENCE = 120

torch.manual_seed(0)
Q, K, V = torch.randn(2, 4, QUERIES, 8), torch.randn(2, 2, KEYS, 8), torch.randn(2, 2, KEYS, 6)
SINKS = torch.tensor([-1.0, 0.0, 2.0, 5.0])
OPTIONS = {
    "plain": {},
    "causal": {"causal": True},
    "window": {"window": (20, 1), "q_offset": 30},
    "sinks": {"causal": True, "sinks": SINKS, "softcap": 2.0, "scale": 0.9},
    "lengths": {"causal": True, "kv_lens": [3, 71], "alibi_slopes": [0.5, 0.25, 0.1, 0.0]},
    "blind rows": {"causal": True, "q_offset": torch.tensor([-3, -9]), "sinks": SINKS},
    "mask and bias": {"mask": torch.rand(2, 1, 1, KEYS) < 0.6, "bias": torch.randn(4, QUERIES, KEYS)},
    "rows of the lowest bias": {"bias": torch.tensor([0, torch.finfo().min, 0, -1e30, 0])[:, None]},
    "mask of rows": {"mask": torch.tensor([True, False, True, True, False])[:, None]},
}


def serve(rank, rendezvous, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=PATIENCE)
    dist.init_process_group("gloo", f"file://{rendezvous}", timeout, RANKS, rank)
    outer_ranks = dist.new_group([0, 2])
    while (call := pipe.recv()) is not None:
        if call.pop("in_subgroup", False):
            call["group"] = outer_ranks
        try:
            with torch.autocast("cpu", enabled=call.pop("under_autocast", False)):
                pipe.send(eaves.distributed.attention(**call))
        except Exception as error:
            pipe.send((type(error), str(error)))
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def on_ranks(tmp_path_factory):
    """A function that makes one call on each rank, and returns each one's result or (error type, text)."""
    context, rendezvous = multiprocessing.get_context("spawn"), tmp_path_factory.mktemp("gloo") / "store"
    pipes, far_ends = zip(*(context.Pipe() for _ in range(RANKS)), strict=True)
    processes = [context.Process(target=serve, args=(r, rendezvous, far_ends[r])) for r in range(RANKS)]
    for process in processes:
        process.start()

    def run(calls):
        for pipe, call in zip(pipes, calls, strict=True):
            pipe.send(call)
        assert all(pipe.poll(PATIENCE) for pipe in pipes), "a rank hangs"
        return [pipe.recv() for pipe in pipes]

    yield run
    for pipe in pipes:
        pipe.send(None)
    for process in processes:
        process.join(10)
        process.kill()


def sharded(lengths=(17, 70, 3), dtype=torch.float32, **options):
    shards = zip(K.to(dtype).split(lengths, 2), V.to(dtype).split(lengths, 2), strict=True)
    return [{"q": Q.to(dtype), "k_shard": k, "v_shard": v, **options} for k, v in shards]


@pytest.mark.parametrize("lengths", [(17, 70, 3), (0, 88, 2), (1, 0, 89), (90, 0, 0)], ids=str)
@pytest.mark.parametrize("case", OPTIONS)
def test_every_rank_gets_attention_over_the_joined_keys(on_ranks, lengths, case):
    results = on_ranks(sharded(lengths, return_lse=True, **OPTIONS[case]))
    assert_close(results[0], [part.float() for part in reference.attention(Q, K, V, **OPTIONS[case])])
    assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_the_result_is_rounded_once_to_the_querys_dtype(on_ranks, dtype):
    want = reference.attention(Q.to(dtype), K.to(dtype), V.to(dtype))[0].to(dtype)
    assert_close(on_ranks(sharded(dtype=dtype, compute="auto" if dtype.itemsize == 8 else "f32"))[0], want)


def test_autocast_is_as_if_the_inputs_were_cast(on_ranks):
    cast = on_ranks(sharded(dtype=torch.bfloat16))
    assert_close(on_ranks(sharded(under_autocast=True)), cast, rtol=0, atol=0)


def test_no_keys_anywhere(on_ranks):
    calls = [{"q": Q, "k_shard": K[:, :, :0], "v_shard": V[:, :, :0]}] * RANKS
    assert_close(on_ranks(calls), [torch.zeros(2, 4, QUERIES, 6)] * RANKS)


def test_out_and_out_dtype(on_ranks):
    calls, out = sharded(), torch.zeros(2, 4, QUERIES, 6).share_memory_()
    calls[0]["out"], calls[1]["out_dtype"] = out, torch.float16
    want = reference.attention(Q, K, V)[0]
    assert_close(on_ranks(calls)[1], want.half())
    assert_close(out, want.float())


def test_a_subgroup(on_ranks):
    first, outsider, last = on_ranks(sharded((40, 0, 50), causal=True, in_subgroup=True))
    assert_close([first, last], [reference.attention(Q, K, V, causal=True)[0].float()] * 2)
    assert outsider == (ValueError, "group must include this process, but rank 1 is not in it")


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        ({"k_shard": "keys"}, "k_shard"),
        ({"k_shard": torch.zeros(2, 2, 70, 7)}, "7"),
        ({"v_shard": torch.zeros(2, 2, 69, 6)}, "69"),
        ({"q": Q.clone().requires_grad_()}, "inference only"),
        ({"dropout_p": 0.1}, "inference only"),
        ({"casual": True}, "casual"),
        ({"out": torch.zeros(3)}, "out must have shape"),
    ],
)
def test_one_ranks_bad_input_fails_all_and_leaves_them_usable(on_ranks, fault, named):
    calls = sharded()
    calls[1] |= fault
    first, (kind, message), last = on_ranks(calls)
    assert issubclass(kind, ValueError | TypeError)
    assert named in message
    assert first == last == (RuntimeError, f"attention failed on rank 1 with {kind.__name__}: {message}")
    assert_close(on_ranks(sharded())[1], reference.attention(Q, K, V)[0].float())


@pytest.mark.parametrize("difference", [{"q": Q[:, :, :2]}, {"causal": True}, {"sinks": SINKS}])
def test_ranks_that_disagree_all_fail(on_ranks, difference):
    calls = sharded()
    calls[2] |= difference
    for kind, message in on_ranks(calls):
        assert kind is ValueError
        assert "must agree on all ranks" in message


@pytest.mark.parametrize("options", [{"kv_lens": KEYS + 1}, {"mask": torch.ones(70, dtype=torch.bool)}])
def test_lengths_and_masks_refer_to_the_joined_keys(on_ranks, options):
    for kind, message in on_ranks(sharded(**options)):
        assert kind is ValueError
        assert "90 keys of all ranks" in message
