"""Gives the attention of ONNX Runtime's models to eaves. docs/onnx.md is the manual."""

from eaves._core.pickles import publish as _publish
from eaves.onnxruntime._patch import Patch, patch
from eaves.onnxruntime._session import InferenceSession

__all__ = ["InferenceSession", "Patch", "patch"]
_publish(globals())
