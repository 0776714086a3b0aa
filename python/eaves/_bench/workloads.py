"""The attention calls that are timed, with shapes and masks taken from real models."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from eaves._core.arrays import BLOCK_BYTES, NUMBER_BYTES

ITEM_BYTES = {"f32": 4, "bf16": 2, "f16": 2, "fp8": 1} | {name: NUMBER_BYTES[name] for name in BLOCK_BYTES}
PATTERNS = ("full", "causal", "follow-up", "one-pad", "window", "padded", "documents", "prefix")
WINDOW = 256
# Where each document starts, as a share of the keys. No edge falls on that of a block.
_DOCUMENTS = (0, 0.07, 0.26, 0.36, 0.58, 0.64, 0.85)


@dataclass(frozen=True)
class Workload:
    name: str
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    width: int
    dtype: str = "f32"
    pattern: str = "full"
    kv_dtype: str | None = None  # of k and v, where it is not q's
    compute: str = "auto"
    data: str = "normal"  # or "denormal" or "peaked"
    bias: bool = False  # a dense [1, H, L, S] bias, as in T5
    softcap: float | None = None
    page_size: int | None = None
    fused_qkv: bool = False  # q, k and v are views of one [B, L, 3, H, E] projection
    train: bool = False  # forward and backward
    dropout: float = 0.0
    latent: int | None = None  # v is this many of k's first columns, as in multi-head latent attention
    flex: bool = False  # eaves too gets the pattern and the softcap as FlexAttention's functions
    score: str | None = None  # with `flex`: "alibi", or a "table" of relative bias for each head

    @property
    def value_width(self) -> int:
        return self.latent or self.width

    @property
    def blocks(self) -> str | None:
        """The block format of k and v, if they have one."""
        return self.kv_dtype if self.kv_dtype in BLOCK_BYTES else None

    @property
    def may_round_to_blocks(self) -> bool:
        """Whether eaves may use products as coarse as q8_0."""
        return self.blocks is not None and self.compute == "auto"

    def without_blocks(self) -> "Workload":
        """The call that a library with no block formats runs instead: on their values, in q's type."""
        return replace(self, kv_dtype=None, page_size=None) if self.blocks else self

    @property
    def is_causal(self) -> bool:
        """Whether a flag can stand for the mask. torch's is top-left, so only on a square."""
        return self.pattern == "causal" and self.queries == self.keys

    @property
    def has_mask(self) -> bool:
        return self.pattern != "full" and not self.is_causal

    @property
    def is_standard(self) -> bool:
        """Whether torch's `scaled_dot_product_attention` takes this call as it is."""
        return (
            self.softcap is None and self.score is None and self.kv_dtype is None and self.page_size is None
        )

    def key_range(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The first key that each query sees and the end of its run, as [batch or 1, 1, queries, 1]."""
        after_query = np.arange(self.keys - self.queries, self.keys)[:, None] + 1
        lengths = (np.linspace(0.1, 0.7, self.batch) * self.keys).astype(np.int64).reshape(-1, 1, 1, 1)
        starts = (np.array(_DOCUMENTS) * self.keys).astype(np.int64)
        ranges: dict[str, tuple[int | NDArray[np.int64], int | NDArray[np.int64]]] = {
            "full": (0, self.keys),
            "causal": (0, after_query),
            "follow-up": (0, after_query),
            "one-pad": (1, after_query),
            "window": (after_query - WINDOW, after_query),
            "padded": (0, np.maximum(lengths, 1)),
            "documents": (starts[np.maximum(starts.searchsorted(after_query), 1) - 1], after_query),
            "prefix": (0, np.maximum(after_query, self.keys // 4)),
        }
        shape = (self.batch if self.pattern == "padded" else 1, 1, self.queries, 1)
        first, end = (np.broadcast_to(np.maximum(edge, 0), shape) for edge in ranges[self.pattern])
        return first, np.maximum(first, end)

    def flops(self) -> float:
        """Useful work: visible pairs only. Backward adds five products to forward's two."""
        first, end = self.key_range()
        pairs = float((end - first).mean()) * self.queries
        return (7 if self.train else 2) * self.batch * self.heads * pairs * (self.width + self.value_width)

    def least_bytes(self) -> int:
        """The traffic that no kernel avoids: each input read once and each output written once."""
        rows = self.batch * self.heads * self.queries
        q_and_out = rows * (self.width + self.value_width) * ITEM_BYTES[self.dtype]
        k_and_v = self.batch * self.keys * self._token_bytes()
        mask = self.key_range()[0].size * self.keys if self.has_mask else 0
        bias = self.heads * self.queries * self.keys * ITEM_BYTES[self.dtype] if self.bias else 0
        # Backward reads q, k, v, the output and its gradient, and writes three gradients.
        return round((3 if self.train else 1) * (q_and_out + k_and_v) + mask + bias)

    def seen_bytes(self) -> int:
        """The size of the keys and values that some query sees."""
        first, end = self.key_range()
        keys = round(float((end.max(2) - first.min(2)).mean()) * self.batch)
        return keys * self._token_bytes()

    def _token_bytes(self) -> int:
        numbers = self.kv_heads * self.width * (1 if self.latent else 2)
        return round(numbers * ITEM_BYTES[self.kv_dtype or self.dtype])

    def allowed_products(self, running: str) -> list[str]:
        """The types that hold the inputs exactly or are fine enough for blocks, that asked for and ours."""
        in_bf16 = self.dtype == "bf16" and self.kv_dtype in (None, "fp8")
        narrow = {"bf16": in_bf16 or self.may_round_to_blocks, "int16": self.may_round_to_blocks}
        fitting = (kind for kind, fits in narrow.items() if fits or kind == self.compute)
        return list(dict.fromkeys(["f32", *fitting, *(["int16"] if running == "int8" else []), running]))

    def slopes(self) -> NDArray[np.float32]:
        """ALiBi's, for each head."""
        return np.exp2(-8 * np.arange(1, self.heads + 1) / self.heads).astype(np.float32)

    def forward_bytes(self) -> int:
        return replace(self, train=False).least_bytes()

    def plain(self) -> "Workload":
        """The same call without its special feature, which shows what the feature costs or gains."""
        if self.flex:  # A table has no option of its own.
            return replace(self, flex=False, score=None if self.score == "table" else self.score)
        compute = "auto" if self.compute == "auto" else "f32"
        return replace(
            self, kv_dtype=None, compute=compute, data="normal", bias=False, softcap=None, page_size=None
        )

    def describe(self) -> str:
        heads = f"{self.heads}" if self.heads == self.kv_heads else f"{self.heads}/{self.kv_heads}"
        traits = {
            self.pattern: self.pattern != "full",
            f"{self.kv_dtype} K and V": self.kv_dtype is not None,
            f"V in K's first {self.latent}": self.latent is not None,
            f"{self.compute} products": self.compute != "auto",
            f"{self.data} data": self.data != "normal",
            "bias": self.bias,
            f"softcap {self.softcap}": self.softcap is not None,
            f"pages of {self.page_size}": self.page_size is not None,
            "fused QKV": self.fused_qkv,
            f"{self.score}": self.score is not None,
            "FlexAttention": self.flex,
            "backward": self.train,
            f"dropout {self.dropout}": self.dropout > 0,
        }
        shape = f"B={self.batch} H={heads} L={self.queries} S={self.keys} E={self.width} {self.dtype}"
        return ", ".join([shape, *(trait for trait, present in traits.items() if present)])


_LARGE = Workload("large", 2, 8, 8, 512, 512, 64)
_LONG = Workload("long", 1, 2, 2, 4096, 4096, 128)
_LLAMA = Workload("llama", 1, 32, 8, 1024, 1024, 128, pattern="causal")
_FLEX = Workload("flex", 1, 8, 8, 4096, 4096, 64, flex=True)
_DECODE = Workload("decode", 1, 32, 8, 1, 16384, 128)
_DECODE_BF16 = Workload("decode-bf16", 1, 32, 8, 1, 32768, 128, "bf16")

WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("small", 1, 1, 1, 64, 64, 64),
        Workload("medium", 2, 4, 4, 128, 128, 64),
        _LARGE,
        Workload("vit", 8, 12, 12, 197, 197, 64),
        Workload("strided", 2, 16, 16, 512, 512, 64, fused_qkv=True),
        Workload("whisper", 1, 6, 6, 1500, 1500, 64),
        _LONG,
        Workload("gpt2", 1, 12, 12, 1024, 1024, 64, pattern="causal"),
        _LLAMA,
        Workload("padded", 32, 12, 12, 157, 157, 32, pattern="padded"),
        Workload("one-pad", 1, 9, 3, 2048, 2048, 64, pattern="one-pad"),
        Workload("follow-up", 1, 9, 3, 128, 4128, 64, pattern="follow-up"),
        Workload("window", 1, 4, 4, 4096, 4096, 64, pattern="window"),
        Workload("tabular", 2048, 6, 6, 12, 12, 32),
        Workload("swin", 256, 3, 3, 49, 49, 32),
        replace(_LARGE, name="large-bias", bias=True),
        replace(_LARGE, name="large-softcap", softcap=50.0),
        replace(_LARGE, name="large-denormal", data="denormal"),
        replace(_LARGE, name="large-peaked", data="peaked"),
        replace(_LARGE, name="large-bf16", dtype="bf16"),
        replace(_LARGE, name="large-f16", dtype="f16"),
        replace(_LLAMA, name="llama-bf16", dtype="bf16"),
        Workload("diffusion-bf16", 1, 4, 4, 4096, 4096, 64, "bf16"),
        replace(_LONG, name="long-int16", compute="int16"),
        replace(_LLAMA, name="llama-int16", compute="int16"),
        Workload("llama-q8", 1, 32, 8, 512, 4096, 128, "f16", "follow-up", "q8_0"),
        _DECODE,
        _DECODE_BF16,
        replace(_DECODE_BF16, name="decode-f16", dtype="f16"),
        replace(_DECODE_BF16, name="decode-fp8", kv_dtype="fp8"),
        replace(_DECODE_BF16, name="decode-q8", dtype="f16", kv_dtype="q8_0"),
        replace(_DECODE_BF16, name="decode-q4", dtype="f16", kv_dtype="q4_0"),
        replace(_DECODE, name="decode-paged", page_size=16),
        Workload("decode-in-cache", 1, 9, 3, 1, 4000, 64),
        Workload("decode-mqa", 1, 8, 1, 1, 32768, 128),
        Workload("decode-ungrouped", 1, 12, 12, 1, 1024, 64),
        Workload("decode-odd-width", 2, 16, 16, 1, 700, 72),
        Workload("decode-f16-2k", 1, 32, 8, 1, 2048, 128, "f16"),
        Workload("decode-short", 1, 14, 2, 1, 256, 64, "bf16"),
        Workload("decode-group8", 1, 32, 4, 1, 8192, 128, "bf16"),
        Workload("decode-batch", 32, 32, 8, 1, 512, 128, "bf16"),
        Workload("decode-latent", 1, 16, 1, 1, 16384, 576, "bf16", latent=512),
        Workload("speculative", 1, 32, 8, 4, 8192, 128, "bf16", "follow-up"),
        replace(_LARGE, name="train", train=True),
        replace(_LARGE, name="train-dropout", train=True, dropout=0.1),
        Workload("train-bf16", 2, 8, 2, 1024, 1024, 64, "bf16", "causal", train=True),
        replace(_FLEX, name="flex-documents", pattern="documents"),
        replace(_FLEX, name="flex-prefix", pattern="prefix"),
        replace(_FLEX, name="flex-window", pattern="window"),
        replace(_FLEX, name="flex-alibi", score="alibi"),
        replace(_FLEX, name="flex-softcap", softcap=30.0),
        replace(_FLEX, name="flex-table", score="table"),
        replace(_FLEX, name="flex-train", pattern="documents", train=True),
    )
}
