"""Opens a rewritten model in place of the user's.

ONNX Runtime has no public way to do that for a session that somebody else makes. So this uses the private
method with which a session opens its model, and the three attributes that the method reads.
"""

import importlib.util
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import onnxruntime

from eaves._core.libraries import onnx_operators
from eaves._onnx.outcome import Outcome

OPEN = "_create_inference_session"
if importlib.util.find_spec("onnx_ir") is None:
    raise ImportError("eaves needs the package onnx-ir to rewrite ONNX models: pip install onnx-ir")
if not hasattr(onnxruntime.InferenceSession, OPEN):
    raise ImportError(f"eaves cannot work with ONNX Runtime {onnxruntime.__version__}, which has no {OPEN}")
_stock_open: Callable[..., None] = getattr(onnxruntime.InferenceSession, OPEN)

# Azure's provider computes nothing here.
_ON_CPU = ("CPUExecutionProvider", "AzureExecutionProvider")
_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
_OLD = "ONNX Runtime before 1.28 gives its operator another meaning"
_IS_OLD = tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 28)
_REFUSALS = dict.fromkeys(("Attention", "com.microsoft.GroupQueryAttention") if _IS_OLD else (), _OLD)


class InferenceSession(onnxruntime.InferenceSession):  # type: ignore[misc]
    """ONNX Runtime's session, with the same arguments, whose attention runs on eaves.

    The model is rewritten in memory, and its file is only read.

    Attributes:
        served: The number of attention nodes that eaves computes.
    """

    served: int
    _outcome: Outcome

    def _create_inference_session(self, *arguments: Any, **keywords: Any) -> None:
        open_model(self, *arguments, **keywords)

    def report(self) -> str:
        """What is served, and why any attention is not."""
        return self._outcome.text()


# The active patches' functions, which are told of each model's name and outcome. The tuple is replaced whole.
listeners: tuple[Callable[[str, Outcome], None], ...] = ()


def open_model(session: Any, providers: Sequence[Any] | None, *arguments: Any, **keywords: Any) -> None:
    """What eaves cannot do, ONNX Runtime does by itself, errors included."""
    path, given, options = session._model_path, session._model_bytes, session._sess_options
    own = options or onnxruntime.SessionOptions()
    outcome = Outcome(whole=_reason_to_leave(own, providers or ()))
    try:
        if not outcome.whole:
            outcome, model = _rewritten(Path(path) if path else given, own)
            if model is not None:
                session._model_path, session._model_bytes, session._sess_options = None, model, own
                _stock_open(session, providers, *arguments, **keywords)
    except Exception as error:
        outcome = Outcome(whole=" ".join(str(error).split()) or type(error).__name__)
    finally:
        session._model_path, session._model_bytes = path, given
    if not outcome.served:
        session._sess_options = options
        _stock_open(session, providers, *arguments, **keywords)
    session._outcome, session.served = outcome, outcome.served
    if not isinstance(session, InferenceSession) and not hasattr(type(session), "report"):
        session.report = outcome.text
    for listener in listeners:
        listener(path or "a model in memory", outcome)


def _reason_to_leave(options: Any, providers: Sequence[Any]) -> str:
    names = [provider if isinstance(provider, str) else provider[0] for provider in providers]
    if others := [
        name for name in names if name in onnxruntime.get_available_providers() and name not in _ON_CPU
    ]:
        return f"it is to run on {others[0]}"
    if not names and getattr(options, "has_providers", bool)():
        return "its options have providers of their own"
    if options.optimized_model_filepath:
        return "it is to be saved, and would then need eaves to open"
    return ""


def _rewritten(source: Path | bytes, options: Any) -> tuple[Outcome, bytes | None]:
    """The model, if eaves serves any of it. The options then have what it needs."""
    from eaves._onnx import files  # onnx is slow to import

    library = onnx_operators()
    outcome, model, folder = files.in_memory(source, options.intra_op_num_threads, _REFUSALS)
    if model is not None:
        options.register_custom_ops_library(str(library))
    if model is not None and folder is not None and _weights_folder(options) != str(folder):
        options.add_session_config_entry(_WEIGHTS_FOLDER, str(folder))
    return outcome, model


def _weights_folder(options: Any) -> str | None:
    try:
        return str(options.get_session_config_entry(_WEIGHTS_FOLDER))
    except RuntimeError:
        return None
