"""The attention calls that are timed, with shapes and masks taken from real models."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

ITEM_BYTES = {"f32": 4, "bf16": 2, "f16": 2, "fp8": 1}
PATTERNS = ("full", "causal", "follow-up", "one-pad", "window", "padded")
WINDOW = 256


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
        return self.softcap is None and self.kv_dtype is None and self.page_size is None

    def key_range(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The first key that each query sees and the end of its run, as [batch or 1, 1, queries, 1]."""
        after_query = np.arange(self.keys - self.queries, self.keys)[:, None] + 1
        lengths = (np.linspace(0.1, 0.7, self.batch) * self.keys).astype(np.int64).reshape(-1, 1, 1, 1)
        ranges: dict[str, tuple[int | NDArray[np.int64], int | NDArray[np.int64]]] = {
            "full": (0, self.keys),
            "causal": (0, after_query),
            "follow-up": (0, after_query),
            "one-pad": (1, after_query),
            "window": (after_query - WINDOW, after_query),
            "padded": (0, np.maximum(lengths, 1)),
        }
        shape = (self.batch if self.pattern == "padded" else 1, 1, self.queries, 1)
        first, end = (np.broadcast_to(np.maximum(edge, 0), shape) for edge in ranges[self.pattern])
        return first, np.maximum(first, end)

    def flops(self) -> float:
        """Useful work: visible pairs only. Backward adds five products to forward's two."""
        first, end = self.key_range()
        pairs = float((end - first).mean()) * self.queries
        return (14 if self.train else 4) * self.batch * self.heads * pairs * self.width

    def least_bytes(self) -> int:
        """The traffic that no kernel avoids: each input read once and each output written once."""
        q = self.batch * self.heads * self.queries * self.width * ITEM_BYTES[self.dtype]
        k = self.batch * self.kv_heads * self.keys * self.width * ITEM_BYTES[self.kv_dtype or self.dtype]
        mask = self.key_range()[0].size * self.keys if self.has_mask else 0
        bias = self.heads * self.queries * self.keys * ITEM_BYTES[self.dtype] if self.bias else 0
        # Backward reads q, k, v, the output and its gradient, and writes three gradients.
        return (3 if self.train else 1) * 2 * (q + k) + mask + bias

    def seen_bytes(self) -> int:
        """Of the keys and values that some query sees."""
        first, end = self.key_range()
        keys = round(float((end.max(2) - first.min(2)).mean()) * self.batch)
        return 2 * keys * self.kv_heads * self.width * ITEM_BYTES[self.kv_dtype or self.dtype]

    def allowed_products(self) -> list[str]:
        """The types that hold the inputs exactly, and the one that was asked for. fp8 fits in bf16."""
        narrow = {"bf16": self.dtype == "bf16" and self.kv_dtype in (None, "fp8"), "int16": False}
        return ["f32", *(kind for kind, fits in narrow.items() if fits or kind == self.compute)]

    def forward_bytes(self) -> int:
        return replace(self, train=False).least_bytes()

    def plain(self) -> "Workload":
        """The same call without its special feature, which shows what the feature costs or gains."""
        compute = "auto" if self.compute == "auto" else "f32"
        return replace(
            self, kv_dtype=None, compute=compute, data="normal", bias=False, softcap=None, page_size=None
        )

    def describe(self) -> str:
        heads = f"{self.heads}" if self.heads == self.kv_heads else f"{self.heads}/{self.kv_heads}"
        traits = {
            self.pattern: self.pattern != "full",
            f"{self.kv_dtype} K and V": self.kv_dtype is not None,
            f"{self.compute} products": self.compute != "auto",
            f"{self.data} data": self.data != "normal",
            "bias": self.bias,
            f"softcap {self.softcap}": self.softcap is not None,
            f"pages of {self.page_size}": self.page_size is not None,
            "fused QKV": self.fused_qkv,
            "backward": self.train,
            f"dropout {self.dropout}": self.dropout > 0,
        }
        shape = f"B={self.batch} H={heads} L={self.queries} S={self.keys} E={self.width} {self.dtype}"
        return ", ".join([shape, *(trait for trait, present in traits.items() if present)])


_LARGE = Workload("large", 2, 8, 8, 512, 512, 64)
_LONG = Workload("long", 1, 2, 2, 4096, 4096, 128)
_LLAMA = Workload("llama", 1, 32, 8, 1024, 1024, 128, pattern="causal")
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
        replace(_LARGE, name="large-bias", bias=True),
        replace(_LARGE, name="large-softcap", softcap=50.0),
        replace(_LARGE, name="large-denormal", data="denormal"),
        replace(_LARGE, name="large-peaked", data="peaked"),
        replace(_LARGE, name="large-bf16", dtype="bf16"),
        replace(_LARGE, name="large-f16", dtype="f16"),
        replace(_LONG, name="long-int16", compute="int16"),
        replace(_LLAMA, name="llama-int16", compute="int16"),
        _DECODE,
        _DECODE_BF16,
        replace(_DECODE_BF16, name="decode-f16", dtype="f16"),
        replace(_DECODE_BF16, name="decode-fp8", kv_dtype="fp8"),
        replace(_DECODE, name="decode-paged", page_size=16),
        Workload("decode-in-cache", 1, 9, 3, 1, 4000, 64),
        Workload("decode-mqa", 1, 8, 1, 1, 32768, 128),
        replace(_LARGE, name="train", train=True),
        replace(_LARGE, name="train-dropout", train=True, dropout=0.1),
    )
}
