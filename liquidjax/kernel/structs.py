"""The kernel's arguments. Each has the fields of the C++ struct of its name, in their order."""

import ctypes
from collections.abc import Sequence
from typing import Any, Self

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


class LayerSpec(_Struct):
    """The sizes of one affine map."""

    _fields_ = _fields(Size, "features inputs outputs unbiased pulled shrunk")


class Block(_Struct):
    """Where a tensor lies in a layer, and in the flat weights."""

    _fields_ = _fields(Size, "layer row column rows columns start")


class CellSpec(_Struct):
    """A cell's kind, sizes and constants."""

    CFC, GRU, LSTM, GRU_D, STATE_SPACE = range(5)
    _fields_ = (
        *_fields(Size, "kind features hidden"),
        *_fields(Number, "dropout dt_zero time_scale"),
        *_fields(Size, "mode activation depth width has_memory"),
        *_fields(Number, "gain tau_min tau_max"),
        ("gappy", Size),
        ("first_modes", Address),
    )


class ChainSpec(_Struct):
    """One network: so many cells in series, and a readout."""

    _fields_ = _fields(Size, "cells is_pooled")


class Update(_Struct):
    """An adapter's update of one frozen matrix."""

    _fields_ = (*_fields(Size, "start rows columns rank a b"), ("scale", Number))


class List(_Struct):
    """Some structs of one kind, or some numbers."""

    _fields_ = (("items", Address), ("count", Size))

    @classmethod
    def of(cls, items: Sequence[_Struct] | np.ndarray) -> Self:
        if isinstance(items, np.ndarray):
            return cls(items=items, count=len(items))
        made = cls(items=np.frombuffer(b"".join(map(bytes, items)), np.int64), count=len(items))
        made._values["originals"] = items  # They keep alive what they point to.
        return made


class Spec(_Struct):
    """One network, or an adapter of the average of some."""

    _fields_ = _fields(List, "chains cells layers blocks updates frozen")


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
        *_fields(Size, "count tile stretch"),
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
