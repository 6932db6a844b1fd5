"""A pretend GPU. Its tensors live on the CPU, say that they are on `cuda:0`, and obey its rules.

It finds mixed devices and what autocast breaks. It says nothing of CUDA's kernels or their speed.
"""

import re
from contextlib import contextmanager

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
PRODUCTS = re.compile(r"(__)?r?(matmul|linear|einsum|cov|mv|b?mm|addmm|b?addbmm)_*")
_TAKE_CPU_SCALARS = re.compile(
    r"(__[ri]?)?(add|sub|mul|div|truediv|pow|eq|ne|lt|le|gt|ge|where|fill|masked_fill)_*"
)
_IN_PLACE = re.compile(r"[a-z_]+[a-z]_|__i(add|sub|mul|truediv|or|and)__")
_ANY_DEVICES = {"copy_", "_parse_to", "_has_compatible_shallow_copy_type"}


def on_gpu(tensor):
    """The mark is on the storage, so that views and `.data` have it too."""
    return torch._C._has_storage(tensor) and hasattr(tensor.untyped_storage(), "on_gpu")


def tensors_in(nested):
    if isinstance(nested, Tensor):
        return [nested]
    if isinstance(nested, list | tuple):
        return [tensor for part in nested for tensor in tensors_in(part)]
    return []


def _marked(result):
    for tensor in tensors_in(result):
        tensor.untyped_storage().on_gpu = True
    return result


class PretendGpu(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, dict(kwargs or {})
        if name == "__get__":
            return _attribute(func, *args)
        if name in ("to", "cpu", "cuda", "type_as"):
            return _move(name, *args, **kwargs)
        if name in _ANY_DEVICES or (name == "__set__" and func.__self__.__name__ == "data"):
            return func(*args, **kwargs)
        if func is torch.autograd.grad:
            pairs = zip(tensors_in(args[1]), func(*args, **kwargs), strict=True)
            return tuple(_marked(g.clone()) if on_gpu(x) else g for x, g in pairs)

        tensors = tensors_in([args, list(kwargs.values())])
        if name in ("tensor", "as_tensor") and not isinstance(args[0], Tensor):
            tensors = []
        to_gpu = any(map(on_gpu, tensors))
        if to_gpu:
            _check(name, args, tensors)
        if kwargs.get("device") is not None:
            to_gpu = torch.device(kwargs["device"]).type == "cuda"
            if name == "as_tensor":
                return _move("to", func(*args), **kwargs)
            if to_gpu:
                kwargs["device"] = CPU
        if to_gpu and kwargs.get("generator") is not None:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        result = func(*args, **kwargs)
        return _marked(result) if to_gpu else result


def _attribute(getter, tensor, *_):
    answers = {"device": GPU, "is_cuda": True, "is_cpu": False}
    if not on_gpu(tensor):
        return getter(tensor)
    name = getattr(getter.__self__, "__name__", "")
    return answers[name] if name in answers else _marked(getter(tensor))


def _move(name, tensor, *args, copy=False, **kwargs):
    args = (name,) if name in ("cpu", "cuda") else args
    device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
    if args and isinstance(args[0], Tensor) and on_gpu(args[0]):
        device = GPU
    to_gpu = on_gpu(tensor) if device is None else device.type == "cuda"
    copy = copy or to_gpu != on_gpu(tensor)
    moved = tensor.to(CPU if to_gpu else device, dtype, copy=copy, memory_format=layout)
    return _marked(moved) if to_gpu else moved


def _check(name, args, tensors):
    """Raise what CUDA would, for a call with some tensor on the GPU."""
    if name in ("numpy", "__array__"):
        raise TypeError("can't convert cuda:0 device type tensor to numpy")
    if PRODUCTS.fullmatch(name) and not all(t.is_floating_point() for t in tensors):
        raise RuntimeError(f"{name} is not implemented for integers on cuda")
    on_cpu = [tensor for tensor in tensors if not on_gpu(tensor)]
    if name in ("__getitem__", "__setitem__"):
        refused = _mixed_indexing(*args)
    elif _IN_PLACE.fullmatch(name) and not on_gpu(tensors[0]):
        refused = True
    else:
        refused = any(t.ndim or not _TAKE_CPU_SCALARS.fullmatch(name) for t in on_cpu)
    if refused:
        raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")


def _mixed_indexing(tensor, index, value=None):
    """Indices may be on the CPU. Writing to a slice is a copy, which may cross devices."""
    if not on_gpu(tensor) and any(map(on_gpu, tensors_in(index))):
        return True
    parts = index if isinstance(index, tuple) else [index]
    sliced = all(part is None or part is ... or isinstance(part, int | slice) for part in parts)
    crosses = isinstance(value, Tensor) and value.ndim and on_gpu(value) != on_gpu(tensor)
    return bool(crosses and not sliced)


@contextmanager
def pretend_gpu(mode=None):
    """A machine with one GPU that has bfloat16. The CPU's autocast stands in for CUDA's."""
    mode = mode or PretendGpu()
    start_autocast = torch.autocast.__init__
    backward = torch.autograd.function.BackwardCFunction.apply

    def autocast(self, device_type, *args, **kwargs):
        start_autocast(self, "cpu", *args, **kwargs)

    def own_backward(context, *grads):
        # Autograd's engine runs outside the mode, but a backward pass in Python is ours to check.
        if any(map(on_gpu, context.saved_tensors)):
            grads = [_marked(grad.clone()) for grad in grads]
        with mode:
            return backward(context, *grads)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "device_count", lambda: 1)
        patch.setattr(torch.cuda, "set_device", lambda _: None)
        patch.setattr(torch.cuda, "get_device_name", lambda _: "Pretend GPU")
        patch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
        patch.setattr(torch.cuda, "get_rng_state", lambda _: torch.get_rng_state())
        patch.setattr(torch.cuda, "set_rng_state", lambda *_: None)
        patch.setattr(torch.autocast, "__init__", autocast)
        patch.setattr(torch.autograd.function.BackwardCFunction, "apply", own_backward)
        # One core, so that no workers are forked to pin memory.
        patch.setattr("os.sched_getaffinity", lambda _: {0}, raising=False)
        with mode:
            yield
