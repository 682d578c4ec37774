"""transformers' mask interface. Causal masks, padded or packed, never take memory for each pair of tokens."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers.masking_utils import eager_mask, sdpa_mask
from transformers.utils.import_utils import is_tracing

# The configs of models that transformers does not trust with SDPA's masks, which are boolean or None. These are
# dicts, since PyTorch 2.8 cannot compile a look-up in a set.
EAGER_MASK_CONFIGS: dict[type, None] = {}
# Those of models with layers that call themselves causal. Some are not, which only a mask can tell their attention.
CAUSAL_LAYER_CONFIGS: dict[type, None] = {}

# What transformers, gradient checkpointing and `torch.compile` ask of a tensor without reading it.
_PROPERTIES = (
    "_base device dtype grad is_cuda is_leaf is_meta is_mkldnn is_nested is_quantized is_sparse layout ndim "
    "requires_grad shape"
)
_METHODS = "_is_view dim get_device is_conj is_floating_point is_neg size storage_offset stride untyped_storage"
_METADATA = (
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(Tensor, name) for name in _METHODS.split()),
    Tensor.requires_grad.__set__,  # type: ignore[attr-defined]
)

T = TypeVar("T")


class LazyMask(Tensor):
    """Eager attention's additive mask `[B, 1, Sq, Sk]`, which is written out only if a model computes with it.

    So a model's own code gets the mask that it was written for, while Plait's attention reads the description.
    """

    causal: bool  # From the top left.
    shown: Tensor | None  # Boolean. With `causal` it is `[B, 1, 1, S]`, and False for padding.
    starts: Tensor | None  # `[B, S]`, True where a token does not see the one before it.
    written: Tensor | None
    remembered: dict[Hashable, tuple[Any, Any]]

    @classmethod
    def of(cls, like: Tensor, *, causal: bool, shown: Tensor | None = None, starts: Tensor | None = None) -> "LazyMask":
        """With the shape, type and device of `like`."""
        mask = Tensor._make_subclass(cls, like)
        mask.causal, mask.shown, mask.starts, mask.written, mask.remembered = causal, shown, starts, None, {}
        return mask

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        # Generation and gradient checkpointing call these in passing.
        if func in (Tensor.contiguous, Tensor.detach):
            return args[0]
        args, kwargs = tree_map_only(cls, cls.write_out, (args, kwargs or {}))
        return func(*args, **kwargs)

    def write_out(self) -> Tensor:
        """It as a plain tensor, the same one each time."""
        if self.written is None:
            # An inference tensor would not count the changes that a model makes to it.
            with torch.inference_mode(False):
                shown = torch.ones(self.shape, dtype=torch.bool, device=self.device)
                shown = shown.tril() if self.causal else shown
                shown = shown if self.shown is None else shown & self.shown
                shown = shown if self.starts is None else shown & same_document(self.starts)
                self.written = torch.zeros_like(shown, dtype=self.dtype).masked_fill(
                    ~shown, torch.finfo(self.dtype).min
                )
        return self.written

    def is_as_described(self) -> bool:
        """Whether no model has changed it in place."""
        return self.written is None or (not torch.compiler.is_compiling() and self.written._version == 0)


def once_for(mask: Tensor | None, compute: Callable[[], T], *inputs: Tensor | Hashable) -> T:
    """`compute()`, which depends on the mask and the inputs alone. A model gives all its layers one `LazyMask`, so only
    the first of them has to wait for a GPU to learn what a tensor holds."""
    if not isinstance(mask, LazyMask) or torch.compiler.is_compiling():
        return compute()
    key = tuple((id(x), x.is_inference() or x._version) if isinstance(x, Tensor) else x for x in inputs)
    if key not in mask.remembered:
        mask.remembered[key] = compute(), inputs  # While the inputs live, nothing else has their ids.
    result: T = mask.remembered[key][0]
    return result


def same_document(starts: Tensor) -> Tensor:
    """`[B, 1, S, S]`, from where documents start."""
    documents = starts.cumsum(1)[:, None]
    return documents[..., None] == documents[..., None, :]


def has_values(tensor: Tensor) -> bool:
    """Whether code may branch on what it holds."""
    return not (is_tracing(tensor) or tensor.is_meta)


def describe_mask(batch_size: int, q_length: int, kv_length: int, mask_function: Any, **options: Any) -> Tensor | None:
    """A `LazyMask`, or None if nothing is hidden. Graphs get plain tensors."""
    options |= {"batch_size": batch_size, "q_length": q_length, "kv_length": kv_length, "mask_function": mask_function}
    config, bidirectional = type(options.get("config")), options.get("allow_is_bidirectional_skip", False)
    may_be_none = bidirectional and not (config in CAUSAL_LAYER_CONFIGS and q_length == kv_length > 1)
    # `generate` makes the masks of a static cache's steps, which it may compile, outside the model.
    if is_tracing() or (q_length == 1 and not bidirectional and not options.get("allow_is_causal_skip", True)):
        if config in EAGER_MASK_CONFIGS:
            options["allow_is_bidirectional_skip"] = may_be_none
            return eager_mask(**options)
        return sdpa_mask(**options)
    # Whatever gets past `__torch_function__` finds NaN rather than a mask that hides nothing.
    like = torch.full((), torch.nan, dtype=options.get("dtype"), device=options.get("device"))
    like = like.expand(batch_size, 1, q_length, kv_length)
    if has_values(like) and (mask := _square_causal_mask(like, options)) is not None:
        return mask
    shown = sdpa_mask(**options)
    if shown is None and may_be_none:
        return None
    return LazyMask.of(like, causal=shown is None and not bidirectional and q_length > 1, shown=shown)


def _square_causal_mask(like: Tensor, options: dict[str, Any]) -> LazyMask | None:
    """The mask in linear memory, if it is causal but for padding and packing."""
    batch, _, length, keys = like.shape
    live, sees = options.get("attention_mask"), options["mask_function"]
    square = length == keys > 1 and all(
        isinstance(at := options.get(name, 0), int) and at == 0 for name in ("q_offset", "kv_offset")
    )
    plain = not options.get("use_vmap") and options.get("local_size") is None
    if not (square and plain and (live is None or live.shape == (batch, length))):
        return None
    rows, later = torch.arange(batch, device=like.device)[:, None], torch.arange(1, length, device=like.device)[None]
    if sees(rows, 0, later - 1, later).any():
        return None
    starts = like.new_ones(batch, length, dtype=torch.bool)
    starts[:, 1:] = ~sees(rows, 0, later, later - 1)
    # Packing forbids the skip, and so does a pattern that neighbours alone may not reveal.
    if not (options.get("allow_is_causal_skip", True) or starts[:, 1:].any()):
        return None
    shown = None if live is None or live.all() else live.bool()[:, None, None]
    return LazyMask.of(like, causal=True, shown=shown, starts=starts)
