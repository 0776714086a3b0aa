"""A host that has few cores, a small stack, no room for a thread, or no memory left."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import eaves
from support import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and Linux's limits")

PRELUDE = """
        import os, resource, numpy as np, eaves
        x = np.sin(np.arange(8 * 256 * 32, dtype=np.float32)).reshape(8, 256, 32)

        def threads():
            return len(os.listdir("/proc/self/task"))

        def leave_room(room):
            used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + room, resource.getrlimit(resource.RLIMIT_AS)[1]))

        def ones(*shape):
            return np.broadcast_to(np.float32(1), shape)
"""
COUNT_THREADS = """
        eaves.attention(x, x, x)
        print(eaves.explain(x, x, x).threads, threads())
"""
# A mount would need privileges.
OTHER_CGROUPS = """
    #define _GNU_SOURCE
    #include <dlfcn.h>
    #include <stdio.h>
    #include <string.h>
    #define NEXT(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))
    #define MOVE(path) char moved[4096]; \\
        if (path && !strncmp(path, "/sys/fs/cgroup", 14)) sprintf(moved, TREE "%s", path + 14), path = moved

    int open64(const char *path, int flags, int mode) { MOVE(path); return NEXT(open64)(path, flags, mode); }
    int stat64(const char *path, void *to) { MOVE(path); return NEXT(stat64)(path, to); }
    int statx(int at, const char *path, int flags, int mask, void *to) {
        MOVE(path);
        return NEXT(statx)(at, path, flags, mask, to);
    }
"""


def run(code, **more):
    return run_python(PRELUDE + code, OPENBLAS_NUM_THREADS="1", EAVES_NUM_THREADS="", **more)


@pytest.fixture(scope="module")
def several_cores():
    if len(os.sched_getaffinity(0)) == 1:
        pytest.skip("there is only one core to begin with")


@pytest.mark.usefixtures("several_cores")
def test_an_affinity_mask_limits_the_threads():
    pin = """
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    """
    assert run(pin + COUNT_THREADS) == "1 1"


@pytest.mark.usefixtures("several_cores")
def test_a_cgroup_quota_limits_the_threads(tmp_path):
    # A mock of both versions of the cgroup tree, which only the child sees.
    files = {
        "cgroup.controllers": "cpu",
        "cpu.max": "100000 100000",
        "cpu.cfs_quota_us": "100000",
        "cpu.cfs_period_us": "100000",
    }
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        group = line.split(":", 2)[2].lstrip("/")
        for folder in (tmp_path / group, tmp_path / "cpu" / group):
            folder.mkdir(parents=True, exist_ok=True)
            for name, text in files.items():
                (folder / name).write_text(text)
    shim = tmp_path / "shim.so"
    compiler = ["cc", "-shared", "-fPIC", f'-DTREE="{tmp_path}"', "-xc", "-", "-ldl", "-o", shim]
    subprocess.run(compiler, input=OTHER_CGROUPS, text=True, check=True)
    assert run(COUNT_THREADS, LD_PRELOAD=str(shim)) == "1 1"


def test_far_more_threads_than_cores_give_the_same_bits():
    code = """
        print(np.array_equal(eaves.attention(x, x, x, threads=10**6), eaves.attention(x, x, x, threads=1)))
        print(16 < threads() <= 1024)
    """
    assert run(code).split() == ["True", "True"]


def test_a_call_goes_on_without_threads_that_cannot_start_and_gets_them_later():
    code = """
        alone = eaves.attention(x, x, x, threads=1)
        for room in (3 << 19, 1 << 30):  # A thread's stack takes 2 MiB.
            leave_room(room)
            print(np.array_equal(eaves.attention(x, x, x, threads=4), alone), threads())
    """
    assert run(code).splitlines() == ["True 1", "True 4"]


def test_running_out_of_memory_is_a_memory_error_and_changes_nothing():
    code = """
        import copy
        cache, token = eaves.KVCache(1, 1, 1, dtype="float16"), ones(1, 1, 1, 1)
        cache.append(ones(1, 1, 1 << 17, 1), ones(1, 1, 1 << 17, 1))
        wide, tall, rows = ones(2, 1 << 20), ones(1 << 20, 1), np.zeros((1 << 20, 1), np.float32)
        before, kept = (cache.lengths, cache.nbytes), []
        calls = {
            "result": lambda: eaves.attention(ones(1 << 30, 1), tall, tall),
            "scratch": lambda: eaves.attention(wide, wide, ones(2, 1)),
            "summary": lambda: eaves.attention(tall, tall[:1], tall[:1], bias=rows),
            "plan": lambda: eaves.explain(ones(1 << 39, 1, 1, 1), token, token),
            "list": lambda: eaves.attention(token, token, token, kv_lens=range(1 << 40)),
            "batch": lambda: eaves.KVCache(1 << 24, 1, 1, dtype="float16"),
            "pages": lambda: cache.append(ones(1, 1, 1 << 23, 1), ones(1, 1, 1 << 23, 1)),
            "beams": lambda: cache.reorder([0] * 3000),
            "copies": lambda: kept.extend(copy.copy(cache) for _ in range(1 << 20)),
        }
        leave_room(16 << 20)
        for name, call in calls.items():
            try:
                call()
                print(name, "did not fail")
            except MemoryError:
                kept.clear()
        print(before == (cache.lengths, cache.nbytes), cache.attend(token, threads=1).round(3).item())
    """
    assert run(code) == "True 1.0"


@pytest.mark.parametrize(
    ("q", "k", "limit"),
    [
        ((1, (1 << 20) + 1), (1, (1 << 20) + 1), 1 << 20),
        ((1, 1), ((1 << 32) + 1, 1), 1 << 32),
        ((1, 1, (1 << 32) + 1, 1 << 16), (1, 1, 1, 1 << 16), 1 << 32),
        ((1, (1 << 32) + 1, 1, 1 << 16), (1, 1, 1, 1 << 16), 1 << 32),
        ((1 << 21, 1, 1, 1, 1), (1 << 20, 1, 1, 1), 1 << 40),
    ],
)
def test_a_size_beyond_the_limits_is_refused(q, k, limit):
    q, k = (np.broadcast_to(np.float32(1), shape) for shape in (q, k))
    with pytest.raises(ValueError, match=f"limit.*{limit}"):
        eaves.attention(q, k, k)


def test_a_cache_refuses_too_many_queries_before_it_allocates():
    q = np.broadcast_to(np.float32(1), (1, 1, (1 << 32) + 1, 1 << 16))
    with pytest.raises(ValueError, match=f"limit.*{1 << 32}"):
        eaves.KVCache(1, 1, 1 << 16, dtype="float32").attend(q)


def test_a_thread_with_48_kb_of_stack_gets_every_result():
    code = "import small_stacks; print(small_stacks.check())"
    assert int(run_python(code)) > 100
