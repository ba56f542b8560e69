"""A JAX function as an ONNX graph, made by walking its jaxpr.

An equation of constants alone is evaluated now, a call is inlined, and a loop is unrolled. Any
other primitive needs a row in one of two tables: `_REWRITES`, if JAX can say it in simpler
primitives, or `_RULES`, which has the ONNX operators.

Every branch of a `cond` is computed. A NaN that reaches a reduction's max, min or argmax is left to
the runtime, and the far tails of `logistic` and `erfc` are right only to about 1e-7.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxpr_as_fun
from onnx import helper, numpy_helper

from liquidjax.errors import ConfigError

OPSET = 17

Value = Any  # The name of a tensor that depends on the graph's inputs, or else a constant array.


def trace(
    function: Callable[..., Sequence[Any]],
    inputs: Mapping[str, jax.ShapeDtypeStruct],
    outputs: Sequence[str],
) -> onnx.ModelProto:
    """The ONNX model that computes `function`.

    Args:
        function: From the inputs, in order, to a flat sequence of arrays. The weights that it
            closes over become initializers.
        inputs: Each input's name, shape and dtype. A float64 needs JAX's 64-bit mode.
        outputs: A name for each result, unlike any input's.

    Raises:
        ConfigError: If a result needs a primitive that has no ONNX form here.
    """
    if len({*inputs, *outputs}) < len(inputs) + len(outputs):
        raise ConfigError(f"Each input and output needs its own name; got {[*inputs, *outputs]}.")
    for name, like in inputs.items():
        if jax.dtypes.canonicalize_dtype(like.dtype) != like.dtype:
            raise ConfigError(f"The input {name!r} is {like.dtype}, which needs JAX's 64-bit mode.")
    program, graph = jax.make_jaxpr(function)(*inputs.values()), _Graph()
    for name, result in zip(outputs, graph.run(program, list(inputs)), strict=True):
        graph.sources[name] = helper.make_node("Identity", [graph.name(result)], [name])
    sources = graph.needed_by(outputs)
    whole = helper.make_graph(
        nodes=[each for each in sources if isinstance(each, onnx.NodeProto)],
        name="step",
        inputs=list(map(_declaration, inputs, program.in_avals)),
        outputs=list(map(_declaration, outputs, program.out_avals)),
        initializer=[each for each in sources if isinstance(each, onnx.TensorProto)],
    )
    # The oldest file format that has this opset, so that older runtimes open it too.
    return helper.make_model_gen_version(whole, opset_imports=[helper.make_opsetid("", OPSET)])


def _declaration(name: str, like: Any) -> onnx.ValueInfoProto:
    element = helper.np_dtype_to_tensor_dtype(like.dtype)
    return helper.make_tensor_value_info(name, element, like.shape)


def _refusal(eqn: JaxprEqn, case: str = "") -> ConfigError:
    return ConfigError(
        f"The JAX primitive {eqn.primitive.name!r}{case} has no ONNX form here. To export the"
        " model, write that part of its step with other operations."
    )


class _Graph:
    """A graph being built: the source of each tensor, in the order that they are computed.

    A source is a node, a constant, or a refusal, which is raised only if an output needs it.
    """

    def __init__(self) -> None:
        self.sources: dict[str, onnx.NodeProto | onnx.TensorProto | ConfigError] = {}
        self._constants: dict[tuple, str] = {}
        self._names = (f"_{number}" for number in itertools.count())

    def name(self, value: Value) -> str:
        """A value's name. Equal constants share one initializer."""
        if isinstance(value, str):
            return value
        array = np.asarray(value)
        if (key := (array.dtype, array.shape, array.tobytes())) not in self._constants:
            name = self._constants[key] = next(self._names)
            self.sources[name] = numpy_helper.from_array(array, name)
        return self._constants[key]

    def add(self, operator: str, *inputs: Value, **attributes: Any) -> str:
        name, names = next(self._names), [self.name(each) for each in inputs]
        self.sources[name] = helper.make_node(operator, names, [name], **attributes)
        return name

    def reshape(self, x: Value, old: Sequence[int], new: Sequence[int]) -> Value:
        if tuple(old) == tuple(new):
            return x
        return self.add("Reshape", x, _integers(new), allowzero=int(0 in new))

    def cast(self, x: Value, old: Any, new: Any) -> Value:
        return x if old == new else self.add("Cast", x, to=helper.np_dtype_to_tensor_dtype(new))

    def needed_by(self, outputs: Sequence[str]) -> list[onnx.NodeProto | onnx.TensorProto]:
        """The sources that these tensors depend on, in order."""
        needed, kept = set(outputs), []
        for name, source in reversed(self.sources.items()):
            if name in needed:
                if isinstance(source, ConfigError):
                    raise source
                needed.update(getattr(source, "input", ()))
                kept.append(source)
        return kept[::-1]

    def run(self, program: ClosedJaxpr, inputs: Sequence[Value]) -> list[Value]:
        """The results of a jaxpr, whose equations are added on the way."""
        jaxpr = program.jaxpr
        values = dict(zip(jaxpr.constvars, program.consts, strict=True))
        values.update(zip(jaxpr.invars, inputs, strict=True))

        def read(atom: Any) -> Value:
            aval = atom.aval
            if isinstance(atom, Literal):
                return np.asarray(atom.val, aval.dtype)
            return values[atom] if aval.size else np.zeros(aval.shape, aval.dtype)

        for eqn in _live_equations(jaxpr):
            try:
                results = self._apply(eqn, list(map(read, eqn.invars)))
            except ConfigError as refusal:
                self.sources[name := next(self._names)] = refusal
                results = [name] * len(eqn.outvars)
            results = results if isinstance(results, list | tuple) else [results]
            values.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def inline(self, function: Callable, atoms: Sequence[Any], *inputs: Value) -> list[Value]:
        """The results of a JAX function, for inputs that have the types of `atoms`."""
        like = (jax.ShapeDtypeStruct(atom.aval.shape, atom.aval.dtype) for atom in atoms)
        return self.run(jax.make_jaxpr(function)(*like), inputs)

    def _apply(self, eqn: JaxprEqn, inputs: list[Value]) -> Value | list[Value]:
        name, types = eqn.primitive.name, [aval.dtype for aval in _avals(eqn)]
        if name in _CALLS:
            body = eqn.params.get("jaxpr") or eqn.params["call_jaxpr"]
            body = body if isinstance(body, ClosedJaxpr) else ClosedJaxpr(body, ())
            return self.run(body, inputs)
        if any(isinstance(aval, jax.ref.AbstractRef) for aval in _avals(eqn)):
            raise _refusal(eqn, " on a mutable array")
        if not any(isinstance(each, str) for each in inputs):
            return eqn.primitive.bind(*inputs, **eqn.params)
        if name == "cond" and not isinstance(inputs[0], str):
            return self.run(eqn.params["branches"][int(inputs[0])], inputs[1:])
        if name in _NOT_FOR_BOOLEANS and types[len(inputs) - 1] == np.bool_:
            return self.inline(functools.partial(_on_integers, eqn), eqn.invars, *inputs)
        if name in _REWRITES:
            return self.inline(functools.partial(_REWRITES[name], eqn), eqn.invars, *inputs)
        if name not in _RULES:
            raise _refusal(eqn)
        kinds = "b" if name in _LOGIC else "biuf"
        for dtype in types:
            if not isinstance(dtype, np.dtype) or dtype.kind not in kinds:
                raise _refusal(eqn, f" on {dtype}")
        return _RULES[name](self, eqn, *inputs)


def _live_equations(jaxpr: Jaxpr) -> list[JaxprEqn]:
    """The equations that the results depend on. A Flax cell's step may draw weights in vain."""
    needed, live = set(map(id, jaxpr.outvars)), []
    for eqn in reversed(jaxpr.eqns):
        if not needed.isdisjoint(map(id, eqn.outvars)):
            needed.update(map(id, eqn.invars))
            live.append(eqn)
    return live[::-1]


def _avals(eqn: JaxprEqn) -> list[Any]:
    """The shape and dtype of each of an equation's inputs, and then of its results."""
    return [atom.aval for atom in (*eqn.invars, *eqn.outvars)]


def _integers(numbers: Any) -> np.ndarray:
    return np.asarray(numbers, np.int64)


# Rewrites: JAX functions of an equation and its inputs.


def _scan(eqn: JaxprEqn, *inputs: jax.Array) -> list[jax.Array]:
    """A scan, unrolled. Its parameters differ between JAX's versions, so ranks tell the parts."""
    body, length = eqn.params["jaxpr"], eqn.params["length"]
    results = _avals(eqn)[len(inputs) :]
    unsliced = sum(x.ndim == inner.ndim for x, inner in zip(inputs, body.in_avals, strict=True))
    carried = sum(y.ndim == inner.ndim for y, inner in zip(results, body.out_avals, strict=True))
    fixed, carry = inputs[: unsliced - carried], inputs[unsliced - carried : unsliced]
    steps = {}
    for t in sorted(range(length), reverse=eqn.params["reverse"]):
        steps[t] = jaxpr_as_fun(body)(*fixed, *carry, *(x[t] for x in inputs[unsliced:]))
        carry = steps[t][:carried]
    stacks = (
        jnp.array([steps[t][i] for t in range(length)], y.dtype).reshape(y.shape)
        for i, y in enumerate(results[carried:], carried)
    )
    return [*carry, *stacks]


def _cond(eqn: JaxprEqn, index: jax.Array, *inputs: jax.Array) -> list[jax.Array]:
    """A choice among the results of all the branches."""
    results = (jaxpr_as_fun(branch)(*inputs) for branch in eqn.params["branches"])
    return [lax.select_n(index, *cases) for cases in zip(*results, strict=True)]


def _log1p(eqn: JaxprEqn, x: jax.Array) -> jax.Array:
    """log(1 + x), with what the sum rounds away put back."""
    rounded = 1 + x
    return jnp.log(rounded) + jnp.where(abs(x) < 0.5, (x - (rounded - 1)) / rounded, 0)


def _integer_pow(eqn: JaxprEqn, x: jax.Array) -> jax.Array:
    power = eqn.params["y"]
    product = functools.reduce(lax.mul, [x] * abs(power)) if power else jnp.ones_like(x)
    return 1 / product if power < 0 else product


def _split(eqn: JaxprEqn, x: jax.Array) -> list[jax.Array]:
    edges = itertools.pairwise([0, *itertools.accumulate(eqn.params["sizes"])])
    return [lax.slice_in_dim(x, *ends, axis=eqn.params["axis"]) for ends in edges]


def _on_integers(eqn: JaxprEqn, *inputs: jax.Array) -> jax.Array:
    result = eqn.primitive.bind(*(x.astype(np.int32) for x in inputs), **eqn.params)
    return result.astype(_avals(eqn)[-1].dtype)


# Rules: each adds the operators of an equation to a graph.


def _operator(name: str, **attributes: Any) -> Callable[..., Value]:
    """The rule of a primitive that is one operator."""
    return lambda graph, eqn, *inputs: graph.add(name, *inputs, **attributes)


def _reduce(operator: str, graph: _Graph, eqn: JaxprEqn, x: Value) -> Value:
    if not (axes := list(map(int, eqn.params["axes"]))):
        return x  # To ONNX, no axes means all.
    if operator == "ReduceSum":
        return graph.add(operator, x, _integers(axes), keepdims=0)
    if operator.startswith("Reduce"):
        return graph.add(operator, x, axes=axes, keepdims=0)
    index = graph.add(operator, x, axis=axes[0], keepdims=0)
    return graph.cast(index, np.int64, _avals(eqn)[-1].dtype)


def _cumsum(graph: _Graph, eqn: JaxprEqn, x: Value) -> Value:
    return graph.add("CumSum", x, _integers(eqn.params["axis"]), reverse=int(eqn.params["reverse"]))


def _sort(graph: _Graph, eqn: JaxprEqn, x: Value, *carried: Value) -> list[Value]:
    if carried:
        raise _refusal(eqn, " of one array by another")
    axis = eqn.params["dimension"]
    ordered = graph.add("TopK", x, _integers([_avals(eqn)[0].shape[axis]]), axis=axis, largest=0)
    cast(onnx.NodeProto, graph.sources[ordered]).output.append(f"{ordered}_places")
    return [ordered]


def _round(graph: _Graph, eqn: JaxprEqn, x: Value) -> Value:
    def away_from_zero(x: jax.Array) -> jax.Array:
        return jnp.where(abs(x) % 1 == 0.5, x + jnp.sign(x) / 2, jnp.round(x))

    if eqn.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
        return graph.add("Round", x)
    return graph.inline(away_from_zero, eqn.invars, x)


def _select(graph: _Graph, eqn: JaxprEqn, which: Value, result: Value, *cases: Value) -> Value:
    dtype = _avals(eqn)[0].dtype
    for number, case in enumerate(cases, 1):
        is_chosen = which if dtype.kind == "b" else graph.add("Equal", which, dtype.type(number))
        result = graph.add("Where", is_chosen, case, result)
    return result


def _convert(graph: _Graph, eqn: JaxprEqn, x: Value) -> Value:
    return graph.cast(x, *(aval.dtype for aval in _avals(eqn)))


def _dot(graph: _Graph, eqn: JaxprEqn, x: Value, y: Value) -> Value:
    """Any product, as one of matrices: [*batch, rows, summed] by [*batch, summed, columns]."""
    *operands, result = _avals(eqn)
    dtype = np.dtype(np.int32) if result.dtype == np.bool_ else result.dtype
    matrices, sizes = [], []
    for side, (value, aval) in enumerate(zip((x, y), operands, strict=True)):
        summed, batch = (axes[side] for axes in eqn.params["dimension_numbers"])
        free = [axis for axis in range(aval.ndim) if axis not in (*summed, *batch)]
        groups = [*([axis] for axis in batch), *((summed, free) if side else (free, summed))]
        order = [int(axis) for group in groups for axis in group]
        if order != sorted(order):
            value = graph.add("Transpose", value, perm=order)
        sizes.append([math.prod(aval.shape[axis] for axis in group) for group in groups])
        value = graph.reshape(value, [aval.shape[axis] for axis in order], sizes[side])
        matrices.append(graph.cast(value, aval.dtype, dtype))
    product = graph.cast(graph.add("MatMul", *matrices), dtype, result.dtype)
    return graph.reshape(product, [*sizes[0][:-1], sizes[1][-1]], result.shape)


def _reshape(graph: _Graph, eqn: JaxprEqn, x: Value) -> Value:
    if eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None:
        return _rearrange(graph, eqn, x)
    return graph.reshape(x, *(aval.shape for aval in _avals(eqn)))


def _transpose(graph: _Graph, eqn: JaxprEqn, x: Value) -> Value:
    return graph.add("Transpose", x, perm=list(map(int, eqn.params["permutation"])))


def _broadcast(graph: _Graph, eqn: JaxprEqn, x: Value) -> Value:
    old, new = (aval.shape for aval in _avals(eqn))
    sizes = dict(zip(eqn.params["broadcast_dimensions"], old, strict=True))
    aligned = tuple(sizes.get(axis, 1) for axis in range(len(new)))
    x = graph.reshape(x, old, aligned)
    return x if aligned == new else graph.add("Expand", x, _integers(new))


def _concatenate(graph: _Graph, eqn: JaxprEqn, *parts: Value) -> Value:
    return graph.add("Concat", *parts, axis=int(eqn.params["dimension"]))


def _slice(graph: _Graph, eqn: JaxprEqn, x: Value) -> Value:
    starts, ends = eqn.params["start_indices"], eqn.params["limit_indices"]
    axes, steps = range(len(starts)), eqn.params["strides"] or [1] * len(starts)
    return graph.add("Slice", x, *map(_integers, (starts, ends, axes, steps))) if axes else x


def _dynamic_slice(graph: _Graph, eqn: JaxprEqn, x: Value, *starts: Value) -> Value:
    def window(length: int, size: int, start: jax.Array) -> jax.Array:
        return jnp.clip(start.astype(int), 0, length - size) + jnp.arange(size)

    for axis, sizes in enumerate(zip(_avals(eqn)[0].shape, eqn.params["slice_sizes"], strict=True)):
        if sizes[0] != sizes[1]:
            find = functools.partial(window, *sizes)
            (indices,) = graph.inline(find, [eqn.invars[1 + axis]], starts[axis])
            x = graph.add("Gather", x, indices, axis=axis)
    return x


def _rearrange(graph: _Graph, eqn: JaxprEqn, *inputs: Value) -> Value:
    """A primitive that only moves elements, as a Gather. JAX moves their numbers, to show where."""
    avals, params = _avals(eqn), dict(eqn.params)
    arguments, pool, count = list(inputs), [], 0
    for i in _MOVED_INPUTS.get(eqn.primitive.name, [0]):
        pool.append(graph.reshape(inputs[i], avals[i].shape, [avals[i].size]))
        arguments[i] = count + np.arange(avals[i].size, dtype=np.int32).reshape(avals[i].shape)
        count += avals[i].size
    if any(isinstance(each, str) for each in arguments):
        raise _refusal(eqn, ", with indices that depend on the inputs,")
    if params.get("fill_value") is not None:  # What a gather reads out of bounds.
        pool.append(np.array([params["fill_value"]], avals[0].dtype))
        params["fill_value"] = count
    elements = graph.add("Concat", *pool, axis=0) if len(pool) > 1 else pool[0]
    return graph.add("Gather", elements, eqn.primitive.bind(*arguments, **params))


_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2"}
_MOVED_INPUTS = {"pad": [0, 1], "dynamic_update_slice": [0, 1], "scatter": [0, 2]}
_LOGIC = {"and": "And", "or": "Or", "xor": "Xor", "not": "Not"}
_ORDER = {"lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}
_ORDER |= {"max": "Max", "min": "Min"}
_ARITHMETIC = {"add": "Add", "add_any": "Add", "sub": "Sub", "mul": "Mul", "div": "Div"}
_ARITHMETIC |= {"neg": "Neg", "abs": "Abs", "sign": "Sign", "floor": "Floor", "ceil": "Ceil"}
_FUNCTIONS = {"exp": "Exp", "log": "Log", "pow": "Pow", "sqrt": "Sqrt", "erf": "Erf"}
_FUNCTIONS |= {"sin": "Sin", "cos": "Cos", "tanh": "Tanh", "logistic": "Sigmoid"}
_FUNCTIONS |= {"tan": "Tan", "atan": "Atan", "sinh": "Sinh", "cosh": "Cosh"}
_REDUCTIONS = {"reduce_sum": "ReduceSum", "reduce_prod": "ReduceProd", "argmax": "ArgMax"}
_REDUCTIONS |= {"reduce_max": "ReduceMax", "reduce_min": "ReduceMin", "argmin": "ArgMin"}
_NOT_FOR_BOOLEANS = {*_ORDER, *_REDUCTIONS, "select_n"}

_REWRITES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["stop_gradient", "copy", "name", "device_put"], lambda eqn, *same: same),
    "ne": lambda eqn, x, y: ~(x == y),
    "is_finite": lambda eqn, x: abs(x) < np.inf,
    "clamp": lambda eqn, low, x, high: jnp.minimum(jnp.maximum(x, low), high),
    "square": lambda eqn, x: x * x,
    "one_minus_square": lambda eqn, x: (1 - x) * (1 + x),
    "integer_pow": _integer_pow,
    "rsqrt": lambda eqn, x: 1 / jnp.sqrt(x),
    "exp2": lambda eqn, x: jnp.exp(x * math.log(2)),
    "expm1": lambda eqn, x: jnp.tanh(x / 2) * (jnp.exp(x) + 1),  # Nothing cancels near zero.
    "log2": lambda eqn, x: jnp.log(x) / math.log(2),
    "log1p": _log1p,
    "erfc": lambda eqn, x: 1 - lax.erf(x),
    "reduce_or": lambda eqn, x: x.sum(eqn.params["axes"]) > 0,
    "reduce_and": lambda eqn, x: (~x).sum(eqn.params["axes"]) == 0,
    "split": _split,
    "stack": lambda eqn, *xs: lax.concatenate(
        [jnp.expand_dims(x, eqn.params["axis"]) for x in xs], eqn.params["axis"]
    ),
    "unstack": lambda eqn, x: [
        lax.index_in_dim(x, i, eqn.params["axis"], keepdims=False) for i in range(len(eqn.outvars))
    ],
    "scan": _scan,
    "cond": _cond,
}

_RULES: dict[str, Callable[..., Any]] = {
    **{
        name: _operator(each) for name, each in (_LOGIC | _ORDER | _ARITHMETIC | _FUNCTIONS).items()
    },
    **{name: functools.partial(_reduce, each) for name, each in _REDUCTIONS.items()},
    **dict.fromkeys(["gather", "rev", "tile", *_MOVED_INPUTS], _rearrange),
    "eq": _operator("Equal"),
    "rem": _operator("Mod", fmod=1),
    "round": _round,
    "cumsum": _cumsum,
    "sort": _sort,
    "select_n": _select,
    "convert_element_type": _convert,
    "dot_general": _dot,
    "reshape": _reshape,
    "squeeze": _reshape,
    "transpose": _transpose,
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
}
