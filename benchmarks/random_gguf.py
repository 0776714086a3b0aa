"""Writes a model for llama-bench: a few layers of a real model's shape, with random Q4_0 weights."""

import argparse
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

VOCABULARY = 2048
Q4_0 = gguf.GGMLQuantizationType.Q4_0


class Shape(NamedTuple):
    hidden: int
    feed_forward: int
    heads: int
    kv_heads: int
    width: int
    layers: int


SHAPES = {
    "135m": Shape(576, 1536, 9, 3, 64, layers=10),
    "0.6b": Shape(1024, 3072, 16, 8, 128, layers=4),
    "4b": Shape(2560, 9728, 32, 8, 128, layers=2),
}


def weights(shape: Shape) -> dict[str, tuple[int, ...]]:
    """Each tensor's name and shape."""
    hidden, inner = shape.hidden, shape.feed_forward
    queries, keys = shape.heads * shape.width, shape.kv_heads * shape.width
    layer = {
        **dict.fromkeys(("attn_norm", "ffn_norm"), (hidden,)),
        "attn_q": (queries, hidden),
        **dict.fromkeys(("attn_k", "attn_v"), (keys, hidden)),
        "attn_output": (hidden, queries),
        **dict.fromkeys(("ffn_gate", "ffn_up"), (inner, hidden)),
        "ffn_down": (hidden, inner),
    }
    ends = {"token_embd": (VOCABULARY, hidden), "output_norm": (hidden,), "output": (VOCABULARY, hidden)}
    return ends | {f"blk.{index}.{name}": own for index in range(shape.layers) for name, own in layer.items()}


def write(path: Path, shape: Shape) -> None:
    writer, random = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(VOCABULARY)
    writer.add_context_length(65536)
    writer.add_block_count(shape.layers)
    writer.add_embedding_length(shape.hidden)
    writer.add_feed_forward_length(shape.feed_forward)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.width)
    writer.add_value_length(shape.width)
    writer.add_rope_dimension_count(shape.width)
    writer.add_layer_norm_rms_eps(1e-5)
    for name, size in weights(shape).items():
        if len(size) == 1:
            writer.add_tensor(f"{name}.weight", np.ones(size, np.float32))
        else:
            values = random.standard_normal(size, np.float32) / size[1] ** 0.5
            writer.add_tensor(f"{name}.weight", gguf.quantize(values, Q4_0), raw_dtype=Q4_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES, type=str.lower)
    parser.add_argument("file", type=Path)
    args = parser.parse_args()
    write(args.file, SHAPES[args.shape])


if __name__ == "__main__":
    main()
