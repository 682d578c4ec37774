"""transformers' attention interface."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor

from plait import ops
from plait.transformers._masks import LazyMask, has_values, once_for, same_document

# What a model may pass by name: first what `attend` reads, and then what only repeats the mask or tunes other kernels.
KNOWN_ARGUMENTS = frozenset(
    {"query", "key", "value", "attention_mask", "dropout", "scaling", "is_causal", "position_bias", "s_aux", "sinks"}
    | {"softcap", "cu_seq_lens_q", "position_ids", "output_attentions"}
    | {"cu_seq_lens_k", "max_length_q", "max_length_k", "sliding_window", "deterministic"}
    | {"cache_position", "use_cache"}
)

# transformers' layers that run on no fused attention of its own, so that nothing has ever read their `is_causal`.
EAGER_ONLY_LAYERS: set[type] = set()


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    """Takes `[B, H, S, D]`, and returns `[B, S, H, D]`."""
    may_choose_keys = attention_mask is not None and not isinstance(attention_mask, LazyMask)
    if not may_choose_keys and any(extras.get(name) is not None for name in ("indices", "block_indices")):
        raise ValueError('attn_implementation="plait" takes a sparse choice of keys only as a mask, not as indices')
    if extras.get("output_attentions") and not torch.compiler.is_compiling():
        warnings.warn('attn_implementation="plait" returns no attention weights; "eager" does', stacklevel=2)
    q, k, v = (tensor.transpose(1, 2).to(value.dtype) for tensor in (query, key, value))
    batch, length = q.shape[:2]
    mask, bias = None, position_bias
    if isinstance(attention_mask, LazyMask) and not attention_mask.is_as_described():
        attention_mask = attention_mask.write_out()
    # SDPA takes a layer that does not say for causal, but those of transformers' own are encoders'.
    presumed = not type(module).__module__.startswith("transformers.")
    causal = getattr(module, "is_causal", presumed) if is_causal is None else is_causal
    offsets, positions = extras.get("cu_seq_lens_q"), extras.get("position_ids") if causal else None

    if isinstance(attention_mask, LazyMask):
        causal, mask = attention_mask.causal, attention_mask.shown
    elif attention_mask is not None:
        causal = False
        if attention_mask.dtype == torch.bool:
            mask = attention_mask
        else:
            bias = attention_mask if bias is None else bias + attention_mask
    elif type(module) in EAGER_ONLY_LAYERS:
        causal = False

    options: dict[str, Any] = {
        "causal": causal and length > 1,
        "align": "top_left",
        "scale": scaling,
        "dropout_p": dropout,
        "softcap": extras.get("softcap"),
    }
    # The kernel takes one sink for each head. A few models have one for each head of each query.
    query_sinks = None if extras.get("sinks") is None else extras["sinks"][..., 0].mT
    if query_sinks is None and extras.get("s_aux") is not None:
        options["sinks"] = extras["s_aux"].flatten()
    if length == k.shape[1] > 1:
        may_pack = mask is None and bias is None and query_sinks is None
        separate = functools.partial(
            _separate_documents, q, attention_mask, mask, offsets, positions, may_pack=may_pack
        )
        mask, cu_seqlens = once_for(attention_mask, separate, "documents", offsets, positions, may_pack, q.device)
        if cu_seqlens is not None:
            packed = ops.attention(*(tensor.flatten(0, 1) for tensor in (q, k, v)), cu_seqlens_q=cu_seqlens, **options)
            return packed.unflatten(0, (batch, length)), None
    out, lse = ops.attention(q, k, v, mask=mask, bias=bias, return_lse=True, **options)
    if query_sinks is not None:
        out = (out * (lse.mT - query_sinks).sigmoid()[..., None]).to(out.dtype)
    elif "sinks" not in options and isinstance(attention_mask, LazyMask) and mask is not None and length > 1:
        # A bias may hide keys too, and may differ from layer to layer. Asking in each would wait for a GPU.
        always = bias is not None and lse.is_cuda
        shared = attention_mask if bias is None else None
        if always or once_for(shared, lambda: _may_have_empty_rows(lse), "empty rows", mask):
            out = _as_eager_where_empty(out, lse, v)
    return out.contiguous(), None


def _may_have_empty_rows(lse: Tensor) -> bool:
    return not has_values(lse) or bool(lse.isneginf().any())


def _as_eager_where_empty(out: Tensor, lse: Tensor, v: Tensor) -> Tensor:
    """Eager attention gives padding that sees no key the mean of all values, and a few models go on to read it."""
    mean = v.mean(1, keepdim=True).repeat_interleave(out.shape[2] // v.shape[2], 2)
    return torch.where(lse.mT[..., None].isneginf(), mean.to(out.dtype), out)


def _separate_documents(
    q: Tensor,
    attention_mask: Tensor | None,
    mask: Tensor | None,
    offsets: Tensor | None,
    positions: Tensor | None,
    *,
    may_pack: bool,
) -> tuple[Tensor | None, Tensor | None]:
    """A boolean mask and `cu_seqlens`, either of which may be None, that keep packed documents apart."""
    starts, given = _document_starts(offsets, positions, *q.shape[:2]), attention_mask
    if isinstance(attention_mask, LazyMask):
        given = mask
        if attention_mask.starts is not None:
            starts = attention_mask.starts if starts is None else attention_mask.starts | starts.to(q.device)
    if starts is not None and given is not None:
        starts = _without_padding(starts.to(q.device), given)
    if starts is None or (has_values(starts) and not starts[:, 1:].any()):
        return mask, None
    if may_pack and has_values(starts) and has_values(q):
        return None, torch.nn.functional.pad(starts.cpu().flatten(), (0, 1), value=True).nonzero()[:, 0]
    together = same_document(starts.to(q.device))
    return together if mask is None else mask & together, None


def _document_starts(offsets: Tensor | None, positions: Tensor | None, batch: int, length: int) -> Tensor | None:
    """transformers' own masks overlook packed documents whenever there is a cache or a padding mask."""
    if offsets is not None:
        starts = torch.isin(torch.arange(batch * length, device=offsets.device), offsets).view(batch, length)
    elif positions is not None and positions.dim() == 2 and positions.shape[1] == length:
        starts = (positions == 0).expand(batch, length)
    else:
        return None
    return starts | (torch.arange(length, device=starts.device) == 0)


def _without_padding(starts: Tensor, mask: Tensor) -> Tensor:
    """Padding, which does not see itself, has positions of 0 too. And nothing live comes before the first document."""
    length = starts.shape[1]
    live = mask[(None,) * (4 - mask.dim())][:, 0].expand(-1, length, length).diagonal(dim1=1, dim2=2)
    live = live > torch.finfo(live.dtype).min if live.is_floating_point() else live
    return starts & live & (live.cumsum(1) > 1)
