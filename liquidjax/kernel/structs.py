"""The kernel's arguments. Each has the fields of the C++ struct of its name, in their order."""

import ctypes
from typing import Any

import numpy as np

Size, Number, Address = ctypes.c_int64, ctypes.c_double, ctypes.c_void_p
LossCallback = ctypes.CFUNCTYPE(Number, Size, Address, Address, Address)
RuleCallback = ctypes.CFUNCTYPE(None, Address, Address)


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class _Struct(ctypes.Structure):
    """A C struct that keeps alive what it points to."""

    def __init__(self, **values: Any) -> None:
        """An array is passed by its address, and lives as long as the struct."""
        self._values = values
        arrays = {k: address(v) for k, v in values.items() if isinstance(v, np.ndarray)}
        super().__init__(**values | arrays)


class Spec(_Struct):
    """A network's form, sizes and layers."""

    _fields_ = (
        *_fields(Size, "mode activation features hidden depth width has_memory is_pooled"),
        *_fields(Number, "gain dropout tau_min tau_max dt_zero time_scale"),
        ("layer_count", Size),
        ("layers", Address),
    )


class Arrays(_Struct):
    """The rows of some sequences, and the windows over them."""

    _fields_ = (
        *_fields(Size, "longest has_step_targets features columns outputs"),
        *_fields(Address, "x dt mask y weight starts unscored lengths"),
    )


class Loss(_Struct):
    """A built-in loss, or a callback to the user's."""

    MSE, BINARY_CROSS_ENTROPY, CROSS_ENTROPY, PINBALL, CALLBACK = range(5)
    _fields_ = (
        ("kind", Size),
        *_fields(Address, "learnt reported levels offsets"),
        ("callback", LossCallback),
    )


class Work(_Struct):
    """The sequences to run, under which loss and on how many threads."""

    _fields_ = (
        ("arrays", Arrays),
        ("loss", Loss),
        ("index", Address),
        *_fields(Size, "count tile stretch most_steps"),
        ("threads", ctypes.POINTER(Size)),
    )


class Epoch(_Struct):
    """An epoch's batches and schedule, and where its trace goes."""

    _fields_ = (
        *_fields(Size, "batch_size salt first"),
        ("factors", Address),
        ("tensors", Size),
        *_fields(Address, "tensor_ends trace"),
    )


class Rule(_Struct):
    """A built-in optimizer with its settings, or a callback to another."""

    ADAMW, SGD, CALLBACK = range(3)
    _fields_ = (
        ("kind", Size),
        *_fields(Number, "learning_rate gradient_clip weight_decay momentum epsilon input_l1"),
        ("callback", RuleCallback),
    )


class State(_Struct):
    """The weights, and the optimizer's moments."""

    _fields_ = (*_fields(Size, "size steps"), *_fields(Address, "params mean variance"))


class Totals(_Struct):
    """The sums over the targets that were scored."""

    _fields_ = (*_fields(Number, "loss weight"), ("positions", Size))


def address(array: np.ndarray | None) -> ctypes.c_void_p:
    assert array is None or array.flags.c_contiguous
    return Address(None if array is None else array.ctypes.data)


def view(start: int, dtype: np.dtype, *shape: int) -> np.ndarray:
    """The kernel's own memory, for the length of a callback."""
    pointer = ctypes.cast(start, ctypes.POINTER(np.ctypeslib.as_ctypes_type(dtype)))
    return np.ctypeslib.as_array(pointer, shape)
