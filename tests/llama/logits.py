"""Saves the logits of SmolLM2 for a text, by llama-cpp-python: logits.py FILE CACHE_TYPE.

llama-perplexity keeps its reference in 16 bits, too few to tell apart the kernels for an f16 cache.
"""

import os
import sys

import llama_cpp
import numpy as np
from programs import HOME, MODEL

PROMPT, STEPS = 1024, 32

file, cache = sys.argv[1:]
if "GGML_BACKEND_PATH" in os.environ:
    llama_cpp.llama_cpp._lib.ggml_backend_load_all()
kind = {"f32": 0, "f16": 1, "q4_0": 2, "q8_0": 8, "bf16": 30}[cache]
model = llama_cpp.Llama(
    str(MODEL),
    n_ctx=PROMPT + STEPS,
    n_threads=1,
    n_threads_batch=1,
    logits_all=True,
    flash_attn=cache != "f32",  # llama.cpp would round an f32 cache to f16 for it
    type_k=kind,
    type_v=kind,
    verbose=False,
)
tokens = model.tokenize((HOME / "source" / "vendor" / "llama.cpp" / "CONTRIBUTING.md").read_bytes())
model.eval(tokens[:PROMPT])
for token in tokens[PROMPT : PROMPT + STEPS]:
    model.eval([token])
np.savez(file, prompt=model.scores[1:PROMPT:2], generation=model.scores[PROMPT : PROMPT + STEPS])
