"""Rewrites ONNX models, so that the operators of crates/eaves-onnx compute their attention."""
