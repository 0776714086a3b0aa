"""A user's own kernel, named as `module:function`, with the signature of `scaled_dot_product_attention`."""

import functools
import importlib
import os
import sys
from collections.abc import Callable

from eaves.cli.arrays import Array
from eaves.cli.contenders.forms import Call, Contender, bound, sdpa_options
from eaves.cli.errors import ContenderError
from eaves.cli.inputs import Inputs
from eaves.cli.workloads import Workload


def contender(name: str) -> Contender:
    return Contender(name, "yours", functools.partial(_form, name), is_users=True)


def load(name: str) -> None:
    """Imports the kernel, so that a failure to do so is told from a failed call."""
    _function(name)


@functools.cache
def _function(name: str) -> Callable[..., Array]:
    module, _, path = name.partition(":")
    sys.path.insert(0, os.getcwd())
    found: object = functools.reduce(getattr, path.split("."), importlib.import_module(module))
    if not callable(found):
        raise TypeError(f"{path} is of type {type(found).__name__}, not a function")
    return found


def _form(name: str, w: Workload, inputs: Inputs, threads: int) -> Call:
    if not w.is_standard:
        raise ContenderError("unsupported", "its signature has no softcap, pages or second type for K and V")
    return bound(_function(name), w, inputs.q, inputs.k, inputs.v, sdpa_options(w, inputs))
