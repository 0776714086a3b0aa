"""Files and pickles of version 1, which are in `released/` under the commit that wrote them.

This file wrote them: run it with that commit's eaves, and the folder as its argument.
"""

import io
import pickle
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig

import eaves
from eaves.transformers import Cache

WINDOW = ["sliding_attention", "full_attention"]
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


def filled(cache):
    for index in (0, 1):
        cache.update(K, V, index)
    return cache


def in_tensors():
    """Other code has read one layer, which has then grown into spare room. The other has gradients on."""
    cache = Cache()
    cache.update(K, V, 0)[0].sum()
    cache.update(V, K, 0)
    with torch.enable_grad():
        cache.update(K.repeat(1, 1, 2, 1), V.repeat(1, 1, 2, 1), 1)
    return cache


def configured(family, kinds, **options):
    config = AutoConfig.for_model(family, num_hidden_layers=len(kinds), layer_types=kinds, sliding_window=4)
    return filled(Cache(config, **options))


def hybrid(**options):
    cache = configured("qwen3_5_text", ["full_attention", "full_attention", "linear_attention"], **options)
    cache.update_conv_state(K[:, 0].mT[..., :4], 2)
    cache.update_recurrent_state(V, 2)
    return cache


def assigned():
    """The new states are not yet stored when it is pickled."""
    cache = filled(Cache(dtype=torch.half))
    cache.layers[0].keys, cache.layers[0].values = V[:, :, 1:], K[:, :, 1:]
    return cache


def recording():
    cache = configured("gemma2", WINDOW, dtype=torch.half, rotate_v=True)
    cache.activate_past_recording()
    return filled(cache)


def contents(cache):
    """After one more token."""
    if isinstance(cache, Cache):
        shown = [x + 0 for index in (0, 1) for x in cache.update(V[:, :, :1], K[:, :, :1], index)]
        linear = [x for layer in cache.layers[2:] for x in (layer.conv_states[0], layer.recurrent_states[0])]
        if getattr(cache.layers[0], "record_past", False):
            cache.crop(-4)
            shown.append(cache.layers[0].keys)
        return [torch.tensor(cache.get_seq_length()), *shown, *linear]
    cache.append(V[:, :, :1], K[:, :, :1])
    return [torch.tensor(cache.lengths), *cache.read(torch.float32)]


@torch.no_grad()
def write(folder):
    makers = {"Cache-plain": layered}
    pickled = {
        "Cache-tensors": in_tensors,
        "Cache-window": lambda: configured("gemma2", WINDOW),
        "Cache-hybrid": hybrid,
    }
    if hasattr(eaves, "quantize"):
        makers |= {
            "Cache-q8_0": lambda: layered(dtype="q8_0"),
            "KVCache-q4_0": lambda: ragged("q4_0", rotate_k=True),
            "KVCache-fp8": lambda: ragged(torch.float8_e4m3fn, k_scale=0.5),
        }
        pickled |= {
            "Cache-empty": lambda: Cache(dtype=torch.half),
            "Cache-assigned": assigned,
            "Cache-recording": recording,
            "Cache-hybrid-f16": lambda: hybrid(dtype=torch.half),
        }
    for name, make in (makers | pickled).items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(make()))
        if hasattr(Cache, "save") and name in makers:
            make().save(folder / f"{name}.safetensors")
    torch.save({name: contents(make()) for name, make in (makers | pickled).items()}, folder / "expected.pt")


NAMES = [
    *(f"de94f20/Cache-{name}.pickle" for name in ("plain", "tensors", "window", "hybrid")),
    *(
        f"4e4b938/Cache-{name}.pickle"
        for name in ("tensors", "window", "hybrid", "hybrid-f16", "empty", "assigned", "recording")
    ),
    *(
        f"4e4b938/{name}.{suffix}"
        for name in ("Cache-plain", "Cache-q8_0", "KVCache-q4_0", "KVCache-fp8")
        for suffix in ("pickle", "safetensors")
    ),
]


def with_public_names_only(cache):
    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("eaves"):
                assert (module, name) in [("eaves", "KVCache"), ("eaves.transformers", "Cache")]
            return super().find_class(module, name)

    return Unpickler(io.BytesIO(pickle.dumps(cache))).load()


@pytest.mark.parametrize("name", NAMES)
@torch.no_grad()
def test_it_opens_whole_and_is_saved_again(name, tmp_path):
    from tiny_models import skip_without_special_layers  # The releases cannot import this.

    if "hybrid" in name or "recording" in name:
        skip_without_special_layers()
    path = FOLDER / name
    kind = eaves.KVCache if path.stem.startswith("KV") else Cache
    cache = pickle.loads(path.read_bytes()) if path.suffix == ".pickle" else kind.load(path)
    cache.save(tmp_path / "again")
    # A file does not hold the past that a layer records.
    loaded = [] if "recording" in name else [kind.load(tmp_path / "again")]
    for one in (*loaded, with_public_names_only(cache), cache):
        torch.testing.assert_close(contents(one), torch.load(path.parent / "expected.pt")[path.stem])


@torch.no_grad()
def test_the_entries_of_version_2():
    """To change them is to make another version, and this one must then still open."""
    state = filled(Cache(dtype="q8_0")).__getstate__()
    assert [" ".join(sorted(part)) for part in (state, state["layers"][0], state["progress"])] == [
        "attributes format grows has_met_model is_partial layers model progress source version",
        "format model_dtype record_past seen states store window",
        "added changes_other_states first_layer is_by_model is_mid_change is_open jumps layer parts "
        "previous_jumps previous_layer previous_parts previous_start previous_wrote_recurrent "
        "start wrote_recurrent",
    ]
    assert not [name for name in state["attributes"] if name.startswith("_")]


def test_a_newer_pickle_is_refused():
    with pytest.raises(ValueError, match="version 3; upgrade"):
        Cache.__new__(Cache).__setstate__(Cache().__getstate__() | {"version": 3})
    with pytest.raises(ValueError, match="version 3; upgrade"):
        eaves.KVCache.__new__(eaves.KVCache).__setstate__((3, *ragged("f16").__getstate__()[1:]))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
