"""MoE dispatch and combine."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Generic, Literal, NamedTuple, TypeVar, overload

from plait import _native
from plait._closing import close_when_dropped
from plait.comm import Communicator
from plait.comm._arrays import Array, DType, is_tensor, short_name, threads_for, to_dlpack, view_bytes
from plait.comm._failing import failing_together

_T = TypeVar("_T")
Quant = Literal["int8", "int8_static", "mxfp8", "mxfp8_e5m2", "mxfp8_e4m3"]


class QuantizedRows(NamedTuple):
    """What NumPy's users get in place of `plait.ops.Quantized`. MXFP8's parts are bytes."""

    values: Array
    scale: Array


def _bytes_beside(tensor: Array, size: int) -> Array:
    if not is_tensor(tensor):
        raise TypeError(f"an exchange on a GPU takes PyTorch's tensors, got {type(tensor).__name__}")
    import torch

    return tensor.new_empty(size, dtype=torch.uint8)


class Received:
    """A row for each pair (token, k) that came here, by local expert, source rank, token and k. They stay valid.

    All but `rows` is on the CPU, whatever the exchange's device.
    """

    def __init__(
        self, native: _native.Received, tokens: int, on_gpu: list[Array], *, as_tensors: bool, quantized: bool
    ) -> None:
        self._native, self._tokens, self._as_tensors, self._quantized = native, tokens, as_tensors, quantized
        self._on_gpu = dict(zip(("rows", "scales"), on_gpu, strict=False))

    @cached_property
    def rows(self) -> Array:
        """`[A, hidden]`, or if quantised, those values and their scales."""
        if not self._quantized:
            return self._part("rows")
        if not self._as_tensors:
            return QuantizedRows(self._part("rows"), self._part("scales"))
        from plait.ops import Quantized

        return Quantized(self._part("rows"), self._part("scales"))

    @cached_property
    def counts(self) -> Array:
        """The rows of each local expert, in int64."""
        return self._part("counts", copy=True)

    @cached_property
    def ends(self) -> Array:
        """`[local experts, ranks]`: where the rows of each expert and source end. The last column is each expert's."""
        return self._part("ends", copy=True)

    @cached_property
    def origin(self) -> Array:
        """`[A, 3]`: each row's source rank, token and k."""
        return self._part("origin")

    def _part(self, name: str, *, copy: bool = False) -> Array:
        """`combine` relies on the counts, so callers get copies."""
        memory, shape, dtype = self._native.part(name)
        is_fp8 = dtype.startswith("e")
        dtype = "uint8" if is_fp8 and not self._as_tensors else dtype
        return view_bytes(
            memory.copy() if copy else self._on_gpu.get(name, memory), shape, dtype, as_tensor=self._as_tensors
        )


class Pending(Generic[_T]):
    """What has been sent. Leave its arrays alone until `wait`, which must come before the next of its kind."""

    def __init__(self, receive: Callable[[], _T]) -> None:
        self._receive = receive

    @cached_property
    def _result(self) -> _T:
        return self._receive()

    def wait(self) -> _T:
        """Receive."""
        return self._result


class ExpertExchange:
    """Sends tokens to experts on other ranks, and their results back. All ranks make one together, alike.

    With N ranks, rank r has the experts from `r * num_experts / N`. `smooth`, f32 `[num_experts, hidden]`, multiplies
    rows before int8 quantisation. A bad argument makes every rank raise, and later calls are refused.

    On a GPU, such as `device="cuda:1"`, it takes PyTorch's tensors, and works on the current stream.
    """

    def __init__(
        self,
        comm: Communicator,
        *,
        num_experts: int,
        hidden: int,
        top_k: int,
        max_tokens: int,
        dtype: DType = "bf16",
        quant: Quant | None = None,
        smooth: Array = None,
        device: object = "cpu",
    ) -> None:
        with failing_together(comm):
            self._hidden, self._dtype, self._quantized = hidden, short_name(dtype), quant is not None
            sizes = {"num_experts": num_experts, "hidden": hidden, "top_k": top_k, "max_tokens": max_tokens}
            kinds = {"dtype": self._dtype, "quant": "mxfp8_e5m2" if quant == "mxfp8" else quant, "device": str(device)}
            kinds["smooth"] = smooth.cpu() if getattr(smooth, "is_cuda", False) else smooth
            self._on_gpu = kinds["device"] != "cpu"
            self._native = _native.Exchange(comm._native, sizes | kinds, to_dlpack)
        close_when_dropped(self, self._native.close)

    @overload
    def dispatch(
        self, x: Array, expert_ids: Array, *, mask: Array = None, async_op: Literal[False] = False
    ) -> Received: ...
    @overload
    def dispatch(
        self, x: Array, expert_ids: Array, *, mask: Array = None, async_op: Literal[True]
    ) -> Pending[Received]: ...
    def dispatch(self, x: Array, expert_ids: Array, *, mask: Array = None, async_op: bool = False) -> Any:
        """Send each token of `x [B, hidden]` to its `expert_ids [B, top_k]`.

        An id of -1 is not sent, nor is one that a `mask` of `[B]` or `[B, top_k]` makes false.
        """
        threads = threads_for(x)
        on_gpu: list[Array] = []

        def allocate(size: int) -> int:
            on_gpu.append(_bytes_beside(x, size))
            return int(on_gpu[-1].data_ptr())

        arguments = {"x": x, "expert_ids": expert_ids, "mask": mask}
        self._send(lambda: self._native.send_dispatch(arguments, to_dlpack, threads, allocate))

        def receive() -> Received:
            native = self._native.receive_dispatch(threads)
            return Received(native, x.shape[0], on_gpu, as_tensors=is_tensor(x), quantized=self._quantized)

        return Pending(receive) if async_op else receive()

    def combine(
        self,
        expert_out: Array,
        received: Received,
        weights: Array = None,
        *,
        shared: Array = None,
        async_op: bool = False,
    ) -> Array:
        """For each token, `shared` plus the weighted sum of its experts' outputs: in f32, by ascending k, rounded once.

        `expert_out [A, hidden]` is in the order of `received.rows`.
        """
        threads = threads_for(expert_out)

        def send() -> Array:
            if not isinstance(received, Received):
                raise TypeError(f"combine: received must be what dispatch gave, got {type(received).__name__}")
            size = received._tokens * self._hidden * _native.element_bytes(self._dtype)
            memory = _bytes_beside(expert_out, size) if self._on_gpu else self._native.allocate(size)
            out = view_bytes(memory, [received._tokens, self._hidden], self._dtype, as_tensor=is_tensor(expert_out))
            arguments = {"expert_out": expert_out, "out": out, "weights": weights, "shared": shared}
            self._native.send_combine(received._native, arguments, to_dlpack, threads)
            return out

        out = self._send(send)

        def receive() -> Array:
            self._native.receive_combine(threads)
            return out

        return Pending(receive) if async_op else receive()

    def _send(self, send: Callable[[], _T]) -> _T:
        try:
            return send()
        except (TypeError, ValueError) as error:
            self._native.abort(str(error))
            raise
