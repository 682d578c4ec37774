"""How PyTorch reaches a kernel: directly without gradients, through an `autograd.Function` with them, and as a
`torch.library` operator while compiling. The first two cost a few microseconds less."""

import reprlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from plait import _native

Arguments = dict[str, Any]
Tensors = dict[str, Tensor]
Indices = Tensor | Sequence[int] | int

_LIBRARY = torch.library.Library("plait", "DEF")
# Lengths and indices pass through the host, which a replayed CUDA graph would skip.
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe)


def launch(name: str, arguments: Arguments | list[Arguments]) -> Any:
    """Run a kernel on its arguments, among which are its outputs."""
    return getattr(_native.ops, name)(arguments, _share, torch.get_num_threads(), _stream_on)


def _stream_on(gpu: int) -> int:
    # `torch.cuda.current_stream` builds an object, which takes as long as a launch.
    return torch._C._cuda_getCurrentRawStream(gpu)


def _share(tensor: Tensor) -> Any:
    # A view such as `z.conj().imag` has its sign in a flag, which DLPack drops.
    return to_dlpack(tensor.resolve_neg() if tensor.is_neg() else tensor)


def _device_type(tensor: object) -> str:
    return "cuda" if getattr(tensor, "is_cuda", False) else "cpu"


def is_recording() -> bool:
    """Whether PyTorch is making a graph, in which only registered operators appear."""
    return torch.compiler.is_compiling() or torch._C._is_tracing()


def is_unwatched(*tensors: Tensor | None) -> bool:
    """Whether a kernel may simply run on these: they are plain tensors, and no graph or gradient is wanted."""
    for tensor in tensors:
        if tensor is not None and (type(tensor) is not Tensor or tensor.requires_grad):
            return False
    return not is_recording()


def as_indices(name: str, indices: Indices | None) -> Tensor | None:
    """Numbers as a tensor."""
    if indices is None or isinstance(indices, Tensor):
        return indices
    try:
        tensor = torch.tensor(indices, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must be a tensor or signed 64-bit integers, got {reprlib.repr(indices)}") from error
    return tensor if tensor.numel() else tensor.long()


class Kernel:
    """A native function as `torch.ops.plait.<name>`, which returns a list: the outputs that `allocate` makes room for.

    `parameters` are in PyTorch's schema language. A kernel that needs more than a launch has its own `run`.
    """

    def __init__(
        self,
        name: str,
        parameters: str,
        allocate: Callable[[Arguments], Tensors],
        run: Callable[[str, Arguments], Any] = launch,
    ) -> None:
        self.name, self.allocate, self._run = name, allocate, run
        _LIBRARY.define(f"{name}({parameters}) -> Tensor[]", tags=_TAGS)
        self.registered = getattr(torch.ops.plait, name).default
        schema = self.registered._schema.arguments
        self.defaults = {each.name: each.default_value for each in schema}
        self.tensor_names = frozenset(each.name for each in schema if "Tensor" in str(each.type))
        self._required = [each.name for each in schema if str(each.type) == "Tensor"]
        _LIBRARY.impl(name, lambda *values: self.direct(self.by_name(values)), "CompositeExplicitAutograd")
        torch.library.register_fake(
            self.registered, lambda *values: [*allocate(self.by_name(values)).values()], lib=_LIBRARY
        )

    def by_name(self, values: Sequence[Any]) -> Arguments:
        """Positional arguments, less those that are None."""
        return {name: value for name, value in zip(self.defaults, values, strict=False) if value is not None}

    def direct(self, arguments: Arguments) -> list[Tensor]:
        """Run it, unseen by PyTorch."""
        for name in self._required:
            if not isinstance(arguments.get(name), Tensor):
                raise TypeError(f"{self.name}: {name} must be a tensor, got {type(arguments.get(name)).__name__}")
        outputs = self.allocate(arguments)
        self._run(self.name, arguments | outputs)
        return [*outputs.values()]


class Gradients:
    """How an operator is differentiated, by the kernel `<name>_backward`. Each argument is a list of names.

    That kernel takes the operator's arguments, the outputs in `saved`, and `d<output>` for each of `outputs`.
    It writes `d<input>` for the wanted `inputs`: for some `always`, for all that go `together` or none, and in f32 for
    those `summed` over a broadcast. An input that is `added` to the first output needs no kernel.
    """

    def __init__(
        self,
        inputs: str,
        *,
        outputs: str = "out",
        saved: str = "",
        always: str = "",
        together: str = "",
        summed: str = "",
        added: str = "",
        run: Callable[[str, Arguments], Any] = launch,
    ) -> None:
        self.inputs, self.outputs, self.saved, self.added = (names.split() for names in (inputs, outputs, saved, added))
        self._always, self._together, self._summed, self.run = always.split(), together.split(), summed.split(), run

    def to_compute(self, wanted: list[str]) -> list[str]:
        """The inputs whose gradients the kernel has to write."""
        companions = self._always + ([] if set(self._together).isdisjoint(wanted) else self._together)
        return [name for name in self.inputs if name in wanted or name in companions]

    def allocate(self, arguments: Arguments) -> Tensors:
        """Room for them."""
        return {
            f"d{name}": torch.empty_like(arguments[name], dtype=torch.float32 if name in self._summed else None)
            for name in arguments["wanted"].split()
        }


class Operator(Kernel):
    """A kernel with its gradients. Under autocast, the arguments in `narrowed` are converted as a matmul's are."""

    def __init__(
        self,
        name: str,
        parameters: str,
        allocate: Callable[[Arguments], Tensors],
        *,
        gradients: Gradients | None = None,
        narrowed: str = "",
        run: Callable[[str, Arguments], Any] = launch,
    ) -> None:
        super().__init__(name, parameters, allocate, run)
        self._narrowed, self._gradients = narrowed.split(), gradients or Gradients("")
        if gradients:
            extra = [*gradients.saved, *(f"d{output}" for output in gradients.outputs)]
            self._backward = Kernel(
                f"{name}_backward",
                ", ".join([parameters, *(f"Tensor? {each}=None" for each in extra), "str wanted=''"]),
                gradients.allocate,
                gradients.run,
            )
        torch.library.register_autograd(
            self.registered, self._registered_backward, setup_context=self._registered_save, lib=_LIBRARY
        )

    def __call__(self, arguments: Arguments) -> Sequence[Tensor]:
        arguments = {name: value for name, value in arguments.items() if value is not None}
        if self._narrowed and torch.is_autocast_enabled(device := _device_type(arguments.get(self._narrowed[0]))):
            for name in self._narrowed:
                if isinstance(value := arguments.get(name), Tensor) and value.is_floating_point():
                    arguments[name] = value.to(torch.get_autocast_dtype(device))
        if is_recording():
            return self.registered(**arguments)  # type: ignore[no-any-return]
        if torch.is_grad_enabled():
            tracked = [name for name, value in arguments.items() if isinstance(value, Tensor) and value.requires_grad]
            if tracked:
                return _Tracked.apply(self, arguments, tracked, *(arguments[name] for name in tracked))  # type: ignore[no-any-return]
        return self.direct(arguments)

    def save(self, context: Any, arguments: Arguments, outputs: Sequence[Tensor]) -> None:
        """Keep what `differentiate` needs. Tensors go through PyTorch, which notices if they change."""
        tensors = {name: value for name, value in arguments.items() if name in self.tensor_names}
        context.settings = {name: value for name, value in arguments.items() if name not in tensors}
        tensors |= {
            name: output
            for name, output in zip(self._gradients.outputs, outputs, strict=False)
            if name in self._gradients.saved
        }
        tensors = {name: tensor for name, tensor in tensors.items() if name not in self._gradients.added}
        context.names = [*tensors]
        context.save_for_backward(*tensors.values())

    def differentiate(
        self, context: Any, douts: Sequence[Tensor], wanted: list[str], *, registered: bool
    ) -> list[Tensor]:
        """The gradient of each wanted input."""
        gradients = self._gradients
        if refused := [name for name in wanted if name not in gradients.inputs + gradients.added]:
            raise _native.Error(f"{self.name} has no gradient for {refused[0]}; detach it")
        computed = gradients.to_compute(wanted)
        arguments = context.settings | dict(zip(context.names, context.saved_tensors, strict=True))
        arguments |= {f"d{name}": dout for name, dout in zip(gradients.outputs, douts, strict=False)}
        arguments["wanted"] = " ".join(computed)
        by_name = {}
        if computed:
            found = self._backward.registered(**arguments) if registered else self._backward.direct(arguments)
            by_name = dict(zip(computed, found, strict=True))
        return [by_name.get(name, douts[0]) for name in wanted]

    def _registered_save(self, ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        self.save(ctx, self.by_name(inputs), output)

    def _registered_backward(self, context: Any, douts: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
        needed = dict(zip(self.defaults, context.needs_input_grad, strict=False))
        wanted = [name for name in needed if needed[name]]
        found = dict(zip(wanted, self.differentiate(context, douts, wanted, registered=True), strict=True))
        return tuple(found.get(name) for name in needed)


class _Tracked(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, operator: Operator, arguments: Arguments, tracked: list[str], *_: Tensor
    ) -> tuple[Tensor, ...]:
        outputs = operator.direct(arguments)
        ctx.operator, ctx.tracked = operator, tracked
        operator.save(ctx, arguments, outputs)
        return (*outputs,)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *douts: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *ctx.operator.differentiate(ctx, douts, ctx.tracked, registered=False)
