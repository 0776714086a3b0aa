"""`eaves run`: a program behaves as under `python`, and its hosts are patched in every process."""

import os
import re
import signal
import subprocess
import sys
import textwrap

import onnx
import pytest

from onnx_graphs import model, randn

RUN = [sys.executable, "-m", "eaves", "run"]
NOTHING = "eaves: served nothing, since the program imported none of torch, onnxruntime and llama_cpp\n"
EMBED = """
import numpy as np

def embed(times):
    from onnxruntime import InferenceSession

    session = InferenceSession("model.onnx")
    for _ in range(times):
        session.run(None, {"x": np.ones((2, 40, 8), np.float32)})
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    body = "k = Transpose <perm = [0, 2, 1]> (x)  s = MatMul(x, k)  w = Softmax(s)  out = MatMul(w, x)"
    onnx.save(model(body, {"x": randn(2, 40, 8)}), "model.onnx")
    yield tmp_path
    assert not list((tmp_path / "temporary").glob("eaves-run-*"))


def run(code, *arguments, launcher=RUN, start=("app.py",), **keywords):
    with open("app.py", "w", encoding="utf-8") as file:
        file.write(textwrap.dedent(code))
    keywords = {"capture_output": True, "text": True, "timeout": 120} | keywords
    return subprocess.run([*launcher, *start, *arguments], **keywords)


@pytest.mark.parametrize("start", [["app.py"], ["-m", "app"], ["-u", "app.py"]], ids=" ".join)
def test_a_program_sees_what_it_would_under_python(start, folder):
    (folder / "own").mkdir()
    (folder / "own" / "sitecustomize.py").write_text("MARK = 'own'")
    code = """
        import os, signal, sys, sitecustomize
        print(__name__, __file__, sys.argv, sys.path, input(), sitecustomize.MARK)
        print(*map(signal.getsignal, signal.valid_signals()), signal.pthread_sigmask(signal.SIG_BLOCK, []))
        print({"eaves", "numpy", "torch", "onnxruntime", "llama_cpp"} & set(sys.modules))
        try:
            os.wait()
        except ChildProcessError:
            sys.exit(7)
    """
    arguments = "--help", "--", "1, 2", "", "é $HOME"
    keywords = {"start": start, "input": "typed\n", "env": os.environ | {"PYTHONPATH": str(folder / "own")}}
    stock, ours = (
        run(code, *arguments, launcher=launcher, **keywords) for launcher in ([sys.executable], RUN)
    )
    assert (stock.returncode, stock.stderr) == (7, "")
    assert (ours.returncode, ours.stdout, ours.stderr) == (7, stock.stdout, NOTHING)


def test_a_traceback_is_python_s_own():
    stock, ours = (run("1 / 0", launcher=launcher) for launcher in ([sys.executable], RUN))
    assert (ours.returncode, ours.stderr) == (1, stock.stderr + NOTHING)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_ends_it_and_the_report_still_comes(number, folder):
    (folder / "app.py").write_text(EMBED + "embed(3)\nimport os\nprint(os.getpid(), flush=True)\ninput()")
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    # A shell starts background jobs with SIGINT ignored.
    pipes["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen([*RUN, "app.py"], text=True, **pipes) as process:
        assert int(process.stdout.readline()) == process.pid
        process.send_signal(number)
        assert process.wait(60) == -number
        assert re.search(r"^ +3  calls served by eaves$", process.stderr.read(), re.MULTILINE)


def test_one_report_adds_up_all_processes():
    code = """
if __name__ == "__main__":
    import multiprocessing, subprocess, sys
    embed(1)
    for method in ("fork", "spawn"):
        worker = multiprocessing.get_context(method).Process(target=embed, args=[10])
        worker.start()
        worker.join()
    subprocess.run([sys.executable, "-c", "import app; app.embed(100)"], check=True)
    assert "torch" not in sys.modules
"""
    result = run(EMBED + code)
    assert result.returncode == 0, result.stderr
    share, *lines = result.stderr.splitlines()
    assert re.match(
        r"eaves: the attention that it served took \S+ s of \S+ s in 4 processes \(\d+% of", share
    )
    assert [line.strip() for line in lines] == [
        "ONNX Runtime",
        "model.onnx: eaves serves 1 of 1 attention nodes",
        "121  calls served by eaves",
    ]


def test_torch_is_patched_even_where_eaves_imports_it():
    code = """
        import sys
        import eaves.torch
        import torch

        x = torch.randn(1, 2, 300, 8)
        with eaves.torch.patch() as patch:
            torch.nn.functional.scaled_dot_product_attention(x, x, x)
        for each in (x, x.double()):
            torch.nn.functional.scaled_dot_product_attention(each, each, each)
        assert patch.calls.total() == 1 and "onnxruntime" not in sys.modules
    """
    result = run(code)
    assert result.returncode == 0, result.stderr
    share, *lines = map(str.strip, result.stderr.splitlines())
    assert "% of the time" in share
    assert lines == ["torch", "2  calls served by eaves", "1  left to torch: f64"]


def test_a_host_that_cannot_be_patched_runs_as_it_is():
    result = run("import sys\nsys.modules['onnx_ir'] = None" + EMBED + "embed(1)")
    assert result.returncode == 0, result.stderr
    assert (
        "served no attention" in result.stderr
        and "not patched: eaves needs the package onnx-ir" in result.stderr
    )


@pytest.mark.parametrize(
    ("words", "message"), [([], "needs a program"), (["python3", "app.py"], "leave that out")]
)
def test_mistakes(words, message):
    result = run("", start=words)
    assert result.returncode == 2 and message in result.stderr
