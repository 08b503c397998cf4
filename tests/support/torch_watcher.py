"""Tells a listener what each torch operation on a CPU would be on a GPU.

The listener has `is_paused`, `paused()`, `note_launch`, `note_sync` and `note_allocation`.
"""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_READS = {"tolist", "numpy", "__array__", "cpu"}  # which never reach the dispatcher on a CPU
_WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Functions(TorchFunctionMode):
    """Sees the copies between host and device that a CPU skips."""

    def __init__(self, listener):
        super().__init__()
        self._listener = listener

    def __torch_function__(self, function, types, arguments=(), options=None):
        name, options = getattr(function, "__name__", ""), options or {}
        places = [*arguments[1:], options.get("device")] if name == "to" else []
        reads = name in _READS or any(isinstance(p, str) and p == "cpu" for p in places)
        writes = name == "new_tensor" or (name == "tensor" and options.get("device"))
        if (reads or writes) and not self._listener.is_paused:
            self._listener.note_sync(name)
            with self._listener.paused():
                return function(*arguments, **options)
        return function(*arguments, **options)


class Operations(TorchDispatchMode):
    def __init__(self, listener):
        super().__init__()
        self._listener = listener

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        listener, options, name = self._listener, options or {}, operation.__name__
        if listener.is_paused:
            return operation(*arguments, **options)
        with self:  # in inference mode, composite operations arrive whole
            result = operation.decompose(*arguments, **options)
        if result is not NotImplemented:
            return result

        if _waits(operation, arguments):
            listener.note_sync(name)
        known = {address(tensor) for tensor in _tensors([arguments, options])}
        result = operation(*arguments, **options)
        new = [t for t in _tensors(result) if t.numel() and address(t) not in known]
        if name.startswith("lift_fresh"):  # a number such as the 0 of `x[i] = 0`, on the host
            listener.note_allocation(name, result, on_host=True)
        for tensor in new:
            listener.note_allocation(name, tensor)
        if "empty" in name:
            result.zero_()  # stands for what a kernel that is not run would write
        elif new or operation._schema.is_mutable:
            listener.note_launch(name, [arguments, options])
        return result


def _waits(operation, arguments):
    if operation.__name__.startswith("lift_fresh"):  # a list or an array, copied with a wait
        return arguments[0].dim() > 0
    if operation.__name__.startswith(("index.", "index_put")):
        has_mask = any(index.dtype == torch.bool for index in _tensors(arguments[1]))
        is_fill = len(arguments) > 2 and arguments[2].dim() == 0  # which becomes masked_fill_
        return has_mask and not is_fill
    return bool(_WAITING & set(operation.tags))


def _tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def address(tensor):
    return tensor.untyped_storage().data_ptr()
