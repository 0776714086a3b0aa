"""`KVCache.save` and `KVCache.load`."""

import hashlib
import json
import os
import pickle
import signal

import numpy as np
import pytest
import safetensors.numpy
import torch

import eaves
from support import qkv, run_python


def filled(dtype="q8_0", counts=(140, 3, 0), **options):
    q, k, v = qkv(2, 140, batch=3, width=64, value_width=32)
    cache = eaves.KVCache(3, 2, 64, dtype=dtype, value_dim=32, **options)
    cache.append(k, v, counts)
    return cache, q.double() if dtype is torch.float64 else q


@pytest.fixture
def path(tmp_path):
    filled()[0].save(tmp_path / "cache.safetensors")
    return tmp_path / "cache.safetensors"


def parts(path):
    with safetensors.safe_open(path, "numpy") as file:
        return safetensors.numpy.load_file(path), file.metadata()


FORMS = [
    (torch.float64, {}),
    (torch.bfloat16, {}),
    (np.float16, {}),
    ("float32", {"counts": 0}),
    (torch.float8_e4m3fn, {"k_scale": [0.1, 1 / 3], "v_scale": 0.7}),
    ("float8_e5m2", {}),
    ("q8_0", {}),
    ("q8_0", {"counts": [1, 140, 2], "rotate_k": True}),
    ("q4_0", {"rotate_k": True, "rotate_v": True}),
]


@pytest.mark.parametrize(("dtype", "options"), FORMS, ids=str)
def test_a_loaded_or_unpickled_cache_goes_on_like_the_first(dtype, options, path):
    cache, q = filled(dtype, **options)
    cache.save(str(path))
    twins = [eaves.KVCache.load(path), pickle.loads(pickle.dumps(cache))]
    for one in (cache, *twins):
        one.append(*qkv(keys=2, batch=3, width=64, value_width=32)[1:])
    for twin in twins:
        assert (twin.lengths, twin.nbytes, repr(twin)) == (cache.lengths, cache.nbytes, repr(cache))
        assert torch.equal(twin.attend(q), cache.attend(q))
        for actual, expected in zip(twin.read(), cache.read(), strict=True):
            assert actual.dtype == expected.dtype and (actual == expected).all()


def test_the_file_holds_the_stored_bytes_and_nothing_that_was_cropped(path):
    cache, _ = filled(torch.bfloat16)
    cache.crop([130, 1, 0])
    cache.save(path)
    arrays, metadata = parts(path)
    keys = qkv(2, 140, batch=3, width=64)[1].bfloat16()
    expected = torch.cat([keys[0, :, :130], keys[1, :, :1]], 1)
    assert np.array_equal(arrays["k"], expected.view(torch.uint8))
    assert arrays["lengths"].tolist() == [130, 1, 0]
    assert (metadata["format"], metadata["version"]) == ("eaves.KVCache", "2")


def test_a_cache_that_dropped_its_oldest_tokens_saves_the_rest(path):
    cache, q = filled(torch.bfloat16)
    k, v = (x[:1, :, 9:] for x in cache.read())
    cache.keep_last(131)
    cache.save(path)
    loaded = eaves.KVCache.load(path)
    assert loaded.lengths == [131, 3, 0] and torch.equal(loaded.attend(q), cache.attend(q))
    assert torch.equal(loaded.read()[0][:1], k) and torch.equal(loaded.read()[1][:1], v)


def test_a_file_written_from_the_description_of_version_1_opens(path):
    bits = np.array([0x7C01, 0xFE55, 0x8000, 0x0001], "<u2").view(np.uint8).reshape(1, 1, 2, 4)
    description = dict(dtype="f16", kv_heads=1, head_dim=2, value_dim=2, k_scale=None, v_scale=None)  # noqa: C408
    description |= {"rotate_k": False, "rotate_v": False, "as_tensors": False}
    metadata = {"format": "eaves.KVCache", "version": "1", "cache": json.dumps(description)}
    safetensors.numpy.save_file({"k": bits, "v": bits, "lengths": np.array([2])}, path, metadata)
    eaves.KVCache.load(path).save(path)
    assert np.array_equal(parts(path)[0]["v"], bits[0])  # Converting would change the signalling NaN.


def test_a_file_written_from_the_description_of_version_2_opens(path):
    rows = np.arange(6, dtype="<f2").view(np.uint8).reshape(1, 3, 4)
    arrays = {
        "centers": np.array([[[10, 20]], [[30, 40]]], "<f4"),
        "k": rows,
        "lengths": np.array([2, 1]),
        "v": rows,
    }
    description = dict(dtype="f16", kv_heads=1, head_dim=2, value_dim=2, k_scale=None, v_scale=None)  # noqa: C408
    description |= {"rotate_k": False, "rotate_v": False, "center_k": True, "as_tensors": False}
    metadata = {"format": "eaves.KVCache", "version": "2", "cache": json.dumps(description)}
    forms = ["centers F32 2,1,2", "k U8 1,3,4", "lengths I64 2", "v U8 1,3,4"]
    lines = [f"{form} {hashlib.sha256(arrays[form.split()[0]]).hexdigest()}" for form in forms]
    metadata["checksum"] = hashlib.sha256("\n".join([*metadata.values(), *lines]).encode()).hexdigest()
    safetensors.numpy.save_file(arrays, path, metadata)
    assert eaves.KVCache.load(path).read()[0].tolist() == [[[[10, 21], [12, 23]]], [[[34, 45], [0, 0]]]]


def test_a_flipped_bit_is_noticed_anywhere(path):
    whole = path.read_bytes()
    path.write_bytes(whole[:-4096] + bytes(4096))
    with pytest.raises(ValueError, match=r"damaged.*checksum"):
        eaves.KVCache.load(path)
    for at in [*range(0, 700, 3), *range(700, len(whole), 997)]:
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        with pytest.raises(ValueError, match=r"cache\.safetensors"):
            eaves.KVCache.load(path)


def test_items_of_unequal_length_take_their_own_size(path):
    lengths, rows = [3] * 500 + [32768] + [1] * 500, np.arange(32768, dtype=np.float32)[:, None]
    cache = eaves.KVCache(1001, 1, 32, dtype="q8_0", center_k=False)
    cache.append(*[np.broadcast_to(rows, (1001, 1, 32768, 32))] * 2, lengths)
    cache.save(path)
    pickled, q = pickle.dumps(cache), np.zeros((1001, 1, 1, 32), np.float32)
    assert max(path.stat().st_size, len(pickled)) < 1.01 * sum(lengths) * 2 * 34
    for twin in (eaves.KVCache.load(path), pickle.loads(pickled)):
        assert twin.lengths == lengths and np.array_equal(twin.attend(q), cache.attend(q))


def test_neither_torch_nor_ml_dtypes_is_needed(path):
    cache, _ = filled(torch.bfloat16)
    cache.save(path)
    code = """
        import os, sys
        sys.modules["torch"] = sys.modules["ml_dtypes"] = None
        import eaves
        eaves.KVCache.load("~/cache.safetensors").save("~/again é.safetensors")
        print(eaves.KVCache.load("~/again é.safetensors").read("float32")[0][0, 0, 0, 0].item())
    """
    assert float(run_python(code, HOME=str(path.parent))) == cache.read()[0][0, 0, 0, 0]


def described(**changes):
    return lambda arrays, metadata: metadata.update(cache=json.dumps(json.loads(metadata["cache"]) | changes))


FAULTS = {
    "not a cache that eaves saved": lambda arrays, metadata: metadata.update(format="pt"),
    "Cache.load": lambda arrays, metadata: metadata.update(format="eaves.transformers.Cache"),
    "version '3'.*upgrade": lambda arrays, metadata: metadata.update(version="3"),
    "needs the fields dtype": lambda arrays, metadata: metadata.update(version="1"),
    "checksum": lambda arrays, metadata: metadata.pop("checksum"),
    "match its checksum": described(rotate_k=True),
    "its checksum": lambda arrays, metadata: arrays.update(lengths=np.array([3, 140, 0])),
    "not match its checksum": lambda arrays, metadata: arrays.update(more=np.zeros(1, np.float16)),
    "'centers' has shape": lambda arrays, metadata: arrays.update(centers=np.zeros((2, 2, 64), np.float32)),
    "must be finite": lambda arrays, metadata: arrays.update(centers=np.full((3, 2, 64), np.nan, "f")),
    "not JSON": lambda arrays, metadata: metadata.update(cache="{"),
    "no tensor 'v'": lambda arrays, metadata: arrays.pop("v"),
    "'k' is I8": lambda arrays, metadata: arrays.update(k=arrays["k"].view(np.int8)),
    "lengths need.*4000000003": lambda arrays, metadata: arrays.update(lengths=np.array([4 * 10**9, 3, 0])),
    "holds -1": lambda arrays, metadata: arrays.update(lengths=np.array([140, -1, 0])),
    "lengths need.*1000000": described(kv_heads=10**6),
    "lengths need.*36": described(dtype="q4_0"),
    "dtype is 'q3_K'": described(dtype="q3_K"),
    "'64' as head_dim": described(head_dim="64"),
    "k_scale": described(k_scale=[0.0]),
    "needs the fields": described(offset=1),
}  # fmt: skip


@pytest.mark.parametrize("message", FAULTS)
def test_a_foreign_newer_or_mismatched_file_is_refused(message, path):
    arrays, metadata = parts(path)
    FAULTS[message](arrays, metadata)
    safetensors.numpy.save_file(arrays, path, metadata)
    with pytest.raises(ValueError, match=f"cache.safetensors .*{message}"):
        eaves.KVCache.load(path)


def test_a_truncated_or_other_file_is_refused(path):
    whole = path.read_bytes()
    for content in (b"", whole[:5], whole[:100], whole[:-1], b"k,v\n1,2\n" * 9, pickle.dumps(filled()[0])):
        path.write_bytes(content)
        with pytest.raises(
            ValueError, match=r"cache\.safetensors is truncated, damaged or not a safetensors"
        ):
            eaves.KVCache.load(path)


def test_bad_paths(path):
    for call in (filled()[0].save, eaves.KVCache.load):
        with pytest.raises(FileNotFoundError, match="absent"):
            call(path.parent / "absent" / "cache")
        with pytest.raises(IsADirectoryError):
            call(path.parent)
        with pytest.raises(TypeError, match="path must be"):
            call(3)
    assert os.listdir(path.parent) == [path.name]


def test_saving_again_keeps_a_link_and_the_permissions(path):
    path.chmod(0o640)
    (link := path.with_name("link")).symlink_to(path)
    filled(counts=1)[0].save(link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640
    assert eaves.KVCache.load(path).lengths == [1, 1, 1]


def test_a_save_that_runs_out_of_room_leaves_the_old_file(path):
    before = path.read_bytes()
    code = """
        import os, resource, eaves
        cache = eaves.KVCache.load(os.environ["CACHE"])
        cache.crop([100, 0, 0])
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        try:
            cache.save(os.environ["CACHE"])
        except OSError as error:
            print(error)
    """
    assert str(path.name) in run_python(code, CACHE=str(path))
    assert path.read_bytes() == before and os.listdir(path.parent) == [path.name]


def test_a_killed_save_leaves_the_old_file_and_one_draft(path):
    before = path.read_bytes()
    code = """
        import os, resource, signal, eaves
        cache = eaves.KVCache.load(os.environ["CACHE"])
        if os.fork() == 0:
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
            cache.save(os.environ["CACHE"])
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert int(run_python(code, CACHE=str(path))) == -signal.SIGXFSZ
    (draft,) = set(path.parent.rglob("*")) - {path}
    assert draft.match(".eaves-*.partial") and path.read_bytes() == before
