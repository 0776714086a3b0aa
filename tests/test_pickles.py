"""Pickles of the public objects other than caches, and of the functions that a saved model may hold.

This file wrote the old one: run it with that commit's eaves, and the path as its argument.
"""

import pickle
import pickletools
import sys
from pathlib import Path

import numpy as np
import pytest

import eaves
import eaves.flash_attn
import eaves.torch

X = np.sin(np.arange(2 * 64, dtype=np.float32)).reshape(2, 64)
RELEASED = Path(__file__).parent / "released/4e4b938/objects.pickle"


def objects():
    return {
        "blocks": eaves.quantize(X, "q4_0"),
        "plan": eaves.explain(X, X, X),
        "route": eaves.torch.Route("torch", "f64"),
        "exports": {
            (module.__name__, name): getattr(module, name)
            for module in (eaves, eaves.flash_attn, eaves.torch)
            for name in module.__all__
        },
    }


@pytest.mark.parametrize("stored", [RELEASED.read_bytes, lambda: pickle.dumps(objects())], ids=["old", "new"])
def test_pickles_open_whole(stored):
    loaded, made = pickle.loads(stored()), objects()
    assert np.array_equal(loaded["blocks"].dequantize(), made["blocks"].dequantize())
    assert loaded["plan"].to_dict().keys() == made["plan"].to_dict().keys()
    assert loaded["plan"].steps[0].name in repr(loaded["plan"])
    assert loaded["route"] == made["route"]
    assert loaded["exports"] and loaded["exports"].items() <= made["exports"].items()


def test_pickles_name_only_public_modules():
    cache = eaves.KVCache(1, 1, 32, dtype="q8_0")
    stored = pickle.dumps([objects(), cache], protocol=2)
    names = {argument.split()[0] for code, argument, _ in pickletools.genops(stored) if code.name == "GLOBAL"}
    assert {name for name in names if name.startswith("eaves")} == {
        "eaves",
        "eaves.flash_attn",
        "eaves.torch",
    }


@pytest.mark.parametrize("name", ["blocks", "plan"])
def test_a_newer_state_is_refused(name):
    made = objects()[name]
    version, attributes = made.__getstate__()
    with pytest.raises(ValueError, match=f"{type(made).__name__} .* version {version + 1}; upgrade"):
        object.__new__(type(made)).__setstate__((version + 1, attributes))


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(pickle.dumps(objects()))
