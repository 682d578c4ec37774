"""Shares out a budget of bits."""

from collections.abc import Mapping, Sequence

from plait.generate._quantize.matrices import Unit
from plait.generate._quantize.rounding import Scheme


def fewest_bits(units: Sequence[Unit]) -> float:
    """The least mean of bits for a weight that the units can have."""
    return sum(min(map(unit.stored_bits, unit.schemes)) for unit in units) / sum(unit.weights for unit in units)


def allocate(divergences: Mapping[Unit, Mapping[Scheme, float]], mean_bits: float) -> dict[Unit, Scheme]:
    """From the smallest schemes, keeps making the change that takes away most divergence for each bit that it adds."""
    sizes = {unit: {scheme: unit.stored_bits(scheme) for scheme in own} for unit, own in divergences.items()}
    chosen = {unit: min(own, key=own.__getitem__) for unit, own in sizes.items()}
    spare = mean_bits * sum(unit.weights for unit in chosen) - sum(sizes[unit][now] for unit, now in chosen.items())
    while changes := [
        ((divergences[unit][now] - divergences[unit][scheme]) / added, added, unit, scheme)
        for unit, now in chosen.items()
        for scheme, size in sizes[unit].items()
        if 0 < (added := size - sizes[unit][now]) <= spare and divergences[unit][scheme] <= divergences[unit][now]
    ]:
        _, added, unit, scheme = max(changes, key=lambda change: change[:2])
        chosen[unit] = scheme
        spare -= added
    return chosen
