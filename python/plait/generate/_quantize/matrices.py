"""Which of a checkpoint's tensors can be quantised, and which of them must share a scheme."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from plait import _native
from plait.generate._quantize.rounding import Scheme
from plait.generate._quantize.tensor_files import Floats, StoredTensor

EXPERT = re.compile(r"\.experts\.\d+\.")
HEAD = re.compile(r"(^|\.)(lm_head|embed_out)\.weight$")
USE_INT4 = "To quantise it while it loads, give --weight-dtype int4 to the command that runs it"

Multiply = Callable[[Floats | None], None]
"""Runs the matmul that a probe has stopped at, with any noise added to its sums."""

_BITS = (2, 3, 4, 5, 6, 8)  # In memory, 7 would take 8.
_GROUPS = (128, 64, 32)
_FEWEST_INPUTS = 32  # Fewer can fill the same words with different bits, and the engine goes by the words.


class Matrix(NamedTuple):
    """What the engine multiplies by at once."""

    parts: list[tuple[str, int, int]]
    """A stored tensor's name, and the first and the end of the rows taken from it."""
    role: str
    is_gated: bool
    is_transposed: bool

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for name, _, _ in self.parts))


def matrices_of(probe: _native.Probe) -> list[Matrix]:
    return [Matrix(*each) for each in probe.matrices]


@dataclass(frozen=True, eq=False)
class Unit:
    """Linear layers that get one scheme."""

    tensors: Mapping[str, StoredTensor]

    @property
    def weights(self) -> int:
        return sum(math.prod(each.layout.shape) for each in self.tensors.values())

    def stored_bits(self, scheme: Scheme) -> int:
        scales = sum(scheme.scales_of(each.layout).bytes for each in self.tensors.values())
        return self.weights * scheme.bits + 8 * scales

    @property
    def schemes(self) -> list[Scheme]:
        groups = groups_dividing(math.gcd(*(each.layout.shape[1] for each in self.tensors.values())))
        return [Scheme(bits, group) for bits in _BITS for group in groups]


def groups_dividing(inputs: int) -> list[int | None]:
    """The sizes of group to choose from, largest first."""
    return [group for group in _GROUPS if inputs % group == 0] or [None if inputs % 16 else 16]


@dataclass(frozen=True)
class Contents:
    tensors: Mapping[str, StoredTensor]
    units: list[Unit]
    embedding: str
    """The token embeddings' tensor."""
    tied_head: str | None
    """The head's name, if it is that tensor too."""

    @property
    def linear_weights(self) -> dict[str, StoredTensor]:
        return {name: tensor for unit in self.units for name, tensor in unit.tensors.items()}


def find_contents(matrices: list[Matrix], tensors: Mapping[str, StoredTensor]) -> Contents:
    """compressed-tensors holds only what PyTorch has as a Linear or an Embedding."""
    uses: dict[str, list[Matrix]] = defaultdict(list)
    for matrix in matrices:
        for name in matrix.names:
            uses[name].append(matrix)
    tables = [name for name, (first, *_) in uses.items() if first.role == "vocabulary"]
    embedding, heads = tables[0], list(filter(HEAD.search, tables))
    if embedding in heads:
        raise ValueError(f"the token embeddings are stored only as {embedding}; save the model with save_pretrained")
    in_layers = [name for name, (first, *_) in uses.items() if first.role == "layer"]

    def is_linear(name: str) -> bool:
        (_, inputs, *more), (matrix, *others) = tensors[name].layout.shape, uses[name]
        return not (more or others or matrix.is_transposed) and inputs >= _FEWEST_INPUTS

    def size(*names: str) -> int:
        return sum(math.prod(tensors[name].layout.shape) for name in names)

    # The engine needs one scheme for a gate and its partner, and transformers needs one for all experts.
    shared: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for name in in_layers + heads:
        key = "experts" if EXPERT.search(name) else uses[name][0].names[0] if uses[name][0].is_gated else name
        shared[key][name] = tensors[name]
    left = [name for own in shared.values() if not all(map(is_linear, own)) for name in own]
    # Where other layers are quantised, transformers cannot open separate experts that are not.
    if 2 * size(*left) > size(*in_layers) or any(map(EXPERT.search, left)):
        example = max((name for name in left if not is_linear(name)), key=size)
        raise ValueError(
            f"too many of the weights are in transposed, stacked or very narrow layers, such as {example}, "
            f"which compressed-tensors cannot hold. {USE_INT4}"
        )
    usual_head = "language_model.lm_head.weight" if embedding.startswith("language_model.") else "lm_head.weight"
    tied_head = None if heads else next(filter(HEAD.search, tensors), usual_head)
    return Contents(tensors, [Unit(own) for own in shared.values() if all(map(is_linear, own))], embedding, tied_head)
