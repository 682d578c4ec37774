"""Trains a DLRM-style click model on Criteo's click logs, with 26 tables on one memory budget.

    python examples/click_model.py day_0.gz --out run
    torchrun --standalone --nproc-per-node 2 examples/click_model.py day_0.gz --out run

A line has a label, 13 counts and 26 hexadecimal categories, with tabs or commas between. All but the label may be
empty. Run it again, on any number of ranks, and it goes on from its last checkpoint, with the rates that it had.
"""

import argparse
import csv
import gzip
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

import plait
import plait.nn
from plait.tables import RowwiseAdagrad, Storage, Table

COUNTS = 13
FEATURES = [f"C{number}" for number in range(1, 27)]
HEADER = ["LABEL", *(f"I{number}" for number in range(1, COUNTS + 1)), *FEATURES]
DIM = 16
MISSING = -1

# Where it is, and its fields.
Line = tuple[str, list[str]]


@dataclass
class Categories:
    """One id for each feature and example, in TorchRec's layout."""

    ids: Tensor  # [26, B]

    def keys(self) -> list[str]:
        return FEATURES

    def values(self) -> Tensor:
        return self.ids.reshape(-1)

    def lengths(self) -> Tensor:
        return torch.ones_like(self.values())

    def weights_or_none(self) -> None:
        return None


@dataclass
class Batch:
    """This rank's part of `size` examples."""

    size: int
    labels: Tensor
    counts: Tensor
    categories: Categories


def read_lines(paths: list[Path]) -> Iterator[Line]:
    for path in paths:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(
            path, "rt", encoding="utf-8-sig", errors="replace"
        ) as file:
            for number, text in enumerate(file, 1):
                fields = [field.strip() for field in next(csv.reader([text], delimiter="\t" if "\t" in text else ","))]
                if any(fields) and [field.upper() for field in fields] != HEADER:
                    yield f"{path}, line {number}", fields


def parse(where: str, fields: list[str]) -> tuple[float, list[float], list[int]]:
    try:
        if len(fields) != 1 + COUNTS + len(FEATURES) or fields[0] not in ("0", "1", "0.0", "1.0"):
            raise ValueError(
                f"expected a label of 0 or 1 and 39 features, got {fields[0][:20]!r} and {len(fields) - 1}"
            )
        counts = [math.log1p(max(float(field or 0), 0)) for field in fields[1 : 1 + COUNTS]]
        if not math.isfinite(sum(counts)):
            raise ValueError("a count is not finite")
        return (
            float(fields[0]),
            counts,
            [int(field, 16) % 2**63 if field else MISSING for field in fields[1 + COUNTS :]],
        )
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None


def batches(lines: Iterator[Line], size: int, rank: int, ranks: int) -> Iterator[Batch]:
    while chunk := list(islice(lines, size)):
        own = [parse(*line) for line in chunk[rank::ranks]]
        labels, counts, ids = ([example[part] for example in own] for part in range(3))
        categories = Categories(torch.tensor(ids, dtype=torch.long).view(-1, len(FEATURES)).T.contiguous())
        yield Batch(len(chunk), torch.tensor(labels), torch.tensor(counts).view(-1, COUNTS), categories)


def perceptron(*widths: int) -> torch.nn.Module:
    layers = [layer for pair in pairwise(widths) for layer in (torch.nn.Linear(*pair), torch.nn.ReLU())]
    return torch.nn.Sequential(*layers[:-1])


class ClickModel(torch.nn.Module):
    def __init__(self, tables: list[Table]) -> None:
        super().__init__()
        self.embeddings = plait.nn.EmbeddingBagCollection(tables, {name: name for name in FEATURES})
        self.bottom = perceptron(COUNTS, 64, DIM)
        self.pairs = torch.triu_indices(len(FEATURES) + 1, len(FEATURES) + 1, 1)
        self.top = perceptron((len(FEATURES) + 1) * DIM + self.pairs.shape[1], 128, 1)

    def forward(self, counts: Tensor, categories: Categories) -> Tensor:
        features = torch.cat([self.bottom(counts), self.embeddings(categories).values()], 1)
        vectors = features.unflatten(1, (-1, DIM))
        interactions = (vectors @ vectors.mT)[:, self.pairs[0], self.pairs[1]]
        logits: Tensor = self.top(torch.cat([features, interactions], 1))
        return logits.squeeze(1)


def train(options: argparse.Namespace, comm: plait.comm.Communicator) -> None:
    torch.manual_seed(0)
    storage = Storage(memory=options.memory, disk=options.out / "rows")
    rule = RowwiseAdagrad(options.lr)
    model = ClickModel(
        [Table(DIM, name=name, optimizer=rule, admit_after=2, storage=storage, comm=comm) for name in FEATURES]
    )
    optimizers = [torch.optim.Adam(model.parameters(), options.lr / 20), plait.nn.TableOptimizer(model)]
    schedules = [torch.optim.lr_scheduler.LinearLR(each, 1, 0.1, options.decay_steps) for each in optimizers]
    stateful: list[torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler] = [*optimizers, *schedules]

    checkpoint, step, examples = options.out / "checkpoint", 0, 0
    names = [path.name for path in options.files]
    if (checkpoint / "manifest.json").exists():
        step, examples, earlier, states = plait.nn.load(checkpoint, model)
        if names[: len(earlier)] != earlier:
            raise ValueError(f"{options.out} has trained on {earlier}; name those files first, or another --out")
        for each, state in zip(stateful, states, strict=True):
            each.load_state_dict(state)
    wrapped = torch.nn.parallel.DistributedDataParallel(model) if comm.size > 1 else model

    totals = torch.zeros(2, dtype=torch.float64)  # The loss and the examples since the last report.
    stream = batches(islice(read_lines(options.files), examples, None), options.batch_size, comm.rank, comm.size)
    for batch, coming in pairwise(chain(stream, [None])):
        assert batch is not None
        if coming:
            model.embeddings.prefetch(coming.categories)
        logits = wrapped(batch.counts, batch.categories)
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, batch.labels, reduction="sum")
        # Gradients are averaged over the ranks, whose parts of the batch may differ in size.
        (loss * comm.size / batch.size).backward()
        for each in stateful:
            each.step()
        for optimizer in optimizers:
            optimizer.zero_grad()
        step, examples = step + 1, examples + batch.size
        totals += torch.tensor([loss.item(), len(logits)])
        if step % options.save_every == 0 or not coming:
            extra = step, examples, names, [each.state_dict() for each in stateful]
            plait.nn.save(checkpoint, model, extra, incremental=step % (10 * options.save_every) != 0)
            comm.all_reduce(totals)
            if comm.rank == 0:
                rows = sum(map(len, model.embeddings.tables.values()))
                print(f"step {step} loss {totals[0] / totals[1]:.4f} rows {rows}", flush=True)
            totals.zero_()
    if comm.rank == 0:
        print(f"{examples} examples have been learned from", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="for the checkpoint, and the rows beyond the budget")
    parser.add_argument("--memory", default="1GiB", help="each rank's budget (default: %(default)s)")
    parser.add_argument("--batch-size", type=int, default=2048, help="of all ranks together (default: %(default)s)")
    parser.add_argument("--lr", type=float, default=0.02, help="of the tables (default: %(default)s)")
    parser.add_argument(
        "--decay-steps", type=int, default=20_000, help="until the rates are a tenth (default: %(default)s)"
    )
    parser.add_argument("--save-every", type=int, default=500, help="steps (default: %(default)s)")
    options = parser.parse_args()
    if min(options.batch_size, options.decay_steps, options.save_every) < 1:
        parser.error("--batch-size, --decay-steps and --save-every must be at least 1")
    if dist.is_torchelastic_launched():
        dist.init_process_group("plait")
    try:
        with plait.comm.from_torch() if dist.is_initialized() else plait.comm.init() as comm:
            train(options, comm)
    except (OSError, EOFError, ValueError, csv.Error, plait.Error) as error:
        sys.exit(f"click_model: {error}")
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


if __name__ == "__main__":
    main()
