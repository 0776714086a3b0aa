"""Living in a process: imports, the environment, threads, signals, forks and floating-point state."""

import signal
import sys
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import eaves
from support import needs_torch, qkv, run_python

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


def test_import_and_numpy_calls_leave_torch_alone():
    code = """
        import sys, numpy as np, eaves
        x = np.ones((2, 3, 4), np.float32)
        eaves.scaled_dot_product_attention(x, x[:1], x, dropout_p=0.5)
        print(sorted({"torch", "transformers", "rich"} & set(sys.modules)), np.float32(1e-40) * 2 > 0)
    """
    assert run_python(code) == "[] True"


@pytest.mark.parametrize(("variable", "value"), [("EAVES_BACKEND", "abacus"), ("EAVES_NUM_THREADS", "0")])
def test_a_bad_environment_variable_is_named(variable, value):
    code = """
        import numpy as np, eaves
        try:
            eaves.attention(*np.ones((3, 4, 4), np.float32))
        except ValueError as error:
            print(error)
    """
    assert variable in run_python(code, **{variable: value})


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="needs free-threaded Python")
def test_import_turns_the_gil_on():
    assert run_python("import sys, eaves; print(sys._is_gil_enabled())") == "True"


def test_the_environment_caps_the_threads():
    code = "import numpy as np, eaves; print(eaves.explain(*np.ones((3, 8, 999, 64)), threads=4).threads)"
    assert run_python(code, EAVES_NUM_THREADS="1") == "1"


def test_the_thread_count_follows_torch():
    tensors, before = qkv(512, 512), torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            assert eaves.explain(*tensors).threads == count
    finally:
        torch.set_num_threads(before)


def test_floating_point_state_of_caller_and_borrowed_threads_is_restored():
    eaves.attention(*qkv(512, 512))
    denormals = torch.full((1 << 20,), 1, dtype=torch.int32).view(torch.float32)
    assert (denormals * 2).view(torch.int32).eq(2).all()


def test_a_caller_that_flushes_denormals_goes_on_doing_so():
    denormal = torch.ones(1, dtype=torch.int32).view(torch.float32)
    if not torch.set_flush_denormal(True):
        pytest.skip("torch cannot flush denormals on this CPU")
    try:
        eaves.attention(*qkv(), flush_denormals=False)
        assert (denormal * 2).view(torch.int32).item() == 0
    finally:
        torch.set_flush_denormal(False)


def test_many_threads_call_at_once():
    tensors = qkv(200, 200)
    expected = eaves.attention(*tensors)
    with ThreadPoolExecutor(6) as pool:
        outs = pool.map(lambda call: eaves.attention(*tensors, threads=call % 4 or None), range(24))
        assert all(torch.equal(out, expected) for out in outs)


def interrupt(call):
    # The timer's thread can only send the signal if it gets the GIL.
    timer = threading.Timer(0.2, signal.raise_signal, [signal.SIGINT])
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            call()
    finally:
        timer.join()
        signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize(("queries", "keys"), [(1 << 19, 1 << 19), (16, 1 << 28), (1, 1 << 29)])
def test_ctrl_c_ends_a_call_that_has_released_the_gil(queries, keys):
    x = np.broadcast_to(np.ones(16, np.float32), (keys, 16))
    out = np.zeros((queries, 16), np.float32)
    interrupt(lambda: eaves.attention(x[:queries], x, x, out=out, threads=2))
    assert out.mean() < 0.5
    np.testing.assert_allclose(eaves.attention(x[:500], x[:500], x[:500]), 1, rtol=1e-5)


@pytest.mark.parametrize(("items", "length"), [(1, 1 << 19), (1 << 24, 128)])
def test_ctrl_c_ends_a_backward_pass(items, length):
    # It would take many minutes, so there is no forward pass to record it.
    q, k, stats = (np.broadcast_to(np.float32(1), (n, 1, length, 2)) for n in (items, 1, items))
    wanted = [None, np.zeros(k.shape, np.float32), None, None]
    interrupt(lambda: eaves._native.backward([q, k, k, q, stats], q, None, {}, wanted, False))


@pytest.mark.parametrize("length", [1 << 19, 256], ids=["one long call", "many short calls"])
def test_the_interpreter_exits_while_a_daemon_thread_is_in_a_call(length):
    code = f"""
        import sys, threading, time, numpy as np, eaves

        class SlowToEnd:
            # Holds the exit up, so that calls poll and return while the interpreter is being taken down.
            def __del__(self, sleep=time.sleep):
                sleep(0.3)

        def forever(x):
            while True:
                eaves.attention(x, x, x)

        sys.modules['slow'] = SlowToEnd()
        x = np.broadcast_to(np.ones(16, np.float32), ({length}, 16))
        threading.Thread(target=forever, args=(x,), daemon=True).start()
        time.sleep(0.2)
        print("done")
    """
    assert run_python(code) == "done"


@linux_only
@needs_torch("threads to lend")
def test_torch_lends_its_threads_except_in_a_forked_child():
    code = """
        import os, signal, torch
        torch.set_num_threads(2)
        x = torch.randn(4, 512, 64)
        x @ x.mT

        def call():
            import eaves
            return eaves.attention(x, x, x).numpy().tobytes()

        def call_in_child():
            read, write = os.pipe()
            if os.fork() == 0:
                signal.alarm(60)
                with open(write, "wb") as pipe:
                    pipe.write(call())
                os._exit(0)
            os.close(write)
            return open(read, "rb").read()

        before_import = call_in_child()
        threads = len(os.listdir("/proc/self/task"))
        here = call()
        print(len(os.listdir("/proc/self/task")) <= max(threads, 2), before_import == here == call_in_child())
    """
    assert run_python(code, OPENBLAS_NUM_THREADS="1") == "True True"


def attend_on_three_threads(samples):
    return eaves.attention(*samples[0], threads=3), eaves.attention(*samples[0])


@linux_only
@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_data_loader_workers_of_a_parent_whose_pools_have_run():
    samples = [qkv(200, 200)] * 4
    expected, _ = attend_on_three_threads(samples)
    loader = torch.utils.data.DataLoader(
        samples, num_workers=2, collate_fn=attend_on_three_threads, multiprocessing_context="fork", timeout=60
    )
    assert [torch.equal(out, expected) for outs in loader for out in outs] == [True] * 8


@linux_only
def test_a_child_forked_during_another_threads_call_can_call():
    code = """
        import os, signal, threading, numpy as np, eaves
        x = np.sin(np.arange(4 * 256 * 16, dtype=np.float32)).reshape(4, 256, 16)
        expected, done = eaves.attention(x, x, x), threading.Event()

        def keep_calling():
            while not done.is_set():
                eaves.attention(x, x, x, threads=3)

        threading.Thread(target=keep_calling).start()
        for _ in range(10):
            if os.fork() == 0:
                signal.alarm(60)
                os._exit(not np.array_equal(eaves.attention(x, x, x, threads=3), expected))
            print(os.wait()[1], end="")
        done.set()
    """
    assert run_python(code, OPENBLAS_NUM_THREADS="1") == "0" * 10
