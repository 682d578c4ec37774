"""Results as Markdown tables."""

from collections.abc import Iterator

from bench.generate import targets
from bench.generate.models import MODELS
from bench.generate.perplexity import Perplexities
from bench.generate.results import Entry, Outcome
from bench.generate.sides import ENGINES, PLAIT
from bench.generate.works import METRICS
from bench.markdown import figure, table, verdict

LIMITS = {"bandwidth": ("bandwidth", "GB/s"), "peak": ("peak", "Gop/s"), "onednn": ("oneDNN", "Gop/s")}
LEGEND = """\
Each figure is the median of a peer's best setting, ± half the range of the rounds, with their number in brackets.
"Once" marks a single round: the work is long, or the peer was over 3x behind the best one."""

Results = dict[tuple[str, str], dict[str, Outcome]]  # By model and width, then by work.


def markdown(results: Results, perplexities: Perplexities) -> str:
    blocks = []
    for (model, width), works in results.items():
        blocks += [f"## {MODELS[model]}, {width}", _speeds(works), _standings(model, width, works)]
    if perplexities:
        blocks += ["## Perplexity", table(["Engine", "Weights", "Perplexity", "Rise"], _rises(perplexities))]
        blocks += [_quality_verdicts(perplexities)]
    outcomes = [outcome for works in results.values() for outcome in works.values()]
    if outcomes:
        versions = [entry.version for outcome in outcomes for entry in outcome.entries]
        facts = dict.fromkeys([outcome.machine for outcome in outcomes] + versions)
        blocks += ["## Conditions", LEGEND, "\n".join(f"- {fact}" for fact in facts)]
    return "\n\n".join(filter(None, blocks))


def _speeds(works: dict[str, Outcome]) -> str:
    entries = [entry for outcome in works.values() for entry in outcome.entries]
    engines = [engine for engine in ENGINES if any(entry.side.engine == engine for entry in entries)]
    rows = []
    winners: dict[str, list[Entry]] = {engine: [] for engine in engines}
    for name, metric in METRICS.items():
        if metric.work in works:
            best = works[metric.work].best_by_engine(name)
            rows.append([f"{metric.title} ({metric.unit})", *(_cell(best.get(engine), name) for engine in engines)])
            for engine, entry in best.items():
                winners[engine].append(entry)
    memory = [f"{max(entry.peak_memory for entry in winners[engine]) / 1e6:,.0f}" for engine in engines]
    return table(["", *(ENGINES[engine] for engine in engines)], [*rows, ["Peak memory (MB)", *memory]])


def _cell(entry: Entry | None, metric: str) -> str:
    if entry is None:
        return ""
    setting = "" if entry.side.engine == PLAIT else f"; {entry.side.setting}"
    return figure(entry.samples[metric]) + setting


def _standings(model: str, width: str, works: dict[str, Outcome]) -> str:
    closest = targets.memory_allowance(list(works.values()))
    if closest is None:
        return ""
    rows = []
    for name, metric in METRICS.items():
        if outcome := works.get(metric.work):
            standing = targets.standing(model, width, name, outcome)
            shares = [_share(limit, share, outcome) for limit, share in standing.shares.items()]
            verdicts = [verdict(target, met) for target, met in standing.verdicts.items()]
            ratio = f"{standing.ratio:.2f}x" if standing.ratio else ""
            rows.append([metric.title, ratio, "; ".join(shares), "; ".join(verdicts)])
    entry, allowance = closest
    used = f"{entry.peak_memory / 1e6:,.0f} of {allowance / 1e6:,.0f} MB"
    rows.append(["Peak memory", "", used, verdict("weights + KV + 150 MB", entry.peak_memory <= allowance)])
    return table(["Plait", "To the best peer", "Share of the limit", "Targets"], rows)


def _share(limit: str, share: float, outcome: Outcome) -> str:
    name, unit = LIMITS[limit]
    return f"{share:.0%} of {name}, {unit} {figure([sample / 1e9 for sample in outcome.limits[limit]])}"


def _rise(by_weights: dict[str, float], weights: str) -> float:
    return by_weights[weights] / by_weights["f32"] - 1


def _rises(perplexities: Perplexities) -> Iterator[list[str]]:
    for engine, by_weights in perplexities.items():
        for weights, perplexity in by_weights.items():
            yield [ENGINES[engine], weights, f"{perplexity:.3f}", f"{_rise(by_weights, weights):+.2%}"]


def _quality_verdicts(perplexities: Perplexities) -> str:
    if not {PLAIT, "llama_cpp"} <= perplexities.keys():
        return ""
    ours, theirs = perplexities[PLAIT], perplexities["llama_cpp"]
    int8 = verdict("int8 under 1%", _rise(ours, "int8") < 0.01)
    int4 = verdict("int4 no more than Q4_0", _rise(ours, "int4") <= _rise(theirs, "Q4_0"))
    return f"Targets for the rise: {int8}; {int4}."
