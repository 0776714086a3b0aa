"""The format in which a cache with a `dtype` stores keys and values."""

from typing import Any, TypeAlias

from eaves._core.arrays import BLOCK_BYTES, storage_name
from eaves._core.cache import KVCache

Format: TypeAlias = dict[str, Any]
"""Keyword arguments of both `Cache` and `KVCache`. A `center_k` of None is settled by the model's type."""

# Rotation helps in these types. docs/precision.md has the measurements.
_KEYS_ROTATED = tuple(BLOCK_BYTES)
_VALUES_ROTATED = ("fp8-e4m3fn", "q4_0", "q4_1")


def format_of(
    dtype: object = None,
    rotate_k: bool | None = None,
    rotate_v: bool | None = None,
    center_k: bool | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
) -> Format | None:
    """Checks a cache's arguments and fills in their defaults. Without a `dtype` there is no format."""
    flags = {"rotate_k": rotate_k, "rotate_v": rotate_v, "center_k": center_k}
    scales = {"k_scale": k_scale, "v_scale": v_scale}
    for name, flag in flags.items():
        if not isinstance(flag, bool | None):
            raise TypeError(f"{name} must be a bool or None, got {type(flag).__name__}")
    if dtype is None:
        for name, value in (flags | scales).items():
            if value is not None and value is not False:
                raise ValueError(f"{name} needs a dtype to store in")
        return None
    name = storage_name(dtype)
    defaults = {"rotate_k": name in _KEYS_ROTATED, "rotate_v": name in _VALUES_ROTATED, "center_k": None}
    format: Format = {"dtype": name, **scales}
    format |= {option: defaults[option] if flag is None else flag for option, flag in flags.items()}
    checked = KVCache(0, 1, 32, **format)._pages.form()
    return format | {option: checked[option] and checked[option][0] for option in scales}


def describe(format: Format) -> str:
    rotated = [name for name in ("keys", "values") if format[f"rotate_{name[0]}"]]
    return f"{format['dtype']} pages" + (f", with rotated {' and '.join(rotated)}" if rotated else "")
