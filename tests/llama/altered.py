"""A program on a real ggml whose sources have changed, as a later release's may.

It checks its own results.
"""

import os
import re
import shutil
from pathlib import Path

import pytest
from programs import EAVES, HOME, lines, run, served

CMAKE = HOME / "venv" / "bin" / "cmake"
GAP = "long : 64; long : 64;"  # Initialisers pass over these, so only the layout changes.
HARMLESS = [
    ("CMakeLists.txt", r"(set\(GGML_VERSION_MINOR) \d+", r"\1 70"),
    ("src/ggml-backend-impl.h", r"(#define GGML_BACKEND_API_VERSION) \d+", r"\1 70"),
    ("src/ggml-backend-impl.h", r"(struct ggml_backend(_device|_reg)?_i \{)", rf"\1 {GAP}"),
    ("include/ggml.h", r"(GGML_OP_FLASH_ATTN_EXT,)(\s+)(GGML_OP_FLASH_ATTN_BACK,)", r"\3\2\1"),
    ("src/ggml.c", r'("FLASH_ATTN_EXT",)(\s+)("FLASH_ATTN_BACK",)', r"\3\2\1"),
]
OTHER_MEANING = [("src/ggml-cpu/ops.cpp", r"s \+= mv;", "s -= mv;")]
OTHER_TENSOR = [("include/ggml.h", r"(struct ggml_tensor \{)", rf"\1 {GAP}")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, host = tmp_path_factory.mktemp("altered"), Path(__file__).with_name("host.c")
    shutil.copytree(HOME / "source" / "vendor" / "llama.cpp" / "ggml", folder / "ggml")
    (folder / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.19)\nproject(host C CXX)\nadd_subdirectory(ggml)\n"
        f'add_executable(host "{host}")\ntarget_link_libraries(host ggml m)\n'
    )
    return folder


# Each case adds its changes to those before it, which saves most of a build.
@pytest.mark.parametrize(
    ("changes", "backends", "count", "said"),
    [
        (HARMLESS, "CPU CPU eaves", 2, "serving attention on ggml's threads (ggml 1.70."),
        (OTHER_MEANING, "CPU CPU CPU", 0, "gives another result"),
        (OTHER_TENSOR, "CPU CPU", 0, "the plug-in is off, because the tensors"),
    ],
    ids=["other tables and numbers", "another meaning", "another tensor"],
)
def test_the_results_stay_right(folder, changes, backends, count, said):
    for name, pattern, replacement in changes:
        text, found = re.subn(pattern, replacement, (folder / "ggml" / name).read_text())
        assert found, pattern
        (folder / "ggml" / name).write_text(text)
    options = [f"-DGGML_{name}=OFF" for name in ("OPENMP", "NATIVE", "LLAMAFILE", "CPU_REPACK")]
    run(
        CMAKE,
        "-S",
        folder,
        "-B",
        folder / "build",
        "-DCMAKE_BUILD_TYPE=None",
        "-DBUILD_SHARED_LIBS=ON",
        *options,
    )
    run(CMAKE, "--build", folder / "build", "--parallel", os.environ.get("JOBS", os.cpu_count()))
    done = run(*EAVES, "--", folder / "build" / "host")
    assert (done.stdout.split(), served(done.stderr)) == (backends.split(), (count, 0))
    assert said in lines(done.stderr)[0]
