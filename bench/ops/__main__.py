"""Times Plait's operators beside the best of eager and compiled PyTorch, and prints a Markdown table."""

from bench.ops import attention, experts, tiny
from bench.ops.program import run_works

if __name__ == "__main__":
    groups = [attention.causal, attention.dropout, attention.packed, attention.paged, experts.moe, experts.copies]
    run_works("ops", __doc__, [*groups, tiny.tiny], repeats=7)
