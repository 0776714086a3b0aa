"""Imports point one way, from the command line down to the native module."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
# The top first. A module may import its own package and lower layers, but no other package of its layer.
LAYERS = [
    ["__main__"],
    ["cli"],
    ["_bench", "_run"],
    ["distributed", "flash_attn", "onnxruntime", "torch", "transformers"],
    ["__init__"],
    ["_migration", "_onnx", "_torch"],
    ["_core"],
    ["_native"],
]
DEPTHS = {part: depth for depth, parts in enumerate(LAYERS) for part in parts}
FRAMEWORKS = {"torch", "transformers"}


def module_name(path):
    return ".".join(path.relative_to(ROOT / "python").with_suffix("").parts).removesuffix(".__init__")


SOURCES = {
    module_name(path): path.read_text(encoding="utf-8")
    for pattern in ("*.py", "*.pyi")
    for path in (ROOT / "python/eaves").rglob(pattern)
}


def part_of(module):
    return [*module.split("."), "__init__"][1]


def imports(module, source):
    """The modules that it imports, also inside functions. A relative import comes with its dots."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = "." * node.level + (node.module or "")
            names = (f"{package}.{alias.name}" for alias in node.names)
            yield from (name if name in SOURCES else package for name in names)


GRAPH = {module: set(imports(module, source)) - {module} for module, source in SOURCES.items()}


def violations(graph):
    for module, imported in graph.items():
        own = part_of(module)
        if own not in DEPTHS:
            yield f"{module} is in no layer"
            continue
        for other in sorted(imported):
            package = other.partition(".")[0]
            if not package:
                yield f"{module} has a relative import"
            elif package in FRAMEWORKS and own in ("_core", "_migration", "__init__"):
                yield f"{module} imports {package}"
            elif package == "eaves" and part_of(other) != own and DEPTHS[part_of(other)] <= DEPTHS[own]:
                yield f"{module} imports {other}, which is not below it"
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        yield f"a circle: {' <- '.join(error.args[1])}"


def test_every_module_keeps_to_its_layer():
    assert list(violations(GRAPH)) == []


@pytest.mark.parametrize(
    ("module", "line", "message"),
    [
        ("eaves._core.plan", "def f():\n from eaves._torch import dispatch", "_torch.dispatch, which is not"),
        ("eaves._core.plan", "def f():\n import torch.nn", "plan imports torch"),
        ("eaves._torch.seeds", "from eaves import attention", "imports eaves, which is not"),
        ("eaves._bench.timing", "from eaves.cli.report import show", "cli.report, which is not"),
        ("eaves.flash_attn.rotary", "import eaves.torch", "eaves.torch, which is not"),
        ("eaves._core.arrays", "from eaves._core.blocks import quantize", "a circle"),
        ("eaves._core.arrays", "from . import blocks", "relative import"),
        ("eaves._helpers", "", "in no layer"),
    ],
)
def test_a_wrong_import_is_found(module, line, message):
    graph = {name: set() if "transformers" in name else found for name, found in GRAPH.items()}
    graph[module] = graph.get(module, set()) | set(imports(module, line))
    assert any(message in violation for violation in violations(graph))


def modules_named_in(rust):
    """Those of the package in any string or comment, and whatever it imports from the package."""
    named = {name for name in re.findall(r"\beaves(?:\.\w+)+", rust) if part_of(name) in DEPTHS}
    return (named | set(re.findall(r'import\([^"]*"(eaves)"', rust))) - {"eaves._native"}


def test_the_native_module_names_no_module_of_the_package():
    sources = [path.read_text(encoding="utf-8") for path in ROOT.glob("crates/eaves-python/src/**/*.rs")]
    assert sources and modules_named_in("\n".join(sources)) == set()
    assert modules_named_in('py.import("eaves._core.arrays")') == {"eaves._core.arrays"}
    assert modules_named_in('TYPE.import(py, "eaves", "Quantized")') == {"eaves"}
