"""Opening models: the session, the patch, `eaves onnx`, and files that are large, linked or damaged."""

import os
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import InferenceSession as ImportedEarlier

import eaves.onnxruntime
from eaves._core.libraries import onnx_operators
from eaves._onnx import files
from eaves.cli import main
from eaves.onnxruntime import _session
from onnx_graphs import assert_same_results, assert_served, model, options, randn

FEEDS = {"x": randn(2, 40, 64)}
BODY = """
    q = MatMul(x, weights)  k = Transpose <perm = [0, 2, 1]> (x)  s = MatMul(q, k)  w = Softmax(s)
    out = MatMul(w, x)
"""
SERVED = "eaves serves 1 of 1 attention nodes"


def source():
    return model(BODY, FEEDS, weights=randn(64, 64) / np.float32(64))


@pytest.fixture
def path(tmp_path):
    onnx.save(source(), tmp_path / "in.onnx")
    return tmp_path / "in.onnx"


@pytest.fixture(params=["beside", "linked"])
def external(request, tmp_path):
    """Linked is as in Hugging Face's cache."""
    folder = tmp_path / "a model, é"
    folder.mkdir()
    onnx.save(source(), folder / "in.onnx", save_as_external_data=True, location="in.onnx_data")
    if request.param == "linked":
        (tmp_path / "blobs").mkdir()
        for number, file in enumerate(sorted(folder.iterdir())):
            file.symlink_to(file.rename(tmp_path / "blobs" / str(number)))
    return folder / "in.onnx"


def contents(folder):
    return {file: file.is_file() and file.read_bytes() for file in folder.rglob("*")}


def stock():
    return onnxruntime.InferenceSession(source().SerializeToString())


def with_library(file, capsys):
    assert main(["onnx", "--path"]) == 0
    registered = options()
    registered.register_custom_ops_library(capsys.readouterr().out.splitlines()[-1])
    return onnxruntime.InferenceSession(file, registered)


def test_a_session_only_reads_its_files(external, tmp_path):
    before = contents(tmp_path)
    assert_same_results(stock(), session := eaves.onnxruntime.InferenceSession(external), FEEDS, calls=1)
    assert isinstance(session, onnxruntime.InferenceSession)
    assert contents(tmp_path) == before


def test_options_serve_any_number_of_sessions(path, external):
    shared = options(threads=3)
    for file in (external, str(path), path.read_bytes(), external):
        session = eaves.onnxruntime.InferenceSession(
            file, sess_options=shared, providers=["CPUExecutionProvider"]
        )
        session.set_providers(["CPUExecutionProvider"])
        assert_same_results(stock(), session, FEEDS, calls=1)
        assert session.get_session_options().intra_op_num_threads == 3


def test_options_that_have_the_library_or_come_from_a_session(path):
    registered = options()
    registered.register_custom_ops_library(str(onnx_operators()))
    first = eaves.onnxruntime.InferenceSession(path, registered)
    second = eaves.onnxruntime.InferenceSession(path, first.get_session_options())
    assert (first.served, second.served) == (1, 1)


def test_threads_share_a_session(path):
    session, inputs = (
        eaves.onnxruntime.InferenceSession(path, options()),
        [randn(2, 200 + i, 64) for i in range(8)],
    )
    with ThreadPoolExecutor(4) as pool:
        for x, (out,) in zip(inputs, pool.map(lambda x: session.run(None, {"x": x}), inputs), strict=True):
            np.testing.assert_array_equal(out, session.run(None, {"x": x})[0])


def test_a_model_that_the_runtime_saves_needs_no_eaves(path, tmp_path):
    saving = options()
    saving.optimized_model_filepath = str(tmp_path / "saved.onnx")
    session = eaves.onnxruntime.InferenceSession(path, saving)
    assert session.served == 0 and "it is to be saved" in session.report()
    assert_same_results(stock(), onnxruntime.InferenceSession(tmp_path / "saved.onnx"), FEEDS, calls=0)


def test_a_model_for_another_device_is_left(path, monkeypatch):
    monkeypatch.setattr(_session, "_ON_CPU", ())
    session = eaves.onnxruntime.InferenceSession(path, providers=[("CPUExecutionProvider", {})])
    assert (
        session.report() == "the model stays with ONNX Runtime, because it is to run on CPUExecutionProvider"
    )


def test_a_rewritten_model_that_does_not_open_gives_way_to_the_original(path, monkeypatch):
    rewrite = files.in_memory
    monkeypatch.setattr(files, "in_memory", lambda *arguments: (rewrite(*arguments)[0], b"junk", None))
    session = eaves.onnxruntime.InferenceSession(path)
    assert session.served == 0 and "stays with ONNX Runtime" in session.report()
    assert_same_results(stock(), session, FEEDS)


def test_the_patch(path):
    with eaves.onnxruntime.patch() as outer:
        inner = eaves.onnxruntime.patch()
        assert inner.report() == "no sessions"
        inner.undo()
        inner.undo()
        session = ImportedEarlier(path)
        assert eaves.onnxruntime.InferenceSession(path.read_bytes()).served == 1
    assert outer.report() == f"{path}: {SERVED}\na model in memory: {SERVED}"
    assert session.report() == SERVED and inner.report() == "no sessions"
    assert_same_results(stock(), session, FEEDS, calls=1)
    assert_same_results(stock(), ImportedEarlier(path), FEEDS, calls=0)


@pytest.mark.parametrize("is_external", [False, True])
def test_the_command_writes_a_model_that_stands_alone(path, external, is_external, tmp_path, capsys):
    before, folder = contents(tmp_path), tmp_path / "written"
    folder.mkdir()
    assert main(["onnx", str(external if is_external else path), str(folder / "out.json")]) == 0
    assert capsys.readouterr().out == f"{SERVED}\n"
    assert before.items() <= contents(tmp_path).items()
    assert sorted(os.listdir(folder)) == ["out.json", "out.json.data"][: 1 + is_external]
    moved = folder.rename(tmp_path / "moved") / "out.json"
    assert_same_results(stock(), with_library(moved, capsys), FEEDS, calls=1)
    again = eaves.onnxruntime.InferenceSession(moved)
    assert again.report() == SERVED
    assert_same_results(stock(), again, FEEDS)


def refused(capsys, *arguments):
    assert main(["onnx", *map(str, arguments)]) == 2
    return capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is no ONNX model"),
        (b'{"model_type": "bert"}', "is no ONNX model"),
        (b"PK\x03\x04" + bytes(60), "is no ONNX model"),
        (source().SerializeToString()[:-3000], "or is damaged"),
        (b"\x14\0\0\0ORTM" + bytes(60), "ONNX Runtime's own format"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=["empty", "json", "zip", "cut", "ort", "pointer"],
)
def test_a_foreign_file_is_refused(path, content, message, capsys):
    path.write_bytes(content)
    assert message in refused(capsys, path, path.with_name("out.onnx"))
    assert os.listdir(path.parent) == ["in.onnx"]
    errors = []
    for host in (onnxruntime, eaves.onnxruntime):
        with pytest.raises(Exception) as caught:
            host.InferenceSession(path, options())
        errors.append((caught.type, str(caught.value)))
    assert errors[0] == errors[1]


def test_a_graph_with_a_loose_end_is_refused(path, capsys):
    onnx.save(model(BODY, FEEDS), path)
    assert "nothing in it makes 'weights'" in refused(capsys, path, path.with_name("out.onnx"))


def test_the_command_never_writes_over_what_it_reads(external, tmp_path, capsys):
    (tmp_path / "link.onnx").symlink_to(external)
    before = contents(tmp_path)
    for target in (external, tmp_path / "link.onnx", external.with_name("in.onnx_data")):
        assert "the model is read from there" in refused(capsys, external, target)
    assert "not a regular file" in refused(capsys, external, tmp_path)
    assert "not a writable folder" in refused(capsys, external, tmp_path / "none" / "out.onnx")
    assert "No such file" in refused(capsys, tmp_path / "none.onnx", tmp_path / "out.onnx")
    assert "needs --path, or a model" in refused(capsys, external)
    assert contents(tmp_path) == before


def test_missing_and_distant_weights_are_refused(external, tmp_path, capsys):
    data, target = external.with_name("in.onnx_data"), tmp_path / "out.onnx"
    data.write_bytes(data.read_bytes()[:-1])
    assert "'in.onnx_data', which is missing or too short" in refused(capsys, external, target)
    data.unlink()
    data.symlink_to(tmp_path / "elsewhere")
    assert "outside its folder" in refused(capsys, external, target)
    assert not target.exists()


@pytest.mark.parametrize("is_external", [False, True])
def test_a_failed_write_leaves_the_earlier_file(path, external, is_external, tmp_path):
    (tmp_path / "out.onnx").write_bytes(b"earlier")
    before = contents(tmp_path)
    result = subprocess.run(
        [
            sys.executable,
            "-B",
            "-m",
            "eaves",
            "onnx",
            external if is_external else path,
            tmp_path / "out.onnx",
        ],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000)),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 2 and result.stderr.startswith("eaves onnx: error:"), result.stderr
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("Neg 0", "has no result"),
        ("Neg 1\nReturn 1", "does not exist yet"),
        ("Return 9", "does not exist"),
        ("Cosh 0\nReturn 1", "no such operator"),
        ("Transpose 0 0,0,1\nReturn 1", "no order of axes"),
        ("Integers  7,-1\nReshape 0,1 0\nReturn 2", "cannot be reshaped"),
        ("Integers  4611686018427387904,1,1,1\nExpand 0,1\nReturn 2", "too many elements"),
        ("Integer  40\nGather 0,1 1\nReturn 2", "no index 40"),
        ("MatMul 0,0\nReturn 1", "cannot be multiplied"),
        ("Not 0\nReturn 1", "cannot take"),
    ],
)
def test_a_damaged_recipe_is_an_error(recipe, message, capsys):
    damaged = model("out = Identity(x)", FEEDS)
    damaged.graph.node[0].CopyFrom(
        onnx.helper.make_node("Attention", "x", ["out"], domain="eaves", recipe=recipe)
    )
    damaged.opset_import.add(domain="eaves", version=1)
    with pytest.raises(Exception, match=f"eaves: .*{message}"):
        with_library(damaged.SerializeToString(), capsys).run(None, FEEDS)


def test_nodes_in_any_order():
    backwards = source()
    backwards.graph.node.reverse()
    assert_served(backwards, FEEDS)


def test_weights_at_an_odd_place_in_their_file(tmp_path):
    bias, body = randn(40, 40), BODY.replace("w = Softmax(s)", "t = Add(s, bias)  w = Softmax(t)")
    made = model(body, FEEDS, weights=randn(64, 64) / np.float32(64), bias=bias)
    tensor = next(x for x in made.graph.initializer if x.name == "bias")
    onnx.external_data_helper.set_external_data(tensor, "bias", offset=1, length=bias.nbytes)
    tensor.ClearField("raw_data")
    (tmp_path / "bias").write_bytes(b"\0" + bias.tobytes())
    (tmp_path / "in.onnx").write_bytes(made.SerializeToString())
    assert_served(tmp_path / "in.onnx", FEEDS)
