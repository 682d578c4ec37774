"""Translation's and prompt lookup's results: measuring them into a folder, and as Markdown tables."""

import json
from dataclasses import asdict
from pathlib import Path
from statistics import median

from bench.generate import models as decoders
from bench.generate.translation import models, race
from bench.markdown import figure, table, verdict
from bench.paths import PEER_PYTHON, PLAIT_PYTHON
from bench.worker import Worker

RATIOS = {"ctranslate2": 1.3, "transformers": 5.0}


def measure_translation(folder: Path, model: str, engines: list[str], threads: int, repeats: int) -> None:
    for weights in ("float32", "int8") if "ctranslate2" in engines else ():
        Worker(PEER_PYTHON, "bench.generate.engines.ctranslate2:convert", models.checkpoint(model), weights).stop()
    sides = race.run(model, race.lineup(engines, threads), threads, repeats)
    (folder / f"{model}.json").write_text(json.dumps(sides, default=asdict, indent=1))


def measure_speculation(folder: Path, threads: int, repeats: int) -> None:
    checkpoints = models.checkpoint(models.T5), decoders.checkpoint(decoders.SMALL)
    with Worker(PLAIT_PYTHON, f"{__package__}.speculation:Trials", *checkpoints, threads) as trials:
        (folder / "speculation.json").write_text(json.dumps(trials.call("run", repeats), indent=1))


def translation(folder: Path, model: str) -> str:
    if not (file := folder / f"{model}.json").exists():
        return ""
    sides = [race.Side(**side) for side in json.loads(file.read_bytes())]
    leaders = [
        side for weights in ("f32", "int8") for engine in race.ENGINES if (side := race.best(sides, engine, weights))
    ]
    header = [
        "Engine",
        "Weights",
        "Sentences/s",
        "Peak memory (MB)",
        "Same sentences",
        "Same tokens",
        "Plait's targets",
    ]
    rows = [
        [
            f"{side.version}, {side.setting}",
            side.weights,
            figure(side.rates),
            f"{side.peak_memory / 1e6:,.0f}",
            f"{side.identical:.0%}",
            f"{side.likeness:.1%}",
            _targets(side, race.best(sides, "plait", side.weights)),
        ]
        for side in leaders
    ]
    return f"## {models.MODELS[model]}, {models.BEAMS} beams\n\n{table(header, rows)}"


def speculation(folder: Path) -> str:
    if not (file := folder / "speculation.json").exists():
        return ""
    trials = json.loads(file.read_bytes())
    rows = [[name, figure(each["gains"]), str(each["guessed"]), str(each["accepted"])] for name, each in trials.items()]
    return f"## Prompt lookup\n\n{table(['Work', 'Speed-up', 'Tokens guessed', 'Right'], rows)}"


def _targets(peer: race.Side, plait: race.Side | None) -> str:
    if plait is None or peer is plait:
        return ""
    ratio, wanted = median(plait.rates) / median(peer.rates), RATIOS[peer.engine]
    verdicts = [verdict(f"{ratio:.2f}x of {wanted}x", ratio >= wanted)]
    if peer.engine == "ctranslate2":
        verdicts.append(verdict("no more memory", plait.peak_memory <= peer.peak_memory))
    return "; ".join(verdicts)
