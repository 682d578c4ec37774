"""Plait's speed and memory targets, and how a measured outcome stands against them."""

from dataclasses import dataclass
from statistics import median

from bench.generate.models import LARGE
from bench.generate.results import Entry, Outcome
from bench.generate.sides import PLAIT
from bench.generate.works import LONG_CONTEXT, MIXED_LENGTHS, SHORT_CONTEXT

PEER_RATIOS = {"decode": 1.1, "prefill": 1.3, "requests": 1.5}
# This close to a limit there is no room left to lead a peer, so the ratio counts as met.
AT_THE_LIMIT = {"bandwidth": 0.90, "onednn": 0.85}
MEMORY_OVERHEAD = 150e6


@dataclass
class Standing:
    ratio: float | None  # To the best peer; above 1, Plait is faster.
    shares: dict[str, float]  # Of each limit that bounds the metric.
    verdicts: dict[str, bool]  # By target.


def standing(model: str, width: str, metric: str, outcome: Outcome) -> Standing:
    merits = {engine: entry.merit(metric) for engine, entry in outcome.best_by_engine(metric).items()}
    if PLAIT not in merits:
        return Standing(None, {}, {})
    rate = merits.pop(PLAIT)
    ratio = rate / max(merits.values()) if merits else None
    costs = _costs(metric, width, outcome.plait_sizes)
    shares = {limit: rate * cost / median(outcome.limits[limit]) for limit, cost in costs.items()}

    verdicts = {}
    if ratio and metric in PEER_RATIOS:
        at_limit = any(shares.get(limit, 0) >= share for limit, share in AT_THE_LIMIT.items())
        verdicts[f"{PEER_RATIOS[metric]}x or at the limit"] = ratio >= PEER_RATIOS[metric] or at_limit
    if metric == "decode" and model == LARGE:  # Much of a small model stays in cache.
        share = 0.75 if width == "int4" else 0.85
        verdicts[f"{share:.0%} of bandwidth"] = shares["bandwidth"] >= share
    if metric == "prefill" and width == "bf16":
        verdicts["65% of peak"] = shares["peak"] >= 0.65
    return Standing(ratio, shares, verdicts)


def memory_allowance(outcomes: list[Outcome]) -> tuple[Entry, float] | None:
    """Plait's entry in the work that came closest to its allowance in bytes, and that allowance."""
    pairs = [
        (entry, outcome.plait_sizes["weight_bytes"] + outcome.plait_sizes["peak_kv_bytes"] + MEMORY_OVERHEAD)
        for outcome in outcomes
        for entry in outcome.entries
        if entry.side.engine == PLAIT
    ]
    return max(pairs, key=lambda pair: pair[0].peak_memory - pair[1], default=None)


def _costs(metric: str, width: str, sizes: dict[str, int]) -> dict[str, float]:
    """The bytes or operations that a counted token takes. Operations are those of the layers' matmuls alone."""
    operations = 2 * sizes["layer_weights"]
    match metric:
        case "decode" | "long decode":
            context = SHORT_CONTEXT if metric == "decode" else LONG_CONTEXT
            return {"bandwidth": sizes["step_bytes"] + context * sizes["kv_bytes_per_token"]}
        case "prefill":
            return dict.fromkeys(("peak", "onednn") if width == "bf16" else ("onednn",), operations)
        case "requests":
            fed = sum(prompt + output - 1 for prompt, output in MIXED_LENGTHS)
            return {"onednn": operations * fed / sum(output for _, output in MIXED_LENGTHS)}
    return {}
