"""Kernels, and a peer's forms, for a worker to import: one that is right, and one for each way to fail."""

import ctypes
import itertools
import os
import resource
import sys
import time
from unittest import mock

import eaves
from eaves._bench.inputs import make_inputs
from eaves._bench.peers import open_vino

right = eaves.scaled_dot_product_attention
not_a_function = 3
_calls = itertools.count()


def chatty(q, k, v, **options):
    print("noise")
    os.write(1, b"more noise\n")
    return right(q, k, v, **options)


def slightly_wrong(q, k, v, **options):
    return right(q, k, v, **options) * 1.001


def right_once(q, k, v, **options):
    return q if next(_calls) else right(q, k, v, **options)


def drops_an_axis(q, k, v, **options):
    return right(q, k, v, **options)[0]


def returns_nothing(q, k, v, **options):
    pass


def raises(q, k, v, **options):
    raise RuntimeError("\x1b[31m<script>\n*boom*")


def scribbles(q, k, v, **options):
    out = right(q, k, v, **options)
    k[0, 0, 0, 0] += 1
    return out


def scribbles_on_the_bias(q, k, v, **options):
    out = right(q, k, v, **options)
    options["attn_mask"] += 1  # the softmax hides this from every later answer
    return out


def hangs(q, k, v, **options):
    time.sleep(1000)


def segfaults(*_, **__):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def aborts_while_timed(q, k, v, **options):
    if next(_calls):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.abort()
    return right(q, k, v, **options)


def exits(q, k, v, **options):
    os._exit(0)


def calls_sys_exit(q, k, v, **options):
    sys.exit(3)


def form(kernel, w, inputs, threads):
    return lambda: kernel(inputs.q, inputs.k, inputs.v)


def openvino_threads(w, threads):
    """Whether OpenVINO is allowed both threads of a core, and how many it then takes."""
    core = open_vino._import_without_telemetry().Core
    with mock.patch.object(core, "compile_model", autospec=True, side_effect=core.compile_model) as spy:
        open_vino.sdpa(w, make_inputs(w), threads)
    arguments = spy.call_args.args
    taken = core.compile_model(*arguments).get_property("INFERENCE_NUM_THREADS")
    return arguments[-1]["ENABLE_HYPER_THREADING"], taken
