"""Times HSTU and the jagged operators beside PyTorch and FBGEMM, and prints a Markdown table."""

from bench.ops.program import run_works
from bench.rec import attention, epoch, jagged

if __name__ == "__main__":
    chosen = run_works("rec", __doc__, [attention.attention, epoch.epoch, jagged.jagged], repeats=5)
    for tokens in (2048, 8192) if "attention" in chosen else ():
        print(
            f"\nHSTU attention's memory for one sequence of {tokens:,}: {attention.extra_memory(tokens) / 1e6:.0f} MB"
        )
