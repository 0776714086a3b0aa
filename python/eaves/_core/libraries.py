"""The native libraries that the package ships for other programs to load."""

from pathlib import Path


def _beside_package(name: str, what: str) -> Path:
    path = Path(__file__).absolute().parent.with_name(name)
    if not path.is_file():
        raise FileNotFoundError(f"{what} is not installed: there is no {path}")
    return path


GGML_PLUGIN = "libeaves_ggml.so"


def ggml_plugin() -> Path:
    return _beside_package(GGML_PLUGIN, "the plug-in, which needs 64-bit Linux,")


def onnx_operators() -> Path:
    return _beside_package("libeaves_onnx.so", "the library of operators, which needs 64-bit Linux,")
