"""The native files that the package ships for other programs."""

import sys
from pathlib import Path

_LIBRARY = {"win32": "{}.dll", "darwin": "lib{}.dylib"}.get(sys.platform, "lib{}.so")
GGML_PLUGIN = _LIBRARY.format("eaves_ggml")


def _beside_package(name: str, what: str) -> Path:
    path = Path(__file__).absolute().parent.with_name(name)
    if not path.is_file():
        raise FileNotFoundError(f"there is no {path}: {what} is built for 64-bit Linux, macOS and Windows")
    return path


def ggml_plugin() -> Path:
    return _beside_package(GGML_PLUGIN, "the plug-in")


def ggml_launcher() -> Path:
    return _beside_package("eaves-ggml" + ".exe" * (sys.platform == "win32"), "the launcher")


def onnx_operators() -> Path:
    return _beside_package(_LIBRARY.format("eaves_onnx"), "the library of operators")
