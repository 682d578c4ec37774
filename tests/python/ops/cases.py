"""Seeded random arguments, and comparing an operator and its gradients with its definition."""

import random

import torch

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


class Dice(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        torch.manual_seed(seed)
        self.dtype = DTYPES[seed % 3]

    def maybe(self, chance=0.5):
        return self.random() < chance

    def size(self, most, least=0):
        """Often next to the edge of a vector, a tile or a span."""
        edges = [edge + step for edge in (1, 12, 16, 32, 64, 96, 256, 288, 512) for step in (-1, 0, 1)]
        return self.choice([each for each in edges if least <= each <= most] + [self.randint(least, most)] * 12)

    def tensor(self, *shape, dtype=None, deviation=1.0):
        return self.lay_out((deviation * torch.randn(shape)).to(dtype or self.dtype))

    def lay_out(self, tensor):
        """The same values, often with their axes in another order or with gaps."""
        if self.maybe(0.4):
            return tensor
        order = self.sample(range(tensor.dim()), tensor.dim())
        if self.maybe(0.6) and tensor.dim() > 2:
            order.sort(key=lambda axis: axis == tensor.dim() - 1)
        step = 2 if self.maybe(0.2) else 1
        shape = [tensor.shape[axis] for axis in order]
        memory = torch.full(
            [*shape[:-1], shape[-1] * step + 3], torch.nan if tensor.is_floating_point() else 1, dtype=tensor.dtype
        )
        view = memory[..., 1 : 1 + shape[-1] * step : step].permute([order.index(axis) for axis in range(tensor.dim())])
        return view.copy_(tensor)

    def indices(self, values):
        return self.lay_out(torch.as_tensor(values).to(self.choice([torch.int32, torch.int64])))

    def counts(self, groups, most):
        return [0 if self.maybe(0.2) else self.size(most) for _ in range(groups)]


def run(function, arguments, differentiated, dtype=None, threads=1):
    """Its float outputs, and then the gradients of a fixed random sum of them."""
    arguments = dict(arguments)
    for name in differentiated:
        arguments[name] = arguments[name].detach().to(dtype or arguments[name].dtype).requires_grad_()
    torch.set_num_threads(threads)
    try:
        outputs = function(**arguments)
        outputs = [*outputs] if isinstance(outputs, tuple) else [outputs]
        dice = torch.Generator().manual_seed(0)
        douts = [torch.randn(out.shape, generator=dice).bfloat16().to(out.dtype) for out in outputs]
        inputs = [arguments[name] for name in differentiated]
        if inputs and outputs[0].requires_grad:
            outputs += torch.autograd.grad(outputs, inputs, douts, materialize_grads=True)
        else:
            outputs += map(torch.zeros_like, inputs)
    finally:
        torch.set_num_threads(1)
    return [out.detach() for out in outputs]


def error(found, expected):
    """The norm of the difference, which must be infinite in the same places."""
    assert found.shape == expected.shape
    assert torch.equal(found.isinf(), expected.isinf())
    return (found.double() - expected).masked_fill(expected.isinf(), 0).norm().item()


def assert_follows(function, definition, arguments, differentiated, thread_counts=(2, 7)):
    """Values and gradients are as far from float64's as PyTorch's are, at most twice over. Threads change no bit.

    An error of a few numbers says little, so the rounding of one is always allowed. In f32, where the order of a sum
    shows, so is one part in 100,000.
    """
    dtype = arguments[differentiated[0]].dtype
    found, narrow = (run(each, arguments, differentiated) for each in (function, definition))
    exact = run(definition, arguments, differentiated, torch.float64)
    names = [*(f"output {i}" for i in range(len(found) - len(differentiated))), *differentiated]
    for name, ours, theirs, expected in zip(names, found, narrow, exact, strict=True):
        finite = torch.cat([expected[expected.isfinite()], torch.ones(1)])
        rounding = 1e-5 * finite.norm() if dtype == torch.float32 else torch.finfo(dtype).eps * finite.abs().max()
        assert error(ours, expected) <= 2 * error(theirs, expected) + rounding.item(), name
    for threads in thread_counts:
        for name, ours, again in zip(
            names, found, run(function, arguments, differentiated, threads=threads), strict=True
        ):
            assert torch.equal(ours, again), f"{name} on {threads} threads"
