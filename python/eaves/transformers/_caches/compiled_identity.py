"""Compares a compiled model with a stored cache's, in an operator, since no compiler can trace that."""

import ctypes
import json
import weakref

import torch
from torch import Tensor
from transformers import PreTrainedModel

from eaves._torch.checks import require_in_graph
from eaves.transformers._caches import identity

_models: weakref.WeakValueDictionary[int, PreTrainedModel] = weakref.WeakValueDictionary()


def compare(saved: str, model: PreTrainedModel) -> None:
    """Has the graph refuse a model without this identity, which is in JSON."""
    require_in_graph(torch.ops.eaves.compare_model(saved, _number_of(id(model))), "this is another model")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _number_of(address: int) -> int:
    """This runs while the model is traced, and so alive. torch 2.6 could not pass the model itself."""
    _models[address] = ctypes.cast(address, ctypes.py_object).value
    return address


def _compare(saved: str, number: int) -> Tensor:
    # An exported program has outlived its model.
    if number in _models and (
        why := identity.difference(json.loads(saved), identity.of_model(_models[number]))
    ):
        raise ValueError(f"this cache was not saved from this model: {why}")
    return torch.tensor(True)


torch.library.define("eaves::compare_model", "(str saved, int number) -> Tensor")
torch.library.impl("eaves::compare_model", "CompositeExplicitAutograd", _compare)
torch.library.register_fake("eaves::compare_model", lambda *_: torch.empty((), dtype=torch.bool))
