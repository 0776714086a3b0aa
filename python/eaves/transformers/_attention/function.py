"""The function registered with `AttentionInterface`."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from eaves import attention
from eaves.transformers._attention import batching
from eaves.transformers._attention.documents import Documents, attend_packed, marked_documents
from eaves.transformers._attention.mask import StructuredMask
from eaves.transformers._caches.pages import pages_behind
from eaves.transformers._deferred import Deferred, is_traced
from eaves.transformers._documents import require
from eaves.transformers._layers.latent import LatentKeys, LatentValues

_BY_INDEX = ("mask", "bias", "q_offset")
"""Options that refer to the tokens of a whole row, which `attend_packed` does not have."""
_UNUSUAL = frozenset(
    ["output_attentions", "head_mask", "block_indices", "cu_seq_lens_q", "cu_seq_lens_k", "seq_idx"]
)
"""The other keywords that matter to a lone query."""


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    indices: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Attends `[B, H, L, E]` queries to unrepeated keys and values, and returns `[B, L, H, Ev]`.

    `s_aux` is a sink for each head, and `sinks` one for each query, `[B, H, L, 1]`. `indices` lists the keys
    that each query may see. `sliding_window` is not read, as in eager attention: a window comes with the
    mask, and models pass the argument even where they mean none.
    """
    pages = pages_behind(key, value)
    # Nearly every call in generation is one query that sees all of its pages.
    if (
        pages is not None
        and (
            attention_mask is None
            or (type(attention_mask) is StructuredMask and attention_mask.hides_nothing)
        )
        and position_bias is s_aux is sinks is indices is None
        and softcap is None
        and not dropout
        and _UNUSUAL.isdisjoint(kwargs)
        and getattr(module, "is_causal", False)
        and not is_dynamo_compiling()
        and (out := pages.store._pages.attend_step(query, scaling)) is not None
    ):
        pages.causal_length = pages.length
        return out, None

    _refuse_unsupported(kwargs, attention_mask, indices)
    project = None
    if type(key) is LatentKeys and type(value) is LatentValues and (latent := key.latent) is value.latent:
        if latent.is_cheaper(query.shape[2]) and batching.KEYWORD not in kwargs:
            scaling, project = query.shape[3] ** -0.5 if scaling is None else scaling, latent.project
            query, key, value = latent.absorb(query)
        else:
            key, value = latent.expanded
    if batching.KEYWORD in kwargs:
        if not (attention_mask is position_bias is sinks is None):
            raise ValueError(
                f"eaves cannot batch {type(module).__name__} continuously, because it makes a mask, a bias "
                'or sinks for each query; use attn_implementation="eager"'
            )
        variants = {"scale": scaling, "softcap": softcap, "sinks": s_aux}
        return batching.attend_requests(module, query, key, value, kwargs, **variants), None
    if pages is None:
        key = key.dense() if isinstance(key, Deferred) else key
        value = value.dense() if isinstance(value, Deferred) else value

    batch, _, queries, _ = query.shape
    keys = key.shape[2] if pages is None else pages.length
    causal = bool(getattr(module, "is_causal", False) if is_causal is None else is_causal)
    documents = marked_documents(module, (batch, queries, keys), kwargs)
    is_marked = documents is not None
    if attention_mask is None:
        options = _implied_options(causal, queries, is_marked)
    elif isinstance(attention_mask, StructuredMask) and attention_mask.fits(queries, keys):
        options = dict(attention_mask.options)
        documents = attention_mask.documents_within(documents)
    else:
        dense = attention_mask.dense() if isinstance(attention_mask, Deferred) else attention_mask
        options = {"mask": dense} if dense.dtype == torch.bool else {"bias": dense}

    if indices is not None:
        _confine(options, _selection(indices, keys))
    if position_bias is not None:
        options["bias"] = position_bias + options["bias"] if "bias" in options else position_bias
    if documents is not None and (is_traced() or any(name in options for name in _BY_INDEX)):
        if is_marked and causal and queries != keys:
            _refuse_several(documents)
        _confine(options, documents.mask())
        documents = None
    if dropout and module.training:
        options["dropout_p"] = dropout
    if softcap is not None:
        options["softcap"] = softcap
    if s_aux is not None:
        options["sinks"] = s_aux
    if sinks is not None:
        options["return_lse"] = True

    if pages is not None:
        pages.note_attention(getattr(module, "is_causal", False))
    if documents is not None:
        key, value = (key, value) if pages is None else pages.read()
        out = attend_packed(query, key, value, documents, scale=scaling, **options)
    elif pages is None:
        out = attention(query, key, value, scale=scaling, **options)
    else:
        out = pages.store.attend(query, scale=scaling, **options)
    if sinks is not None:
        out, lse = out
        out = (out * torch.sigmoid(lse[..., None] - sinks)).to(out.dtype)
    out = out.transpose(1, 2)
    return out.contiguous() if project is None else project(out), None


def _refuse_unsupported(kwargs: dict[str, Any], mask: Tensor | None, indices: Tensor | None) -> None:
    if kwargs.get("output_attentions"):
        feature = "output_attentions=True, as it never forms the attention weights"
    elif kwargs.get("head_mask") is not None:
        feature = "head_mask"
    elif kwargs.get("block_indices") is not None:
        feature = "sparse attention that is given by block_indices"
    elif mask is None and indices is not None:
        feature = "sparse attention that is given by indices alone, with no mask"
    elif is_traced() and _is_onnx_export():
        feature = "an export to ONNX, which has no operator for it"
    else:
        return
    raise ValueError(f'eaves cannot honour {feature}; use attn_implementation="eager"')


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_onnx_export() -> bool:
    """Runs untraced, since the exporter retries with Dynamo, which takes torch's function for False."""
    return torch.onnx.is_in_onnx_export()


def _refuse_several(documents: Documents) -> None:
    """A mask aligns the queries with the last keys of the row, not with those of each document."""
    single = documents.of_keys[:, 0] == documents.of_keys[:, -1]
    message = "eaves cannot honour cu_seq_lens_k over cached keys with padding, a dense mask or torch.compile"
    require(single.all(), message, is_traced())


def _implied_options(causal: bool, queries: int, packed: bool) -> dict[str, Any]:
    """What transformers means by no mask: a lone query is the last, and several start at the first key.

    In packed documents, the queries are the last of each.
    """
    if not causal or queries == 1:
        return {}
    return {"causal": True} if packed else {"causal": True, "q_offset": 0}


def _selection(indices: Tensor, keys: int) -> Tensor:
    """The mask of `[B, L, n]` or `[B, H, L, n]` indices. One that is out of range stands for no key."""
    indices = (indices[:, None] if indices.dim() == 3 else indices).long()
    spare = torch.zeros(*indices.shape[:-1], keys + 1, dtype=torch.bool)
    return spare.scatter(-1, torch.where((indices >= 0) & (indices < keys), indices, keys), True)[..., :keys]


def _confine(options: dict[str, Any], visible: Tensor) -> None:
    options["mask"] = options["mask"] & visible if "mask" in options else visible
