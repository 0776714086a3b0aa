"""Tries packed documents on a pair of models from `tiny_families`. tools/test-packing tries all families."""

import torch

from eaves.transformers._caches.packed import cache_among
from tiny_families import alone, call, documents, states
from tiny_models import assert_same

LENGTHS = [5, 7]


def _positions(lengths):
    return torch.cat([torch.arange(length) for length in lengths])[None]


def _expected(eager, lengths, with_positions):
    return torch.cat(
        [
            alone(eager, ids, **{"position_ids": _positions([ids.shape[1]])} if with_positions else {})
            for ids in documents(lengths)
        ],
        1,
    )


def _by_positions(eager, ours):
    got = call(ours, torch.cat(documents(LENGTHS), 1), position_ids=_positions(LENGTHS))
    return states(got), _expected(eager, LENGTHS, True)


def _by_lengths(eager, ours):
    ends = torch.tensor([0, *LENGTHS]).cumsum(0)
    got = call(
        ours, torch.cat(documents(LENGTHS), 1), cu_seq_lens_q=ends, cu_seq_lens_k=ends, use_cache=False
    )
    return states(got), _expected(eager, LENGTHS, False)


def _in_rows(eager, ours):
    rows = [[17, 3, 14], [6, 28]]
    ids = torch.cat([torch.cat(documents(row), 1) for row in rows])
    positions = torch.cat([_positions(row) for row in rows])
    got = call(ours, ids, position_ids=positions, attention_mask=torch.ones_like(ids))
    return states(got), torch.cat([_expected(eager, row, True) for row in rows])


def _step(eager, ours):
    first, last = documents([5, 8])
    prompt = call(ours, torch.cat([first, last[:, :7]], 1), position_ids=_positions(LENGTHS), use_cache=True)
    own = call(eager, last[:, :7], position_ids=_positions([7]), use_cache=True)
    name = next((name for name, value in own.items() if cache_among([value]) is not None), None)
    if name is None:
        return None
    step = {"position_ids": torch.tensor([[7]]), "use_cache": True}
    expected = call(eager, last[:, 7:], **step, **{name: own[name]})
    return states(call(ours, last[:, 7:], **step, **{name: prompt[name]})), states(expected)


CASES = {"positions": _by_positions, "lengths": _by_lengths, "rows": _in_rows, "step": _step}


@torch.no_grad()
def outcome(case, eager, ours):
    """One of "right", "refused: why", "wrong: how" and "none", where the model itself cannot do the case."""
    try:
        results = CASES[case](eager, ours)
    except Exception as error:
        if isinstance(error, ValueError) and "eaves" in str(error):
            return f"refused: {error}"
        try:
            CASES[case](eager, eager)
        except Exception:
            return "none"
        return f"wrong: {type(error).__name__}: {error}"
    if results is None:
        return "none"
    scale = results[1].abs().max().clamp(min=1)
    try:
        assert_same(results[0] / scale, results[1] / scale)
    except AssertionError as error:
        return f"wrong: {' '.join(str(error).split())}"
    return "right"
