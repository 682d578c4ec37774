"""Running a test on the CPU and on "cuda": a real GPU if there is one, and otherwise the stand-in for the host."""

import ctypes
import functools
import os
from pathlib import Path

import pytest
import torch

import plait
from plait import _native

BUILT_MODULE = Path(plait.__file__).with_name("libplait_cuda.so")
STAND_IN = Path(__file__).parents[2] / "build/dev/tests/cpp/stand_in/libplait_stand_in.so"
REAL_GPU = BUILT_MODULE.exists() and torch.cuda.is_available()
# The stand-in is slow, as is a GPU under compute-sanitizer, so those take a sample of the longer tests.
EVERYTHING = "GPU_SAMPLE" not in os.environ if REAL_GPU else "STAND_IN_EVERYTHING" in os.environ
CALLERS_STREAM = 0xC0DE
_DLPACK_CUDA = 2

needs_real_gpu = pytest.mark.skipif(not REAL_GPU, reason="there is no GPU")
needs_float8 = pytest.mark.skipif(torch.__version__ < "2.10", reason="this PyTorch cannot share float8 tensors")
needs_stand_in = pytest.mark.skipif(REAL_GPU, reason="the stand-in is not in use")


def on_both(name=None, values=(), *, sample=None):
    """Parametrise a test by `device`, which then runs its models and operators, and by `name`, if given.

    The stand-in takes only the `sample` first values, or with no values and `sample=0`, nothing.
    """
    rows = [(value,) if "," not in name else value for value in values] if name else [()]
    cases = [("cpu", *row) for row in rows] + [("cuda", *row) for row in rows[: None if EVERYTHING else sample]]
    names = ["device", *(name.split(",") if name else ())]
    parametrize = pytest.mark.parametrize(names, cases, indirect=["device"], ids=name_of)
    return lambda test: pytest.mark.usefixtures("device")(parametrize(test))


def name_of(value):
    """A test's id."""
    if isinstance(value, dict):
        return ",".join(f"{key}={name_of(part)}" for key, part in value.items())
    if type(value).__str__ is object.__str__ and type(value).__repr__ is object.__repr__:
        return type(value).__name__  # Its address would differ between workers.
    return "absent" if value is ... else str(value)


def move_to_gpu(monkeypatch):
    """Have generators and operators use the GPU, though tests keep their tensors on the CPU."""
    # By default each generator may take half of a real GPU, and tests run side by side.
    memory = {"kv_memory": "256MiB"} if REAL_GPU else {}
    monkeypatch.setattr(plait, "Generator", functools.partial(plait.Generator, device="cuda", **memory))
    for name, kernel in [*vars(_native.ops).items()]:
        if "stream_on" in (kernel.__doc__ or "") and name != "quantize":
            monkeypatch.setattr(_native.ops, name, on_gpu(kernel))


# Lists of lengths and the like may be in either place, so some stay.
_LEFT_ON_HOST = {"cu_seqlens_k", "q_lens", "q_begin", "kv_begin", "diag", "prefix_lens", "q_start", "kv_start", "seed"}


def on_gpu(kernel, gpu_of=lambda name: None if name in _LEFT_ON_HOST else 0):
    """A native operator that first moves its arguments."""

    def run(arguments, to_dlpack, threads, stream_on):
        copies, gpus = {}, {}

        def moved(name, value):
            if not isinstance(value, torch.Tensor) or gpu_of(name) is None:
                return value
            if not REAL_GPU:
                gpus[id(alias := value.detach().as_subclass(_InCapsule))] = gpu_of(name)
                return alias
            host = value.untyped_storage()
            _, copy = copies.setdefault(host.data_ptr(), (host, host.cuda()))
            return value.new_empty(0, device="cuda").set_(copy, value.storage_offset(), value.shape, value.stride())

        def move_all(call):
            return {name: moved(name, value) for name, value in call.items()}

        calls = [*map(move_all, arguments)] if isinstance(arguments, list) else move_all(arguments)
        if REAL_GPU:
            result = kernel(calls, to_dlpack, threads, stream_on)
        else:
            result = kernel(
                calls, lambda x: _relabel(to_dlpack(x), gpus.get(id(x))), threads, lambda gpu: CALLERS_STREAM + gpu
            )
        for host, copy in copies.values():
            host.copy_(copy)
        return result

    return run


class _InCapsule(torch.Tensor):
    """A tensor that can be shared only as a capsule, in which its device can be changed."""

    __dlpack_c_exchange_api__ = None


def _relabel(capsule, gpu):
    """Make DLPack say that a tensor is on a GPU. On a caller's stream, the stand-in can reach it where it is."""
    if gpu is not None:
        open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        tensor = open_capsule(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        (ctypes.c_int32 * 2).from_address(tensor + 8)[:] = _DLPACK_CUDA, gpu
    return capsule


class Tally(ctypes.Structure):
    """What the stand-in has seen."""

    _names = ("graph_launches", "bytes_to_host", "last_stream", "last_gpu", "spoilt_captures")
    _fields_ = [(name, ctypes.c_int64) for name in _names]

    @classmethod
    def live(cls):
        return cls.in_dll(ctypes.CDLL(STAND_IN), "stand_in_tally")
