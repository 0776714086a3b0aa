"""Each peer gets its fastest forms."""

from dataclasses import replace

import pytest
import samples
import torch
from torch.nn.attention.flex_attention import flex_attention

from eaves import _native
from eaves._bench import peers
from eaves._bench.errors import ContenderError
from eaves._bench.guard import runners, tasks
from eaves._bench.inputs import make_inputs, visible
from eaves._bench.peers import flex, onnx_runtime
from eaves._bench.peers.forms import Contender
from eaves._bench.reference import exact_answer
from eaves._bench.verify import answer_of, checked_error
from eaves._bench.workloads import PATTERNS, WORKLOADS, Workload

PROMPT = Workload("prompt", 2, 4, 4, 300, 300, 16)
DECODE = replace(PROMPT, kv_heads=2, queries=1)
FOLLOW_UP = replace(DECODE, batch=1, queries=7)


def assert_right(form, w):
    """In the peers' worker, which keeps their threads out of this process. Twice: a form may keep a cache."""
    worker, expected = runners._peers_worker(), exact_answer(w, make_inputs(w))
    worker.post(tasks.prepare, w, 1)
    for _ in range(2):
        answer = worker.call(60, tasks.answer, Contender("peer", "form", form))
        assert checked_error(answer, expected, w, is_ours=False) < (1e-5 if w.dtype == "f32" else 2e-3)


def forms_of(result, library):
    return {entry["form"] for entry in result["contenders"] if entry["library"] == library}


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("w", [PROMPT, replace(PROMPT, queries=7, bias=True)], ids=Workload.describe)
def test_multi_head_attention_takes_every_mask(w, pattern):
    assert_right(onnx_runtime.multi_head, replace(w, pattern=pattern))


@pytest.mark.parametrize(
    "w",
    [
        *(replace(DECODE, pattern=pattern) for pattern in PATTERNS),
        *(replace(FOLLOW_UP, pattern=pattern) for pattern in ("follow-up", "one-pad", "window")),
        replace(DECODE, dtype="f16"),
        replace(FOLLOW_UP, pattern="causal", bias=True, softcap=2.0),
    ],
    ids=Workload.describe,
)
def test_group_query_attention_takes_past_keys(w):
    assert_right(onnx_runtime.grouped, w)


def test_openvino_gets_every_thread():
    threads = min(2, _native.default_threads())
    assert runners._peers_worker().call(60, samples.openvino_threads, PROMPT, threads) == (True, threads)


@pytest.mark.parametrize(
    ("name", "block"), [("gpt2", 128), ("decode", 128), ("large-bias", 128), ("window", 64), ("padded", 32)]
)
def test_flex_gets_smaller_blocks_where_its_own_are_mostly_hidden(name, block):
    assert flex.fitted_block(WORKLOADS[name]) == block


@pytest.mark.parametrize("pattern", [name for name in PATTERNS if name != "full"])
def test_the_block_mask_of_flex_is_the_workloads_mask(pattern):
    w = replace(PROMPT, queries=290, pattern=pattern)
    blocks, seen = flex.options(w, make_inputs(w), 64)["block_mask"], torch.from_numpy(visible(w))
    item, query, key = torch.arange(len(seen))[:, None, None], torch.arange(290)[:, None], torch.arange(300)
    assert torch.equal(blocks.mask_mod(item, 0, query, key), seen[:, 0])
    occupied = torch.nn.functional.max_pool2d(seen.float(), blocks.BLOCK_SIZE, ceil_mode=True)
    assert torch.equal(blocks.to_dense().float(), occupied)


@pytest.fixture
def compile_as(monkeypatch):
    return lambda function: monkeypatch.setattr(flex, "_compiled", lambda *_: function)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_gets_groups_a_softcap_a_bias_and_a_mask_at_once(compile_as):
    compile_as(flex_attention)
    w = replace(DECODE, queries=40, pattern="padded", bias=True, softcap=2.0)
    inputs = make_inputs(w)
    answer = answer_of(flex.Flex(fitted=True)(w, inputs, 1))
    assert checked_error(answer, exact_answer(w, inputs), w, is_ours=False) < 1e-5


def test_flex_that_torch_cannot_compile_is_left_out_with_the_cause(compile_as):
    def fails(*_, **__):
        error = RuntimeError("backend='inductor' raised")
        error.inner_exception = OSError("No working C++ compiler found\n  target: flex_attention")
        raise error

    compile_as(fails)
    with pytest.raises(ContenderError, match=r"'skipped'.*cannot compile it here.*C\+\+ compiler found'"):
        flex.Flex()(DECODE, make_inputs(DECODE), 1)


def test_no_compile_is_reported_only_where_flex_would_have_run(flex_form, run_json):
    flex_form()
    small, causal = run_json("bench small --shape 1,2,8,8 --pattern causal --no-compile --rounds 1")[
        "results"
    ]
    assert small["left_out"] == []
    assert [(x["library"], x["form"], x["kind"]) for x in causal["failures"]] == [
        ("torch", "flex", "skipped")
    ]
    assert "--no-compile" in causal["left_out"][0]


@pytest.mark.usefixtures("numpy_workers")
def test_a_library_that_is_not_ggml_is_named_and_the_command_goes_on(monkeypatch, run_json):
    monkeypatch.setattr(peers, "PEERS", ())
    (result,) = run_json("bench small --rounds 1 --ggml", _native.__file__)["results"]
    ((library, kind, reason),) = [(x["library"], x["kind"], x["reason"]) for x in result["failures"]]
    assert (library, kind) == ("llama.cpp", "import")
    assert "name ggml's CPU back end" in reason
