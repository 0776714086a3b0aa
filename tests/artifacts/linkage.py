"""What the files in dist/ export and load, read without running them."""

import re
import tarfile
import zipfile
from pathlib import Path, PurePosixPath

import lief
import pytest

ROOT = Path(__file__).parents[2]
# The wheel's tag, the processor, and the libraries that every such system has.
LINUX = r"lib(c|m|dl|pthread|gcc_s)\.so\.\d|ld-linux-.*"
PLATFORMS = {
    "linux-x86_64": ("manylinux_2_28_x86_64", "X86_64", LINUX),
    "linux-aarch64": ("manylinux_2_28_aarch64", "ARM64", LINUX),
    "macos-arm64": ("macosx_11_0_arm64", "ARM64", r"/usr/lib/lib(System\.B|iconv\.2|charset\.1)\.dylib"),
    "windows-x86_64": (
        "win_amd64",
        "X86_64",
        r"(?i)(kernel32|ntdll|msvcrt|psapi|userenv|ws2_32|bcryptprimitives|api-ms-win-core-[\w-]+)\.dll",
    ),
}
HEADER = (ROOT / "crates/eaves-c/include/eaves.h").read_text()
METERS = ("served", "nanoseconds")
EXPORTS = {
    "_native": {"PyInit__native"},
    "eaves_c": set(re.findall(r"^\w[\w *]*?(eaves_\w+)\(", HEADER, re.MULTILINE)),
    "eaves_ggml": {"ggml_backend_init", "ggml_backend_score"}
    | {f"eaves_ggml_{name}" for name in (*METERS, "keep_remarks", "remark", "summarise")},
    "eaves_onnx": {"RegisterCustomOps", *(f"eaves_onnx_{name}" for name in METERS)},
}
NATIVE = re.compile(
    rf"(?:lib)?({'|'.join(EXPORTS)}|eaves-ggml)(\.abi3)?(\.so|\.so\.0|\.dylib|\.dll|\.pyd|\.exe)?"
)


def contents(path):
    """The name, mode and bytes of each file."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as packed:
            return [(x.filename, x.external_attr >> 16, packed.read(x)) for x in packed.infolist()]
    with tarfile.open(path) as packed:
        return [(x.name, x.mode, packed.extractfile(x).read()) for x in packed if x.isfile()]


@pytest.fixture(
    scope="module", params=[(name, kind) for name in PLATFORMS for kind in ("wheel", "archive")], ids=" ".join
)
def artifact(request, tmp_path_factory):
    platform, kind = request.param
    pattern = f"*-abi3-{PLATFORMS[platform][0]}.whl" if kind == "wheel" else f"*-{platform}.*"
    (path,), folder, binaries = ROOT.glob(f"dist/{pattern}"), tmp_path_factory.mktemp(platform), {}
    for name, mode, data in contents(path):
        if match := NATIVE.fullmatch(PurePosixPath(name).name):
            assert mode & 0o100 or match[1] != "eaves-ggml" or platform.startswith("windows")
            (folder / match[0]).write_bytes(data)
            binaries[match[1]] = lief.parse(folder / match[0])
    assert binaries.keys() == {
        "eaves_ggml",
        "eaves_onnx",
        "eaves-ggml",
        "_native" if kind == "wheel" else "eaves_c",
    }
    return platform, binaries


def test_each_library_exports_its_interface_and_no_more(artifact):
    platform, binaries = artifact
    for name in binaries.keys() & EXPORTS.keys():
        found = {function.name for function in binaries[name].exported_functions}
        if platform.startswith("macos"):
            # Zig's linker adds these. Under two-level names, no other library can bind to them by accident.
            assert binaries[name].header.has(lief.MachO.Header.FLAGS.TWOLEVEL)
            added = r"_(_mh_dylib_header|__dso_handle|rust_eh_personality|_ZN3std9panicking11EMPTY_PANIC.*)"
            found = {symbol.removeprefix("_") for symbol in found if not re.fullmatch(added, symbol)}
        preloaded = {"ggml_backend_dev_init"} if (name, platform[:5]) == ("eaves_ggml", "linux") else set()
        assert found == EXPORTS[name] | preloaded


def test_each_loads_only_what_the_system_has(artifact):
    platform, binaries = artifact
    _, processor, usual = PLATFORMS[platform]
    for name, binary in binaries.items():
        assert binary.abstract.header.architecture.name == processor
        if platform.startswith("macos"):
            needed = [x.name for x in binary.libraries if x.command != lief.MachO.LoadCommand.TYPE.ID_DYLIB]
        else:
            needed = list(binary.libraries)
        others = {library for library in needed if not re.fullmatch(usual, library)}
        assert needed and others == (
            {"python3.dll"} if (name, platform[:3]) == ("_native", "win") else set()
        ), name


def test_each_meets_its_systems_own_demands(artifact):
    platform, binaries = artifact
    for name, binary in binaries.items():
        if platform.startswith("linux"):
            versions = [
                x.name for need in binary.symbols_version_requirement for x in need.get_auxiliary_symbols()
            ]
            assert max(int(x.split(".")[1]) for x in versions if x.startswith("GLIBC_")) <= 28
            if name in ("eaves_c", "eaves_ggml"):  # The pool's threads outlive a dlclose.
                assert binary[lief.ELF.DynamicEntry.TAG.FLAGS_1].has(lief.ELF.DynamicEntryFlags.FLAG.NODELETE)
        elif platform.startswith("macos"):
            # Apple Silicon runs nothing unsigned, and only Python's own functions may be left for later.
            assert binary.has_code_signature and list(binary.build_version.minos) <= [11, 0, 0]
            unbound = {x.symbol.name for x in binary.bindings if x.has_symbol and not x.has_library}
            assert all(name == "_native" and "Py" in symbol for symbol in unbound), unbound
            if name.startswith("eaves_"):
                assert binary[lief.MachO.LoadCommand.TYPE.ID_DYLIB].name == f"@rpath/lib{name}.dylib"
        else:
            flags = lief.PE.OptionalHeader.DLL_CHARACTERISTICS
            assert binary.optional_header.has(flags.DYNAMIC_BASE) and binary.optional_header.has(
                flags.NX_COMPAT
            )


def test_no_file_names_the_builders_folders():
    files = [file for path in ROOT.glob("dist/eaves-*") for file in contents(path)]
    folders = [str(ROOT).encode(), f"{Path.home()}/.".encode()]
    assert files and not [name for name, _, data in files if any(folder in data for folder in folders)]
