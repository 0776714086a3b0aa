"""A KVCache that a signal handler, a callback or a forked child comes back to. None may wait for ever."""

import sys

import pytest

from support import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and interval timers")

# The values are the keys' indices and the scores are equal, so a result tells how many keys were seen.
PRELUDE = """
        import copy, os, signal, threading, numpy as np, eaves

        def tokens(start, end):
            v = np.broadcast_to(np.arange(start, end, dtype=np.float32)[:, None], (1, 1, end - start, 16))
            return np.zeros_like(v), v

        def seen(queries=1):
            out = cache.attend(np.broadcast_to(np.float32(1), (1, 1, queries, 16)))
            return {round(2 * mean + 1) for mean in (out.min().item(), out.max().item())}

        cache = eaves.KVCache(1, 1, 16, dtype="float32")
        cache.append(*tokens(0, 4000))
"""


def run(code):
    return run_python(PRELUDE + code, OPENBLAS_NUM_THREADS="1")


def test_a_signal_handler_changes_the_cache_under_a_call():
    code = """
        def handler(_, frame):
            if frame.f_code.co_name == "attend":
                cache.crop(10)
                cache.append(*tokens(10, 20))
                cache.reorder([0])
                print(cache.lengths, seen(), copy.copy(cache).read()[1].shape[2])
                raise KeyboardInterrupt
            signal.setitimer(signal.ITIMER_REAL, 0.05)

        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        try:
            while True:
                seen(1 << 20)
        except KeyboardInterrupt:
            print(seen())
    """
    assert run(code) == "[20] {20} 20\n{20}"


def test_a_call_reads_the_cache_as_it_was_when_it_began():
    code = """
        class Out:
            # `attend` asks for the memory once it has hold of the cache.
            def __dlpack__(self, **options):
                cache.crop(3990)
                cache.append(*tokens(0, 500))
                return out.__dlpack__(**options)

            def __dlpack_device__(self):
                return out.__dlpack_device__()

        out = np.zeros((1, 1, 1, 16), np.float32)
        cache.attend(np.ones_like(out), out=Out())
        print(round(2 * out.item(0) + 1), cache.lengths)
    """
    assert run(code) == "4000 [4490]"


FORKS = """
        done = threading.Event()

        def keep_working():
            while not done.is_set():
                work()

        threading.Thread(target=keep_working).start()
        for _ in range(10):
            if os.fork() == 0:
                signal.alarm(10)
                try:
                    cache.crop(4000)
                    cache.append(*tokens(4000, 4010))
                    os._exit(seen() != {4010})
                except RuntimeError as error:
                    os._exit(2 if "forked" in str(error) else 1)
            print(os.waitstatus_to_exitcode(os.wait()[1]))
            done.wait(0.005)
        done.set()
        print(cache.lengths[0] >= 4000)
"""


def test_a_child_forked_during_attend_has_the_whole_cache():
    code = """
        def work():
            seen(4096)
    """
    assert run(code + FORKS).split() == ["0"] * 10 + ["True"]


def test_a_child_forked_during_append_has_the_cache_or_an_error():
    code = """
        more = tokens(0, 1 << 17)

        def work():
            cache.append(*more)
            cache.crop(4000)
    """
    *children, parent = run(code + FORKS).split()
    assert set(children) <= {"0", "2"} and parent == "True"
