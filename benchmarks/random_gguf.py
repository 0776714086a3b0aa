"""Writes a model for llama.cpp: a few layers of a real model's shape, with random weights."""

import argparse
import string
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

VOCABULARY = 2048
LINEAR_WIDTH, TAPS = 128, 4
Q4_0 = gguf.GGMLQuantizationType.Q4_0


class Shape(NamedTuple):
    hidden: int
    feed_forward: int
    heads: int
    kv_heads: int
    width: int
    layers: int
    linear_heads: int = 0
    """With these it is a Qwen3.5, in which three of four layers have linear attention."""
    linear_key_heads: int = 0


SHAPES = {
    "135m": Shape(576, 1536, 9, 3, 64, layers=10),
    "0.6b": Shape(1024, 3072, 16, 8, 128, layers=4),
    "4b": Shape(2560, 9728, 32, 8, 128, layers=2),
    "hybrid": Shape(1024, 3584, 8, 2, 256, layers=4, linear_heads=16, linear_key_heads=16),
    "tiny": Shape(64, 64, 1, 1, 64, layers=1),
    "tiny-hybrid": Shape(256, 256, 4, 2, 64, layers=8, linear_heads=4, linear_key_heads=2),
}


def layer_sizes(shape: Shape, index: int) -> dict[str, tuple[int, ...]]:
    """The name and shape of each of a layer's tensors."""
    hidden, inner, is_hybrid = shape.hidden, shape.feed_forward, shape.linear_heads > 0
    queries, keys = shape.heads * shape.width, shape.kv_heads * shape.width
    sizes: dict[str, tuple[int, ...]] = {
        **dict.fromkeys(("attn_norm", "post_attention_norm" if is_hybrid else "ffn_norm"), (hidden,)),
        **dict.fromkeys(("ffn_gate", "ffn_up"), (inner, hidden)),
        "ffn_down": (hidden, inner),
    }
    if is_hybrid and index % 4 != 3:
        values = shape.linear_heads * LINEAR_WIDTH
        channels = values + 2 * shape.linear_key_heads * LINEAR_WIDTH
        return sizes | {
            "attn_qkv": (channels, hidden),
            "attn_gate": (values, hidden),
            **dict.fromkeys(("ssm_alpha", "ssm_beta"), (shape.linear_heads, hidden)),
            "ssm_conv1d": (channels, TAPS),
            "ssm_norm": (LINEAR_WIDTH,),
            "ssm_out": (hidden, values),
        }
    return sizes | {
        "attn_q": (2 * queries if is_hybrid else queries, hidden),  # with a gate
        **dict.fromkeys(("attn_k", "attn_v"), (keys, hidden)),
        "attn_output": (hidden, queries),
        **dict.fromkeys(("attn_q_norm", "attn_k_norm") if is_hybrid else (), (shape.width,)),
    }


def add_settings(writer: Any, shape: Shape) -> None:
    writer.add_context_length(65536)
    writer.add_block_count(shape.layers)
    writer.add_embedding_length(shape.hidden)
    writer.add_feed_forward_length(shape.feed_forward)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.width)
    writer.add_value_length(shape.width)
    writer.add_rope_dimension_count(64 if shape.linear_heads else shape.width)
    writer.add_rope_freq_base(1e4)
    writer.add_layer_norm_rms_eps(1e-5)
    if shape.linear_heads:
        writer.add_rope_dimension_sections([11, 11, 10, 0])
        writer.add_ssm_conv_kernel(TAPS)
        writer.add_ssm_state_size(LINEAR_WIDTH)
        writer.add_ssm_inner_size(shape.linear_heads * LINEAR_WIDTH)
        writer.add_ssm_time_step_rank(shape.linear_heads)
        writer.add_ssm_group_count(shape.linear_key_heads)


def add_tokens(writer: Any) -> None:
    """One for each byte, and at the end one for each letter."""
    kinds = gguf.TokenType
    first = {"<unk>": kinds.UNKNOWN, "<s>": kinds.CONTROL, "</s>": kinds.CONTROL}
    first |= {f"<0x{byte:02X}>": kinds.BYTE for byte in range(256)}
    last = dict.fromkeys("▁" + string.ascii_lowercase, kinds.NORMAL)
    unused = {f"<{number}>": kinds.UNUSED for number in range(VOCABULARY - len(first) - len(last))}
    tokens = first | unused | last
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(tokens))
    writer.add_token_types(list(tokens.values()))
    writer.add_token_scores([0.0] * VOCABULARY)
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)


def write(path: Path, shape: Shape, is_quantised: bool) -> None:
    writer = gguf.GGUFWriter(path, "qwen35" if shape.linear_heads else "llama")
    add_settings(writer, shape)
    add_tokens(writer)
    sizes: dict[str, tuple[int, ...]] = {"output_norm": (shape.hidden,)}
    sizes |= dict.fromkeys(("token_embd", "output"), (VOCABULARY, shape.hidden))
    for index in range(shape.layers):
        own = layer_sizes(shape, index)
        sizes |= {f"blk.{index}.{name}": size for name, size in own.items()}
        if "ssm_out" in own:
            writer.add_tensor(f"blk.{index}.ssm_dt.bias", np.zeros(shape.linear_heads, np.float32))
            writer.add_tensor(f"blk.{index}.ssm_a", np.full(shape.linear_heads, -0.05, np.float32))
    random = np.random.default_rng(0)
    for name, size in sizes.items():
        values = random.standard_normal(size, np.float32) / size[-1] ** 0.5
        if name == "output":  # So it writes letters.
            values[: -len(string.ascii_lowercase)] = 0
        if len(size) == 1:
            writer.add_tensor(f"{name}.weight", np.ones(size, np.float32))
        elif is_quantised and size[1] != TAPS:
            writer.add_tensor(f"{name}.weight", gguf.quantize(values, Q4_0), raw_dtype=Q4_0)
        else:
            writer.add_tensor(f"{name}.weight", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES, type=str.lower)
    parser.add_argument("file", type=Path)
    parser.add_argument("--f32", action="store_true", help="f32 weights in place of Q4_0")
    args = parser.parse_args()
    write(args.file, SHAPES[args.shape], is_quantised=not args.f32)


if __name__ == "__main__":
    main()
