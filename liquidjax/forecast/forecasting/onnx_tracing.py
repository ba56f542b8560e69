"""Turns NumPy code into an ONNX graph, by running it on stand-ins that record each operation."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

OPSET = 17
_OPERATORS = {
    **{"add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "matmul": "MatMul"},
    **{"negative": "Neg", "absolute": "Abs", "maximum": "Max", "minimum": "Min", "isnan": "IsNaN"},
    **{"exp": "Exp", "log": "Log", "tanh": "Tanh", "expit": "Sigmoid", "erf": "Erf"},
}


class Vector(NamedTuple):
    """An input or an output of a graph."""

    length: int
    dtype: Any = np.float32


class Graph:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[tuple, onnx.TensorProto] = {}
        self._names = (f"t{number}" for number in itertools.count())

    def add(self, operator: str, *inputs: Any, **attributes: Any) -> "Tensor":
        """Constants and the result take the precision of the first tensor."""
        dtype = next(each.dtype for each in inputs if isinstance(each, Tensor))
        names = [x.name if isinstance(x, Tensor) else self._constant(x, dtype) for x in inputs]
        result = Tensor(self, next(self._names), dtype)
        self.nodes.append(helper.make_node(operator, names, [result.name], **attributes))
        return result

    def _constant(self, value: Any, dtype: Any) -> str:
        """Integer arrays are indices and shapes. Anything else is of `dtype`."""
        is_index = isinstance(value, np.ndarray) and value.dtype.kind == "i"
        array = np.asarray(value, np.int64 if is_index else dtype)
        if (key := (array.dtype, array.shape, array.tobytes())) not in self.constants:
            self.constants[key] = numpy_helper.from_array(array, next(self._names))
        return self.constants[key].name


class Tensor(np.lib.mixins.NDArrayOperatorsMixin):
    """It has only as much of an array's behaviour as a model's step uses."""

    def __init__(self, graph: Graph, name: str, dtype: Any) -> None:
        self.graph, self.name, self.dtype = graph, name, dtype

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__" or options or ufunc.__name__ not in _OPERATORS:
            return NotImplemented
        return self.graph.add(_OPERATORS[ufunc.__name__], *inputs)

    def __array_function__(self, function: Any, _: Any, inputs: Sequence, options: Mapping) -> Any:
        if function is np.concatenate:
            return self.graph.add("Concat", *inputs[0], axis=options.get("axis", 0))
        return self.graph.add("Where", *inputs) if function is np.where else NotImplemented

    def __getitem__(self, index: Any) -> "Tensor":
        """`[a:b]` or `[..., a:b]`."""
        axis, part = (0, index) if isinstance(index, slice) else (-1, index[1])
        ends = part.start or 0, np.iinfo(np.int64).max if part.stop is None else part.stop
        return self.graph.add("Slice", self, *(np.array([n], np.int64) for n in (*ends, axis)))

    def astype(self, dtype: Any) -> "Tensor":
        cast = self.graph.add("Cast", self, to=_element_type(dtype))
        return Tensor(self.graph, cast.name, dtype)

    def reshape(self, *shape: int) -> "Tensor":
        return self.graph.add("Reshape", self, np.array(shape))

    def take(self, indices: np.ndarray) -> "Tensor":
        """Of a vector."""
        return self.graph.add("Gather", self, indices)


def trace(
    function: Callable[..., Sequence], inputs: Mapping[str, Vector], outputs: Mapping[str, Vector]
) -> onnx.ModelProto:
    """`function` takes and returns these vectors, in their order."""

    def vectors(named: Mapping[str, Vector]) -> list[onnx.ValueInfoProto]:
        return [
            helper.make_tensor_value_info(name, _element_type(dtype), [length])
            for name, (length, dtype) in named.items()
        ]

    graph = Graph()
    results = function(*(Tensor(graph, name, vector.dtype) for name, vector in inputs.items()))
    for name, result in zip(outputs, results, strict=True):
        graph.nodes.append(helper.make_node("Identity", [result.name], [name]))
    constants = list(graph.constants.values())
    whole = helper.make_graph(graph.nodes, "step", vectors(inputs), vectors(outputs), constants)
    # The oldest file format that has this opset, so that older runtimes open it too.
    return helper.make_model_gen_version(whole, opset_imports=[helper.make_opsetid("", OPSET)])


def _element_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
