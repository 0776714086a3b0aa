"""Saves the logits of SmolLM2 for some passages, by llama-cpp-python: logits.py FILE CACHE_TYPE.

llama-perplexity keeps its reference in 16 bits, too few to tell apart the kernels for an f16 cache.
"""

import os
import sys

import llama_cpp
import numpy as np
from programs import HOME, MODEL

PASSAGES, PROMPT, STEPS = 8, 1024, 32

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
text = model.tokenize((HOME / "source" / "vendor" / "llama.cpp" / "docs" / "build.md").read_bytes())
prompt, generation = [], []
for passage in np.reshape(text[: PASSAGES * (PROMPT + STEPS)], (PASSAGES, -1)).tolist():
    model.reset()
    model.eval(passage[:PROMPT])
    for token in passage[PROMPT:]:
        model.eval([token])
    prompt.append(model.scores[7:PROMPT:8].copy())
    generation.append(model.scores[PROMPT : PROMPT + STEPS].copy())
np.savez(file, prompt=prompt, generation=generation)
