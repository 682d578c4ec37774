"""Fine-tunes distilgpt2 on Python's help topics twice, with Plait's attention and with the stock one, and prints both
loss curves. Dropout is off so that the two can be compared: each would draw its own masks."""

import argparse
import time
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import plait.transformers  # noqa: F401 - this is what makes "plait" an implementation

MODEL = "distilbert/distilgpt2"


def train(implementation: str, batches: torch.Tensor) -> tuple[list[float], float]:
    """Each step's loss, and the seconds that all took."""
    model: Any = AutoModelForCausalLM.from_pretrained(
        MODEL, attn_implementation=implementation, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0
    )
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=5e-5)
    losses, started = [], time.perf_counter()
    for ids in batches:
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("steps", 20), ("batch", 1), ("length", 512)):
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    options = parser.parse_args()
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
    ids = torch.tensor(tokenizer("\n".join(topics.values()), verbose=False).input_ids)
    windows = ids.unfold(0, options.length, 1)
    batches = windows[
        torch.randint(len(windows), (options.steps, options.batch), generator=torch.Generator().manual_seed(0))
    ]

    (ours, our_seconds), (stock, stock_seconds) = train("plait", batches), train("sdpa", batches)
    print("step    plait    stock")
    for step, losses in enumerate(zip(ours, stock, strict=True), 1):
        print(f"{step:4} {losses[0]:8.4f} {losses[1]:8.4f}")
    print(f"time {our_seconds:7.1f}s {stock_seconds:7.1f}s")


if __name__ == "__main__":
    main()
