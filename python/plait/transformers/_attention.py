"""transformers' attention interface. Causal masks, padded or packed, never take memory for each pair of tokens."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.masking_utils import sdpa_mask

from plait import ops


class CausalMask(NamedTuple):
    """A square causal mask, as two tensors `[B, S]`."""

    live: Tensor | None  # False for padding.
    starts: Tensor  # True where a token does not see the one before it.

    @property
    def ndim(self) -> int:
        """That of the mask that it stands for. With a static cache, `generate` makes it and hands it to the model."""
        return 4


def describe_mask(batch_size: int, q_length: int, kv_length: int, mask_function: Any, **options: Any) -> Any:
    """A `CausalMask` where that says it all, or else the mask that PyTorch's attention would get."""
    square = q_length == kv_length > 1 and all(
        isinstance(at := options.get(name, 0), int) and at == 0 for name in ("q_offset", "kv_offset")
    )
    live = options.get("attention_mask")
    if isinstance(live, CausalMask):
        return live
    plain = (
        not options.get("use_vmap")
        and options.get("local_size") is None
        and (live is None or live.shape[1] == kv_length)
    )
    if square and plain and not torch.compiler.is_compiling():
        rows, later = torch.arange(batch_size)[:, None], torch.arange(1, q_length)[None]
        if not mask_function(rows, 0, later - 1, later).any():
            starts = torch.ones(batch_size, q_length, dtype=torch.bool)
            starts[:, 1:] = ~mask_function(rows, 0, later, later - 1)
            # Packing forbids the skip, and so does a model that computes with its mask and needs a tensor.
            if options.get("allow_is_causal_skip", True) or starts[:, 1:].any():
                return CausalMask(None if live is None or live.all() else live, starts)
    return sdpa_mask(batch_size, q_length, kv_length, mask_function=mask_function, **options)


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | CausalMask | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    """Takes `[B, H, S, D]`, and returns `[B, S, H, D]`."""
    if extras.get("softcap") is not None:
        raise ValueError('attn_implementation="plait" does not implement soft-capping of scores')
    q, k, v = (tensor.transpose(1, 2) for tensor in (query, key, value))
    batch, length = q.shape[:2]
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    starts = _document_starts(extras, batch, length, causal=causal) if length == k.shape[1] > 1 else None
    mask, bias = None, position_bias
    if isinstance(attention_mask, CausalMask):
        causal, live = True, attention_mask.live
        starts = attention_mask.starts if starts is None else attention_mask.starts | starts
        if live is not None:
            # Padding has positions of 0 too, and nothing live comes before the first document.
            mask, starts = live[:, None, None], starts & live & (live.cumsum(1) > 1)
    elif attention_mask is not None:
        causal = False
        if attention_mask.dtype == torch.bool:
            mask = attention_mask
            starts = None if starts is None else starts & mask[:, 0].diagonal(dim1=1, dim2=2)
        else:
            bias = attention_mask if bias is None else bias + attention_mask

    options: dict[str, Any] = {
        "causal": causal and length > 1,
        "align": "top_left",
        "scale": scaling,
        "dropout_p": dropout,
    }
    if starts is not None and (torch.compiler.is_compiling() or starts[:, 1:].any()):
        if mask is None and bias is None and extras.get("s_aux") is None and not torch.compiler.is_compiling():
            offsets = torch.cat([starts.flatten().nonzero()[:, 0], torch.tensor([batch * length])])
            packed = ops.attention(*(tensor.flatten(0, 1) for tensor in (q, k, v)), cu_seqlens_q=offsets, **options)
            return packed.unflatten(0, (batch, length)), None
        documents = starts.cumsum(1)[:, None]
        together = documents[..., None] == documents[..., None, :]
        mask = together if mask is None else mask & together
    out, lse = ops.attention(q, k, v, mask=mask, bias=bias, return_lse=True, **options)
    if (sinks := extras.get("s_aux")) is not None:
        out = (out * (lse.mT - sinks).sigmoid()[..., None]).to(out.dtype)
    return out, None


def _document_starts(extras: dict[str, Any], batch: int, length: int, *, causal: bool) -> Tensor | None:
    """transformers' own masks overlook packed documents whenever there is a cache or a padding mask."""
    offsets, positions = extras.get("cu_seq_lens_q"), extras.get("position_ids")
    if offsets is not None:
        starts = torch.isin(torch.arange(batch * length), offsets).view(batch, length)
    elif causal and positions is not None and positions.dim() == 2 and positions.shape[1] == length:
        starts = (positions == 0).expand(batch, length)
    else:
        return None
    return starts | (torch.arange(length) == 0)
