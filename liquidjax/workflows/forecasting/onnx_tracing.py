"""Turns NumPy code into an ONNX graph, by running it on stand-ins that record each operation."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

OPSET = 17
_OPERATORS = {
    **{"add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "matmul": "MatMul"},
    **{"negative": "Neg", "absolute": "Abs", "maximum": "Max", "minimum": "Min", "isnan": "IsNaN"},
    **{"exp": "Exp", "log": "Log", "tanh": "Tanh", "expit": "Sigmoid", "erf": "Erf"},
}


class Graph:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[tuple, onnx.TensorProto] = {}
        self._names = (f"t{number}" for number in itertools.count())

    def add(self, operator: str, *inputs: Any, **attributes: Any) -> "Tensor":
        names = [each.name if isinstance(each, Tensor) else self._constant(each) for each in inputs]
        result = Tensor(self, next(self._names))
        self.nodes.append(helper.make_node(operator, names, [result.name], **attributes))
        return result

    def _constant(self, value: Any) -> str:
        """Integer arrays are indices and shapes. Anything else is float32."""
        is_index = isinstance(value, np.ndarray) and value.dtype.kind == "i"
        array = np.asarray(value, np.int64 if is_index else np.float32)
        if (key := (is_index, array.shape, array.tobytes())) not in self.constants:
            self.constants[key] = numpy_helper.from_array(array, next(self._names))
        return self.constants[key].name


class Tensor(np.lib.mixins.NDArrayOperatorsMixin):
    """It has only as much of an array's behaviour as a model's step uses."""

    def __init__(self, graph: Graph, name: str) -> None:
        self.graph, self.name = graph, name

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

    def reshape(self, *shape: int) -> "Tensor":
        return self.graph.add("Reshape", self, np.array(shape))

    def take(self, indices: np.ndarray) -> "Tensor":
        """Of a vector."""
        return self.graph.add("Gather", self, indices)


def trace(
    function: Callable[..., Sequence], inputs: Mapping[str, int], outputs: Mapping[str, int]
) -> onnx.ModelProto:
    """`function` takes and returns float32 vectors, which have these names and lengths."""

    def vectors(lengths: Mapping[str, int]) -> list[onnx.ValueInfoProto]:
        kind = onnx.TensorProto.FLOAT
        return [helper.make_tensor_value_info(name, kind, [n]) for name, n in lengths.items()]

    graph = Graph()
    results = function(*(Tensor(graph, name) for name in inputs))
    for name, result in zip(outputs, results, strict=True):
        graph.nodes.append(helper.make_node("Identity", [result.name], [name]))
    constants = list(graph.constants.values())
    whole = helper.make_graph(graph.nodes, "step", vectors(inputs), vectors(outputs), constants)
    # The oldest file format that has this opset, so that older runtimes open it too.
    return helper.make_model_gen_version(whole, opset_imports=[helper.make_opsetid("", OPSET)])
