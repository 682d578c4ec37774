"""Which of a checkpoint's tensors can be quantised, and which of them must share a scheme."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from plait import _native
from plait.generate._quantize.rounding import Scheme
from plait.generate._quantize.tensor_files import StoredTensor

EXPERT = re.compile(r"\.experts\.\d+\.")
HEAD = re.compile(r"(^|\.)(lm_head|embed_out)\.weight$")
USE_INT4 = "To quantise it while it loads, give --weight-dtype int4 to the command that runs it"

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
    units: list[Unit]
    embedding: str
    """The token embeddings' tensor."""
    is_tied: bool
    """Whether the head is that tensor too."""

    @property
    def layers(self) -> dict[str, StoredTensor]:
        return {name: tensor for unit in self.units for name, tensor in unit.tensors.items()}


def find_contents(matrices: list[Matrix], tensors: Mapping[str, StoredTensor]) -> Contents:
    """compressed-tensors holds only what PyTorch has as a Linear or an Embedding."""
    uses: dict[str, list[Matrix]] = defaultdict(list)
    for matrix in matrices:
        for name in matrix.names:
            uses[name].append(matrix)
    tables = [name for name, (first, *_) in uses.items() if first.role == "vocabulary"]
    heads = [name for name in tables if HEAD.search(name) and name != tables[0]]
    layers = [name for name, (first, *_) in uses.items() if first.role == "layer"]

    def is_linear(name: str) -> bool:
        (_, inputs, *more), (matrix, *others) = tensors[name].layout.shape, uses[name]
        return not (more or others or matrix.is_transposed) and inputs >= _FEWEST_INPUTS

    def size(names: list[str]) -> int:
        return sum(math.prod(tensors[name].layout.shape) for name in names)

    if 2 * size(list(filter(is_linear, layers))) < size(layers):
        example = max((name for name in layers if not is_linear(name)), key=lambda name: size([name]))
        raise ValueError(
            f"most of the weights are transposed or stacked, as {example} is, and compressed-tensors cannot hold "
            f"those. {USE_INT4}"
        )

    # The engine needs one scheme for a gate and its partner, and transformers needs one for all experts.
    shared: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for name in filter(is_linear, layers + heads):
        key = "experts" if EXPERT.search(name) else uses[name][0].names[0] if uses[name][0].is_gated else name
        shared[key][name] = tensors[name]
    return Contents(list(map(Unit, shared.values())), tables[0], is_tied=not heads)
