"""Times Plait's text generation beside its peers, and prints Markdown tables."""

import argparse
import logging
import sys
from itertools import product
from pathlib import Path

from bench import cpu
from bench.generate import chart, perplexity, report, results
from bench.generate.models import DEFAULT_TEXT, MODELS, SMALL, checkpoint
from bench.generate.race import Race
from bench.generate.sides import ENGINES, WIDTHS, Side, sides
from bench.generate.translation import report as translation
from bench.generate.translation.models import MODELS as TRANSLATORS
from bench.generate.works import METRICS, WORKS
from bench.paths import HOME, PEER_PYTHON
from bench.worker import BenchError, Worker

RESULTS = HOME / "results"

log = logging.getLogger("bench")


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/bench generate", description=__doc__)
    add = parser.add_argument
    works = [*WORKS, "perplexity", "translate", "speculation"]
    choices = {"models": MODELS | TRANSLATORS, "widths": WIDTHS, "works": works, "engines": ENGINES}
    for name, values in choices.items():
        add(f"--{name}", nargs="+", choices=list(values), default=list(values), help="default: all")
    add("--threads", type=positive, default=cpu.physical_cores(), help="for every engine (default: %(default)s)")
    add("--repeats", type=positive, default=5, help="the most rounds of a work (default: %(default)s)")
    add("--seconds", type=float, default=60, help="a work starts no round after this long (default: %(default)s)")
    add("--all-settings", action="store_true", help="on the large model, try the settings that lost on the small one")
    add("--text", type=Path, help="UTF-8 text for perplexity (default: Python's own help topics)")
    add("--results", type=Path, help="folder of raw results (default: build/bench/results, or results-some-engines)")
    add("--report", action="store_true", help="run nothing: print the saved results, and draw them in generate.svg")
    options = parser.parse_args()
    if options.results is None:  # A run with fewer engines must not replace a full comparison.
        options.results = RESULTS if set(options.engines) == set(ENGINES) else HOME / "results-some-engines"
    return options


def lineup(options: argparse.Namespace, model: str, width: str, work: str) -> list[Side]:
    """The small model tries every setting. By default the large one runs only those that won there."""
    chosen = [side for side in sides(width) if side.engine in options.engines and (side.batches or work != "requests")]
    trial = (results.load(RESULTS, SMALL, width) | results.load(options.results, SMALL, width)).get(work)
    if model == SMALL or options.all_settings or trial is None:
        return chosen
    metrics = [name for name, metric in METRICS.items() if metric.work == work]
    winners = {entry.side for metric in metrics for entry in trial.best_by_engine(metric).values()}
    losers = {entry.side for entry in trial.entries} - winners
    return [side for side in chosen if side not in losers]


def time_model(options: argparse.Namespace, model: str) -> None:
    log.info("preparing %s", MODELS[model])
    with Worker(PEER_PYTHON, "bench.generate.agreement:Reference", checkpoint(model)) as reference:
        for width in options.widths:
            log.info("== %s, %s", MODELS[model], width)
            lineups = {work: lineup(options, model, width, work) for work in WORKS if work in options.works}
            if any(lineups.values()):
                race = Race(checkpoint(model), reference, width, options.threads, options.repeats, options.seconds)
                for work, outcome in race.run(lineups):
                    results.save(options.results, model, width, work, outcome)


def main() -> None:
    options = parse_options()
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%X")
    log.setLevel(logging.INFO)
    text = options.text.read_text(encoding="utf-8-sig") if options.text else DEFAULT_TEXT
    options.results.mkdir(parents=True, exist_ok=True)
    wants_perplexity = "perplexity" in options.works
    decoders = [model for model in options.models if model in MODELS and WORKS.keys() & options.works]
    translators = [model for model in options.models if model in TRANSLATORS and "translate" in options.works]

    if not options.report:
        for model in decoders:
            time_model(options, model)
        for model in translators:
            translation.measure_translation(options.results, model, options.engines, options.threads, options.repeats)
        if "speculation" in options.works:
            translation.measure_speculation(options.results, options.threads, options.repeats)
        if wants_perplexity:
            perplexity.save(options.results, perplexity.measure(options.engines, text, options.threads))

    cases = product(decoders, options.widths)
    saved = {case: works for case in cases if (works := results.load(options.results, *case))}
    sections = [report.markdown(saved, perplexity.load(options.results) if wants_perplexity else {})]
    sections += [translation.translation(options.results, model) for model in translators]
    sections += [translation.speculation(options.results)] if "speculation" in options.works else []
    print("\n\n".join(filter(None, sections)))
    if options.report and not any(sections):
        raise BenchError(f"{options.results} has no results")
    if options.report and saved:
        (options.results / "generate.svg").write_text(chart.svg(saved))
        log.info("drew %s", options.results / "generate.svg")


if __name__ == "__main__":
    try:
        main()
    except (BenchError, OSError, UnicodeError) as error:
        sys.exit(f"scripts/bench: {error}")
