"""Files and pickles of version 1, which are in `released/` under the commit that wrote them.

This file wrote them: run it with that commit's eaves, and the folder as its argument.
"""

import pickle
import sys
from pathlib import Path

import pytest
import torch

import eaves
from eaves.transformers import Cache

FOLDER = Path(__file__).parent / "released"
# With an offset, so that today's defaults would store other bits.
K, V = (torch.arange(2 * 2 * 5 * 32.0).sin() + 3).view(2, 2, 1, 5, 32)


def ragged(dtype, **options):
    cache = eaves.KVCache(2, 1, 32, dtype=dtype, **options)
    cache.append(K, V, counts=[5, 2])
    return cache


def layered(**options):
    cache = Cache([(K, V, torch.tensor(4)), (V, K, None)], **options) if options else Cache()
    for index in (0, 1):
        cache.update(K[:, :, :1], V[:, :, :1], index)
    return cache


def contents(cache):
    """After one more token."""
    if isinstance(cache, Cache):
        shown = [x + 0 for index in (0, 1) for x in cache.update(V[:, :, :1], K[:, :, :1], index)]
        return [torch.tensor(cache.get_seq_length()), *shown]
    cache.append(V[:, :, :1], K[:, :, :1])
    return [torch.tensor(cache.lengths), *cache.read(torch.float32)]


@torch.no_grad()
def write(folder):
    makers = {"Cache-plain": layered}
    if hasattr(eaves, "quantize"):
        makers |= {
            "Cache-q8_0": lambda: layered(dtype="q8_0"),
            "KVCache-q4_0": lambda: ragged("q4_0", rotate_k=True),
            "KVCache-fp8": lambda: ragged(torch.float8_e4m3fn, k_scale=0.5),
        }
    for name, make in makers.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(make()))
        if hasattr(Cache, "save"):
            make().save(folder / f"{name}.safetensors")
    torch.save({name: contents(make()) for name, make in makers.items()}, folder / "expected.pt")


NAMES = [
    "de94f20/Cache-plain.pickle",
    *(
        f"4e4b938/{name}.{suffix}"
        for name in ("Cache-plain", "Cache-q8_0", "KVCache-q4_0", "KVCache-fp8")
        for suffix in ("pickle", "safetensors")
    ),
]


@pytest.mark.parametrize("name", NAMES)
@torch.no_grad()
def test_it_opens_whole_and_is_saved_again(name, tmp_path):
    path = FOLDER / name
    kind = eaves.KVCache if path.stem.startswith("KV") else Cache
    cache = pickle.loads(path.read_bytes()) if path.suffix == ".pickle" else kind.load(path)
    cache.save(tmp_path / "again")
    for one in (kind.load(tmp_path / "again"), pickle.loads(pickle.dumps(cache)), cache):
        torch.testing.assert_close(contents(one), torch.load(path.parent / "expected.pt")[path.stem])


def test_a_newer_pickle_is_refused():
    with pytest.raises(ValueError, match="version 3; upgrade"):
        Cache.__new__(Cache).__setstate__(Cache().__getstate__() | {"_version": 3})
    with pytest.raises(ValueError, match="version 3; upgrade"):
        eaves.KVCache.__new__(eaves.KVCache).__setstate__((3, *ragged("f16").__getstate__()[1:]))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
