"""Peers that compile for a minute or must be fetched. `tools/test-llama peers` names this file."""

import os

import pytest
from test_cli_peers import forms_of

from eaves._bench import peers


def test_compiled_flex_is_a_form_of_torch(flex_form, run_json):
    flex_form()
    command = "bench --shape 2,4,300,16 --kv-heads 2 --pattern window --bias --softcap 2 --rounds 1"
    (result,) = run_json(command)["results"]
    assert (forms_of(result, "torch"), result["left_out"]) == ({"unfused", "flex", "flex, small blocks"}, [])


@pytest.mark.parametrize(
    ("options", "forms"),
    [
        ("--shape 2,4,70,32 --kv-heads 2 --pattern causal --softcap 2", 1),
        ("--shape 3,2,70,32 --pattern padded --dtype bf16 --bias", 1),
        ("--shape 2,4,1,600,32 --kv-heads 2 --kv-dtype f16", 2),
        ("--shape 1,4,1,300,64 --kv-heads 2 --kv-dtype q8_0", 2),
        ("--shape 1,4,70,64 --kv-heads 2 --kv-dtype Q4_0 --pattern causal", 1),
        ("strided", 1),
        ("--shape 1,4,1,70,32 --kv-heads 2 --kv-dtype fp8", 0),
    ],
)
def test_llama_cpp_is_a_peer_when_its_library_is_named(options, forms, monkeypatch, run_json):
    monkeypatch.setattr(peers, "PEERS", ())
    (result,) = run_json(f"bench --rounds 1 {options} --ggml", os.environ["EAVES_TEST_GGML"])["results"]
    assert len(forms_of(result, "llama.cpp")) == forms
    assert [failure["kind"] for failure in result["failures"]] == ([] if forms else ["unsupported"])
