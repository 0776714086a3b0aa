"""The main jobs of an installed wheel and an unpacked archive, on any system.

ARCHIVE names the archive's folder, LLAMA_BIN one with llama.cpp's programs, and CC a C compiler.
"""

import ctypes
import importlib
import json
import os
import re
import shutil
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import eaves

ARCHIVE = Path(os.environ["ARCHIVE"])
EAVES = [sys.executable, "-m", "eaves"]
EXE = ".exe" * (sys.platform == "win32")
LAUNCHER = ARCHIVE / "bin" / f"eaves-ggml{EXE}"
C_LIBRARY = ARCHIVE / {"win32": "bin/eaves_c.dll", "darwin": "lib/libeaves_c.dylib"}.get(
    sys.platform, "lib/libeaves_c.so"
)
AWKWARD = "Zoë's 模型"
ATTENTION = """<ir_version: 10, opset_import: ["" : 20]>
attention (float[b, h, l, e] q, float[b, h, e, s] k, float[b, h, s, e] v) => (float[b, h, l, e] out) {
    scores = MatMul(q, k)  weights = Softmax(scores)  out = MatMul(weights, v)
}"""


def run(*command, status=0, **variables):
    # Not pipes, which Wine's desktop process would inherit and hold open.
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as errors:
        streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": errors}
        done = subprocess.run(list(map(str, command)), env=os.environ | variables, **streams)
        for name in ("stdout", "stderr"):
            streams[name].seek(0)
            setattr(done, name, streams[name].read().decode(errors="replace"))
    assert done.returncode == status, done.stdout[-3000:] + done.stderr[-3000:]
    return done


def qkv():
    return np.random.default_rng(0).standard_normal((3, 1, 4, 300, 64), np.float32)


def by_numpy(q, k, v, scale=1 / 8):
    weights = np.exp(q.astype(np.float64) @ k.swapaxes(-1, -2) * scale)
    return weights / weights.sum(-1, keepdims=True) @ v


def test_it_is_the_wheel_that_is_tested():
    assert not Path(eaves.__file__).is_relative_to(Path(__file__).parents[2])


def test_the_result_is_right_and_the_same_on_any_threads():
    one, many = (eaves.attention(*qkv(), threads=threads) for threads in (1, 4))
    np.testing.assert_allclose(one, by_numpy(*qkv()), atol=2e-6)
    assert np.array_equal(one, many)


@pytest.mark.parametrize("backend", eaves.backends())
def test_each_back_end_passes_the_check(backend):
    assert backend in run(*EAVES, "check", EAVES_BACKEND=backend).stdout


def test_the_other_commands():
    assert json.loads(run(*EAVES, "bench", "small", "--rounds", 1, "--json").stdout)
    assert "prefill" in run(*EAVES, "explain", "large").stdout


def test_denormals_are_flushed_on_every_thread_and_only_within_a_call():
    q, k, v = qkv()
    v[:] = 1e-40
    assert not eaves.attention(q, k, v, threads=4).any()
    assert eaves.attention(q, k, v, threads=4, flush_denormals=False).all() and (v * np.float32(2)).all()


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS has no affinity")
def test_the_threads_follow_the_affinity():
    confine = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    if sys.platform == "win32":
        confine = (
            "from ctypes import *; assert windll.kernel32.SetProcessAffinityMask(c_void_p(-1), c_size_t(1))"
        )
    count = "import eaves, numpy; print(eaves.explain(*numpy.ones((3, 8, 512, 64), 'f')).threads)"
    assert int(run(sys.executable, "-c", f"{confine}\n{count}").stdout) == 1
    assert int(run(sys.executable, "-c", count).stdout) > 1 or os.cpu_count() == 1


def test_torch_is_served_forward_and_backward():
    torch = pytest.importorskip("torch")
    import eaves.torch

    def step():
        q, k, v = leaves = [torch.from_numpy(x).requires_grad_() for x in qkv()]
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return out, *torch.autograd.grad(out, leaves, v)

    stock = step()
    with eaves.torch.patch() as patch:
        torch.testing.assert_close(step(), stock)
    assert [route.where for route in patch.calls.elements()] == ["eaves"]


@pytest.fixture
def saved(tmp_path):
    (folder := tmp_path / AWKWARD).mkdir()
    cache, path = eaves.KVCache(1, 4, 64, dtype="q8_0"), folder / f"{AWKWARD}.safetensors"
    cache.append(*qkv()[1:])
    cache.save(path)
    return path


def test_a_cache_is_saved_over_the_file_that_it_came_from(saved):
    cache = eaves.KVCache.load(saved)
    cache.keep_last(10)
    cache.save(saved)
    assert np.array_equal(eaves.KVCache.load(saved).attend(qkv()[0]), cache.attend(qkv()[0]))


@pytest.mark.parametrize("obstacle", ["open", "read-only"])
def test_a_file_that_windows_will_not_replace_stays_whole(saved, obstacle):
    empty, length = eaves.KVCache(1, 4, 64, dtype="q8_0"), 0
    saved.chmod(stat.S_IREAD | stat.S_IWRITE * (obstacle == "open"))
    with (saved if obstacle == "open" else Path(__file__)).open("rb"):
        try:
            empty.save(saved)
        except PermissionError as error:
            assert sys.platform == "win32" and error.filename == str(saved)
            length = 300
    assert eaves.KVCache.load(saved).lengths == [length] and list(saved.parent.iterdir()) == [saved]


@pytest.fixture
def model(tmp_path):
    onnx.save(onnx.parser.parse_model(ATTENTION), path := tmp_path / f"{AWKWARD}.onnx")
    return path


def assert_attends(session):
    q, k, v = qkv()
    (out,) = session.run(None, {"q": q / 8, "k": k.swapaxes(-1, -2).copy(), "v": v})
    np.testing.assert_allclose(out, by_numpy(q, k, v), atol=2e-6)


def test_onnx_runtime_with_the_wheel(model):
    assert_attends(session := eaves.onnxruntime.InferenceSession(model))
    assert session.served == 1


def test_onnx_runtime_with_the_archive(model, tmp_path):
    assert "serves 1 of 1" in run(*EAVES, "onnx", model, tmp_path / "fast.onnx").stdout
    onnxruntime = importlib.import_module("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(str(*ARCHIVE.glob("bin/*eaves_onnx.*")))
    assert_attends(onnxruntime.InferenceSession(tmp_path / "fast.onnx", options))


def test_a_program_runs_unedited(model):
    program = """import sys, numpy, onnxruntime
x = numpy.ones((1, 2, 8, 8), "f")
onnxruntime.InferenceSession(sys.argv[1]).run(None, dict(q=x, k=x, v=x))
print(ascii(sys.argv[2:]))
sys.exit(3)"""
    words = ["a b", '"', "", AWKWARD]
    done = run(*EAVES, "run", "-c", program, model, *words, status=3)
    assert done.stdout.strip() == ascii(words) and "1  calls served by eaves" in done.stderr


@pytest.mark.parametrize(
    "start", [[LAUNCHER, sys.executable], [*EAVES, "ggml", "--", sys.executable], [*EAVES, "run"]]
)
def test_a_program_ends_when_its_launcher_is_killed(start):
    command = [*map(str, start), "-uc", "import time; print('up'); time.sleep(60); print('still up')"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as launcher:
        assert launcher.stdout.readline().strip() == b"up"
        launcher.kill()
        assert not launcher.stdout.read()


def test_the_launcher_passes_on_words_and_statuses():
    words = ["a b", '"\\', "", "%PATH% & *", AWKWARD]
    done = run(
        LAUNCHER,
        sys.executable,
        "-c",
        "import sys; print(ascii(sys.argv[1:])); sys.exit(7)",
        *words,
        status=7,
    )
    assert done.stdout.strip() == ascii(words)
    assert "cannot run 'absent'" in run(LAUNCHER, "absent", status=127).stderr


@pytest.mark.skipif("LLAMA_BIN" not in os.environ, reason="LLAMA_BIN is not set")
@pytest.mark.parametrize("options", [[], ["-ctk", "q8_0", "-ctv", "q8_0"]])
def test_llama_cpp_is_served_and_writes_stocks_text(tmp_path, options):
    script, model = Path(__file__).parents[2] / "benchmarks" / "random_gguf.py", tmp_path / "model.gguf"
    run(sys.executable, script, "tiny-hybrid", model, "--f32")
    command = [
        Path(os.environ["LLAMA_BIN"], f"llama-completion{EXE}"),
        "-m",
        model,
        "-p",
        "the eaves of a house",
    ]
    command += [
        "-n",
        10,
        "-c",
        512,
        "-t",
        2,
        "--temp",
        0,
        "-no-cnv",
        "--no-warmup",
        "-ngl",
        0,
        "-fa",
        "on",
        *options,
    ]
    if sys.platform != "linux":  # A build that links its CPU back end loads plug-ins only for this option.
        command += ["-ot", "^$=CPU"] * bool(os.environ.get("LLAMA_IS_LINKED"))
    moved = shutil.copytree(LAUNCHER.parent, tmp_path / AWKWARD) / LAUNCHER.name
    stock = run(*command).stdout
    for start in ([moved], [*EAVES, "ggml", "--"]):
        done = run(*start, *command)
        assert done.stdout == stock and len(set(stock.split()[-1])) > 2
        assert re.search(r"eaves: served 20 attention operations and 12 of linear", done.stderr), done.stderr[
            -2000:
        ]


@pytest.mark.skipif("CC" not in os.environ, reason="CC is not set")
def test_the_c_example(tmp_path):
    libraries = [ARCHIVE / "lib" / "eaves_c.lib"] if EXE else [C_LIBRARY, ARCHIVE / "lib" / "libeaves_c.a"]
    system = [] if EXE else [f"-Wl,-rpath,{C_LIBRARY.parent}", "-lm", "-lpthread", "-ldl"]
    for library in libraries:
        program = tmp_path / f"attention{EXE}"
        run(
            os.environ["CC"],
            f"-I{ARCHIVE / 'include'}",
            ARCHIVE / "attention.c",
            library,
            *system,
            "-o",
            program,
        )
        assert (
            "token 5: 2.50" in run(program, PATH=f"{C_LIBRARY.parent}{os.pathsep}{os.environ['PATH']}").stdout
        )


def test_the_c_library_outlives_its_unloading_as_its_threads_do():
    import _ctypes

    def described(*words):  # Every field of these structs is a word, but for the dtype and the rank.
        return (ctypes.c_size_t * (1 + len(words)))(8 + 8 * len(words), *words)

    library, arrays = ctypes.CDLL(str(C_LIBRARY)), [*qkv(), np.empty((1, 4, 300, 64), np.float32)]
    shape = arrays[0].ctypes.shape
    q, k, v, out = (described(x.ctypes.data, 4 << 32, ctypes.addressof(shape), 0) for x in arrays)
    attention, outputs = library.eaves_attention, described(ctypes.addressof(out), 0, 0)
    assert attention(q, k, v, outputs, None) == 0
    arrays[3].fill(0)
    (_ctypes.FreeLibrary if EXE else _ctypes.dlclose)(library._handle)
    assert attention(q, k, v, outputs, None) == 0
    np.testing.assert_allclose(arrays[3], by_numpy(*qkv()), atol=2e-6)
