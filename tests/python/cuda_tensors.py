"""CUDA tensors for tests: real ones on a GPU, and otherwise CPU tensors that claim to be on cuda:0.

The pretence lets the stand-in take tensors from modules and models. As CUDA does, it refuses to mix devices. It knows
nothing of streams, autocast, `torch.compile` or `from_pretrained`.
"""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from devices import CALLERS_STREAM, REAL_GPU, _relabel
from plait.ops import _operator

_BASE, _ATEN = torch._C.TensorBase, torch.ops.aten
_INDEXING = (_ATEN.index, _ATEN.index_put, _ATEN.index_put_, _ATEN._index_put_impl_)
_FACTORIES = ("empty", "zeros", "ones", "full", "arange", "tensor", "randn", "rand", "randint")
_FACTORIES_LIKE = ("as_tensor", "empty_like", "zeros_like", "ones_like", "full_like")
_NEW_METHODS = ("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor")


def _place_of(tensor):
    """It is "cpu", "cuda", or None for what PyTorch made for itself, on whichever device it needed."""
    return getattr(tensor.untyped_storage(), "place", "cpu")


def _placed(tensor, place):
    tensor.untyped_storage().place = place
    return tensor


class _FollowDevices(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        inputs = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
        places = {_place_of(x) for x in inputs}
        # Scalars, indices and the source of a copy may be on the CPU.
        bound = inputs[:1] if function.overloadpacket in _INDEXING else inputs
        if "cuda" in places and function.overloadpacket is not _ATEN.copy_:
            assert not any(_place_of(x) == "cpu" and x.dim() > 0 for x in bound), f"{function} mixes devices"
        on_cpu = any(_place_of(x) == "cpu" and (x.dim() > 0 or len(inputs) == 1) for x in inputs)
        result = function(*args, **kwargs or {})
        for out in filter(torch.is_tensor, tree_leaves(result)):
            if _place_of(out) is None or all(out.untyped_storage() is not x.untyped_storage() for x in inputs):
                _placed(out, "cuda" if "cuda" in places else "cpu" if on_cpu else None)
        return result


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, place):
        context.place = _place_of(tensor)
        return _placed(tensor.clone(), place)

    @staticmethod
    def backward(context, gradient):
        return _placed(gradient.clone(), context.place), None


def _to(tensor, *args, copy=False, **kwargs):
    device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
    converted = _BASE.to(tensor, dtype or tensor.dtype, copy=copy)
    return converted if device is None or device.type == _place_of(converted) else _Move.apply(converted, device.type)


def _on_any_device(factory, inherits):
    def make(*args, device=None, **kwargs):
        source = args[0] if inherits and torch.is_tensor(args[0]) else None
        place = torch.device(device).type if device is not None else "cpu" if source is None else _place_of(source)
        made = factory(*args, **kwargs)
        return _to(made, device) if made is source and device else _placed(made, place)

    return make


def _numpy(tensor, *, force=False):
    assert force or not tensor.is_cuda, "NumPy cannot read a CUDA tensor"
    return _BASE.numpy(tensor, force=force)


def _pretend_tensors(patch):
    for owner, names in ((torch, _FACTORIES), (torch, _FACTORIES_LIKE), (torch.Tensor, _NEW_METHODS)):
        for name in names:
            patch.setattr(owner, name, _on_any_device(getattr(owner, name), inherits=names is not _FACTORIES))
    members = {
        "to": _to,
        "cuda": lambda tensor, device=None: _to(tensor, "cuda"),
        "cpu": lambda tensor: _to(tensor, "cpu"),
        "numpy": _numpy,
        "is_cuda": property(lambda tensor: _place_of(tensor) != "cpu"),
        "is_cpu": property(lambda tensor: not tensor.is_cuda),
        "device": property(lambda tensor: torch.device("cuda:0" if tensor.is_cuda else "cpu")),
        "__dlpack_c_exchange_api__": None,
    }
    for name, member in members.items():
        patch.setattr(torch.Tensor, name, member, raising=False)
    share = torch._C._to_dlpack
    for owner, name in ((torch._C, "_to_dlpack"), (_operator, "to_dlpack")):
        patch.setattr(owner, name, lambda tensor: _relabel(share(tensor), 0 if tensor.is_cuda else None))


def _pretend_runtime(patch):
    stream, dice = SimpleNamespace(cuda_stream=CALLERS_STREAM), torch.Generator()
    answers = {"is_available": True, "is_initialized": True, "current_device": 0, "device_count": 1}
    answers |= {"current_stream": stream, "Stream": stream, "stream": nullcontext()}
    answers |= {"get_rng_state": dice.get_state(), "is_current_stream_capturing": False}
    for name, answer in (answers | dict.fromkeys(("init", "_sleep", "manual_seed_all", "set_rng_state"))).items():
        patch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    patch.setattr(torch.cuda, "default_generators", (dice,))
    patch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
    patch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda gpu: CALLERS_STREAM, raising=False)


@contextmanager
def cuda_tensors():
    """Within this, tensors and modules can be put on "cuda". It also decorates a test."""
    if REAL_GPU:
        yield
        return
    import torch._dynamo  # noqa: F401 - Optimizers import it on first use, and it must not see the pretence.

    with pytest.MonkeyPatch.context() as patch, _FollowDevices():
        _pretend_tensors(patch)
        _pretend_runtime(patch)
        yield
