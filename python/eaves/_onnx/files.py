"""Reading and writing models, with weights that may lie in files of their own."""

import gc
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

import onnx
import onnx_ir as ir

from eaves._core.files import replacing
from eaves._onnx.outcome import Outcome
from eaves._onnx.rewrite import rewrite


def load(source: Path | bytes) -> ir.Model:
    """External weights are not read. A ValueError says what is wrong with the file."""
    data, name = (source, "the model") if isinstance(source, bytes) else (source.read_bytes(), str(source))
    if data[4:8] == b"ORTM":
        raise ValueError(
            f"{name} is in ONNX Runtime's own format; eaves needs the .onnx file that it was made from"
        )
    if data.startswith(b"version https://git-lfs"):
        raise ValueError(f"{name} is only Git LFS's pointer to the model; run `git lfs pull`")
    try:
        proto = onnx.ModelProto.FromString(data)
        del data
        if not (proto.ir_version and proto.graph.output and proto.opset_import):
            raise ValueError("it has no graph with outputs, or no versions")
        return _checked(ir.serde.deserialize_model(proto))
    except MemoryError:
        raise
    except Exception as error:  # protobuf and onnx-ir have many kinds
        raise ValueError(f"{name} is no ONNX model, or is damaged: {error}") from None


def _checked(model: ir.Model) -> ir.Model:
    for node in model.graph.all_nodes():
        for value in node.inputs:
            if value is not None and not (
                value.producer() or value.is_graph_input() or value.is_initializer()
            ):
                raise ValueError(f"nothing in it makes {value.name!r}")
    return model


def _external(model: ir.Model) -> Iterator[tuple[ir.ExternalTensor, Callable[[ir.ExternalTensor], None]]]:
    """Each tensor that lies in another file, with the function that puts another in its place."""

    def set_attribute(node: ir.Node, key: str, tensor: ir.ExternalTensor) -> None:
        node.attributes.add(ir.AttrTensor(key, tensor))

    for graph in model.graphs():
        for value in graph.initializers.values():
            if isinstance(value.const_value, ir.ExternalTensor):
                yield value.const_value, partial(setattr, value, "const_value")
    for node in model.graph.all_nodes():
        for key, attribute in node.attributes.items():
            if isinstance(attribute.value, ir.ExternalTensor):
                yield attribute.value, partial(set_attribute, node, key)


def locate_weights(model: ir.Model, path: Path) -> list[Path]:
    """The folder of the external weights and then their files, which the model now names without links.

    They must lie under the folder of the model, or of the file that it links to, as in Hugging Face's cache.
    """
    tensors = list(_external(model))
    files = {tensor.location: (path.parent / tensor.location).resolve() for tensor, _ in tensors}
    folders = path.parent.resolve(), path.resolve().parent
    folder = next((x for x in folders if all(file.is_relative_to(x) for file in files.values())), None)
    if folder is None:
        raise ValueError(f"{path} has weights outside its folder")
    for old, replace in tensors:
        file = files[old.location]
        if not file.is_file() or file.stat().st_size < (old.offset or 0) + old.nbytes:
            raise ValueError(
                f"{path} has weights in {os.fspath(old.location)!r}, which is missing or too short"
            )
        place = file.relative_to(folder).as_posix(), old.offset, old.length, old.dtype
        replace(ir.ExternalTensor(*place, shape=old.shape, name=old.name, base_dir=folder))
    return [folder, *set(files.values())] if tensors else []


def _rewrite(model: ir.Model, threads: int = 0, refusals: Mapping[str, str] = {}) -> Outcome:
    try:
        return rewrite(model, threads, refusals)
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"the model's graph is damaged, or new to eaves ({error!r})") from error


def in_memory(
    source: Path | bytes, threads: int, refusals: Mapping[str, str]
) -> tuple[Outcome, bytes | None, Path | None]:
    """The outcome, the model if eaves serves any of it, and the folder of its external weights."""
    model = load(source)
    folder = None if isinstance(source, bytes) else next(iter(locate_weights(model, source)), None)
    outcome = _rewrite(model, threads, refusals)
    proto = ir.to_proto(model) if outcome.served else None
    # This frees a copy of the weights before the next is made.
    del model
    gc.collect()
    return outcome, None if proto is None else proto.SerializeToString(), folder


def convert(source: Path, target: Path) -> Outcome:
    """Writes the new model, and any external weights to its name with `.data`. A failure leaves neither."""
    model, data = load(source), target.with_name(f"{target.name}.data")
    weights = locate_weights(model, source)[1:]
    for written in (target, data) if weights else (target,):
        if written.exists() and any(map(written.samefile, (source, *weights))):
            raise ValueError(f"cannot write {written}: the model is read from there")
    outcome = _rewrite(model)
    if not weights:
        with replacing(target.resolve()) as file:
            file.write(ir.to_proto(model).SerializeToString())
        return outcome
    with tempfile.TemporaryDirectory(prefix=".eaves-", dir=target.parent) as folder:
        ir.save(model, Path(folder, target.name), format="protobuf", external_data=data.name)
        for written in (data, target):
            if (draft := Path(folder, written.name)).exists():
                draft.replace(written)
    return outcome
