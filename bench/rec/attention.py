"""HSTU's attention on mixed lengths, forward and backward."""

import subprocess
import sys
from collections.abc import Iterator

import torch
from torch import Tensor

from bench.ops.work import Side, Work, compiled, with_backward
from bench.rec import padded
from plait import ops

BATCH, LONGEST, HEADS, DIM = 8, 2048, 4, 64


def work(relative: bool) -> Work:
    lengths = torch.linspace(LONGEST / BATCH, LONGEST, BATCH).long() - torch.randint(100, (BATCH,))
    offsets, live = ops.asynchronous_complete_cumsum(lengths), torch.arange(int(lengths.max())) < lengths[:, None]
    jagged = [(0.3 * torch.randn(int(offsets[-1]), HEADS, DIM)).requires_grad_() for _ in "qkv"]
    biases = [torch.randn(size, requires_grad=True) for size in (2 * LONGEST - 1, 129)] if relative else []
    times, dout = torch.randint(10**4, live.shape).cumsum(1), torch.randn(jagged[0].shape)

    def pad(x: Tensor) -> Tensor:
        dense = ops.jagged_to_padded_dense(x.detach().flatten(1), [offsets], [live.shape[1]])
        return dense.view(*live.shape, HEADS, DIM).transpose(1, 2).contiguous()

    dense, own_times = [pad(x).requires_grad_() for x in jagged], times[live]

    def ours() -> Tensor:
        if not relative:
            return ops.hstu_attention(*jagged, cu_seqlens_q=offsets, max_seq_len=LONGEST)
        return ops.hstu_attention(
            *jagged,
            cu_seqlens_q=offsets,
            max_seq_len=LONGEST,
            position_bias=biases[0],
            time_bias=biases[1],
            q_times=own_times,
        )

    def theirs(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        bias = padded.relative_bias(biases[0], biases[1], padded.time_buckets(times)) if relative else None
        return padded.attend(q, k, v, LONGEST, bias)

    forwards: dict[str, Side] = {"eager": lambda: theirs(*dense), "compiled": compiled(theirs, *dense)}
    peers = {name: with_backward(forward, dense + biases, pad(dout)) for name, forward in forwards.items()}
    plait = with_backward(ours, jagged + biases, dout)

    def unpadded() -> tuple[Tensor, ...]:
        return tuple(x.transpose(1, 2)[live] if x.ndim == 4 else x for x in peers["eager"]())

    title = f"HSTU attention and its gradients{', with relative biases' if relative else ''}"
    return Work(title, plait, peers, ratio=5, check=(plait, unpadded))


def attention() -> Iterator[Work]:
    yield work(relative=False)
    yield work(relative=True)


def extra_memory(tokens: int) -> int:
    """The bytes that one sequence takes with both biases, inputs and gradients included, in a new process."""
    program = f"""
import re, torch
from plait import ops
def peak(tokens):
    q, k, v = (torch.randn(1, tokens, {HEADS}, {DIM}, requires_grad=True) for _ in "qkv")
    biases = dict(position_bias=torch.randn(2 * tokens - 1), time_bias=torch.randn(129, requires_grad=True))
    ops.hstu_attention(q, k, v, max_seq_len=tokens, q_times=torch.arange(tokens)[None], **biases).sum().backward()
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
before = peak(64)
print(peak({tokens}) - before)
"""
    return int(subprocess.check_output([sys.executable, "-c", program]))
