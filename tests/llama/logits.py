"""Saves a model's logits for some passages, by llama-cpp-python: logits.py FILE MODEL CACHE_TYPE.

llama-perplexity keeps its reference in 16 bits, too few to tell apart the kernels for an f16 cache.
"""

import sys

import gguf
import llama_cpp
import numpy as np
from programs import HOME

PASSAGES, PROMPT, STEPS = 8, 384, 16
TYPES = {name.lower(): int(kind) for name, kind in gguf.GGMLQuantizationType.__members__.items()} | {
    "f8_e4m3": 43
}

file, path, cache = sys.argv[1:]
model = llama_cpp.Llama(
    path,
    n_ctx=PROMPT + STEPS,
    n_threads=1,
    n_threads_batch=1,
    logits_all=True,
    flash_attn=cache != "f32",  # llama.cpp would round an f32 cache to f16 for it
    type_k=TYPES[cache],
    type_v=TYPES[cache],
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
