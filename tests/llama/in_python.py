"""conda-forge's llama-cpp-python, in an unedited program under `eaves run`."""

import re
import sys

import pytest
from programs import HOME, random_model, run

PROGRAM = """
import sys
from llama_cpp import Llama

options = {"flash_attn": False} if sys.argv[2:] else {}
model = Llama(sys.argv[1], n_ctx=256, n_threads=2, n_threads_batch=2, verbose=False, **options)
print(ascii(model("the eaves " * 5, max_tokens=12, temperature=0)["choices"][0]["text"]))
"""


@pytest.fixture(scope="module")
def generate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("program")
    (folder / "app.py").write_text(PROGRAM)
    for name in ("llama_cpp", "diskcache"):
        (folder / name).symlink_to(next(HOME.glob(f"bindings/lib/python3*/site-packages/{name}")))
    model, variables = random_model("tiny", folder), {"LLAMA_CPP_LIB_PATH": str(HOME / "bindings" / "lib")}
    return lambda launcher, *more: run(
        sys.executable, *launcher, folder / "app.py", model, *more, **variables
    )


def test_it_is_served_and_generates_as_stock(generate):
    stock, ours = generate([]), generate(["-m", "eaves", "run"])
    assert ours.stdout == stock.stdout
    share = r"eaves: the attention that it served .*% of the time.*\n"
    report = share + r"  llama.cpp\n +[1-9]\d*  calls served by eaves\n"
    assert re.fullmatch(report, ours.stderr[ours.stderr.index("eaves: ") :])


def test_a_program_that_turns_flash_attention_off_is_told_so(generate):
    log = generate(["-m", "eaves", "run"], "off").stderr
    assert log.count("eaves: ") == 1 and "got no work, because flash attention is off" in log
