"""A torch that is too old, or that lacks what eaves uses where it can."""

import re
from pathlib import Path

import pytest

from eaves._torch import versions
from eaves._torch.versions import OLDEST
from support import run_python

ROOT = Path(__file__).parent.parent


def test_the_oldest_torch_is_the_same_wherever_it_is_stated():
    assert set(re.findall(r"torch>=([\d.]+)", (ROOT / "pyproject.toml").read_text())) == {OLDEST}
    assert f"torch {OLDEST} or later" in (ROOT / "docs/torch.md").read_text()


def test_an_older_torch_gets_one_message_and_numpy_calls_go_on():
    code = """
        import numpy as np, torch, eaves
        torch.__version__ = "2.5.1+cpu"
        x = torch.ones(1, 1, 2, 2)
        for call in (
            lambda: eaves.attention(x, x, x),
            lambda: eaves.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
            lambda: eaves.KVCache(1, 1, 2, dtype=torch.float32).append(x, x),
            lambda: eaves.torch,
            lambda: eaves.distributed,
        ):
            try:
                call()
            except ImportError as error:
                print(error)
        print(eaves.scaled_dot_product_attention(*[x.numpy()] * 3).sum())
    """
    message = f"eaves needs torch {OLDEST} or later, but 2.5.1+cpu is installed"
    assert run_python(code).splitlines() == [message] * 5 + ["4.0"]


def test_numpy_calls_beside_a_stub_of_torch():
    code = """
        import sys, types, unittest.mock, numpy as np, eaves
        for stub in (types.ModuleType("torch"), unittest.mock.MagicMock()):
            sys.modules["torch"] = stub
            print(eaves.attention(*np.ones((3, 2, 2)), dropout_p=1e-30).sum().round())
    """
    assert run_python(code).split() == ["4.0", "4.0"]


def test_a_torch_without_the_private_functions_still_works():
    # torch itself needs some of them, so they are missing only while eaves looks for them.
    code = """
        import torch, eaves, support
        names = "_is_any_autocast_enabled _has_storage _len_torch_dispatch_stack _is_tracing "
        names += "_are_functorch_transforms_active"
        owners = {name: torch._C for name in names.split()} | {"_empty_strided_cpu": torch._C._dynamo.guards}
        saved = {name: getattr(owner, name) for name, owner in owners.items()}
        for name, owner in owners.items():
            delattr(owner, name)
        if hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
            del torch.Tensor.__dlpack_c_exchange_api__
        q, k, v = support.qkv()
        expected = eaves.attention(q.numpy(), k.numpy(), v.numpy())
        import eaves._torch.versions
        for name, owner in owners.items():
            setattr(owner, name, saved[name])

        assert (eaves.attention(q, k, v).numpy() == expected).all()
        for dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
            support.assert_matches_reference(q, k.to(dtype), v.to(dtype))
        import variants
        variants.check_gradients("all", (9, 21))
        with torch.autocast("cpu"):
            print(eaves.attention(q, k, v).dtype)
    """
    assert run_python(code) == "torch.bfloat16"


def test_a_private_function_that_has_no_stand_in_fails_only_where_it_is_used():
    missing = versions._required("_C._no_such_function")
    with pytest.raises(RuntimeError, match=r"needs torch\._C\._no_such_function .* has none"):
        missing()
