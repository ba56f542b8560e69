"""What onnxruntime computes from a traced graph, against what JAX computes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import lax

from liquidjax import cells, cfc
from liquidjax.cells.cell import first_weights, next_state, state_size
from liquidjax.cfc.equations import ACTIVATIONS
from liquidjax.cfc.spec import HEADS
from liquidjax.errors import ConfigError

onnx = pytest.importorskip("onnx", reason="needs onnx")
runtime = pytest.importorskip("onnxruntime", reason="needs onnxruntime")

from liquidjax.store.onnx_graph import trace  # noqa: E402

FEATURES, HIDDEN = 3, 5


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def weights_like(init):
    """Random weights in the shapes that `init` gives, with no draw to compile and no zero bias."""
    leaves, tree = jax.tree.flatten(jax.eval_shape(lambda: init(jax.random.key(0))))
    return tree.unflatten(normal(*leaf.shape, seed=i) / 2 for i, leaf in enumerate(leaves))


def export(function, *inputs, results=1):
    like = {f"in{i}": jax.ShapeDtypeStruct(x.shape, x.dtype) for i, x in enumerate(inputs)}
    model = trace(function, like, [f"out{i}" for i in range(results)])
    onnx.checker.check_model(model, full_check=True)
    return model


def check(function, *inputs, rtol=1e-5, atol=2e-6):
    """Compares each result's values, shape and dtype, and returns the model."""
    flat = jax.jit(lambda *inputs: jax.tree.leaves(function(*inputs)))
    expected = flat(*inputs)
    model = export(flat, *inputs, results=len(expected))
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    session = runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    found = session.run(None, {f"in{i}": np.asarray(x) for i, x in enumerate(inputs)})
    for i, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        np.testing.assert_allclose(ours, theirs, rtol, atol, err_msg=f"result {i}", strict=True)
    return model


def operators(model):
    return [node.op_type for node in model.graph.node]


X, Y, W = normal(3, 4), normal(3, 4, seed=1), normal(4, 4, seed=2)


@jax.custom_vjp
def doubled(x):
    return 2 * x


doubled.defvjp(lambda x: (2 * x, None), lambda _, g: (g,))


def whole(x):
    return (5 * x).astype(jnp.int32)


CASES = {
    "arithmetic": lambda x, y: (x + y, x - 2, -x * y, x / y, abs(x), jnp.minimum(x, y), x % y),
    "integers": lambda x, y: (whole(x) // 3, whole(x) % -3, lax.rem(whole(x), 3), whole(x) ** 3),
    "comparisons": lambda x, y: (x < y, x <= x, x > 0, x >= y, x == x[:1], x != x[:1]),
    "logic": lambda x, y: ((x > 0) & (y > 0), (x > 0) | ~(y > 0), (x > 0) ^ (y > 0)),
    "booleans": lambda x, y: (
        *(jnp.where(x > y, x > 0, y > 0), (x > 0) < (y > 0), (x > 0) == (y > 0)),
        *((x > 0).argmax(1), (x > 0).max(0), (x > 1).any(1), (x > -1).all(0), (x > 0) @ (y > 0).T),
    ),
    "selection": lambda x, y: (
        *(jnp.where(x > 0, x, 0), jnp.where(x[0, 0] > 0, x, y), lax.clamp(-0.5, x, abs(y))),
        *(lax.select_n(whole(x) % 3, x, y, -x), jnp.tril(x), jax.nn.one_hot(x.argmax(1), 4)),
    ),
    "functions": lambda x, y: [
        f(x) for f in (jnp.exp, jnp.exp2, jnp.expm1, jnp.tanh, jnp.sin, jnp.cos, lax.erf, lax.erfc)
    ],
    "angles": lambda x, y: [f(x) for f in (jnp.tan, jnp.arctan, jnp.sinh, jnp.cosh)],
    "roots": lambda x, y: [f(abs(x)) for f in (jnp.log, jnp.log2, jnp.log1p, jnp.sqrt, lax.rsqrt)],
    "powers": lambda x, y: (abs(x) ** y, x ** whole(y), x**0, x**3, x**-2, jnp.square(x), 2**x),
    "activations": lambda x, y: [
        getattr(jax.nn, name)(3 * x)
        for name in ("sigmoid", "softplus", "gelu", "elu", "selu", "mish", "softmax", "log_softmax")
    ],
    "norms": lambda x, y: (
        linen.LayerNorm(use_bias=False, use_scale=False).apply({}, x),
        *(jax.nn.standardize(x), jnp.linalg.norm(x, axis=0), jax.nn.logsumexp(x, 1)),
    ),
    "products": lambda x, y: (
        *(x @ W, W @ x[0], x[0] @ y[0], x.T @ y, jnp.outer(x, y), jnp.tensordot(x, y, 0)),
        *(jnp.einsum("bi,bj->bij", x, y), jnp.einsum("ib,ib->b", x, y), jnp.tensordot(x, y)),
        jnp.einsum("abc,cbd->dba", x.reshape(3, 2, 2), y.reshape(2, 2, 3)),
        jnp.matmul(whole(x), whole(y).T, preferred_element_type=jnp.float32),
    ),
    "reductions": lambda x, y: (
        *(x.sum(), x.sum(()), x.mean(0), x.prod(1), x.max(1), x.min(), x.var(1), whole(x).sum(0)),
        *(x.argmax(), x.argmin(0), jnp.cumsum(x, 1), lax.cumsum(x, 0, reverse=True)),
    ),
    "shapes": lambda x, y: (
        *(x.reshape(2, 6), x[None].squeeze(), x.T, lax.reshape(x, (3, 4), (1, 0))),
        *(jnp.broadcast_to(x[:, None], (2, 3, 5, 4)), jnp.tile(x, (2, 2)), jnp.repeat(x, 2, 0)),
        *(jnp.concatenate([x, W]), jnp.stack([x, y], 1), jnp.unstack(x, axis=1)),
        jnp.split(x, [1, 1, 3], axis=1),
    ),
    "moves": lambda x, y: (
        *(jnp.pad(x[:, :0], 1, constant_values=y[0, 0]), jnp.roll(x, y[0].argmax(), 1)),
        *(x[::-1], jnp.roll(x, 1, 1), jnp.pad(x, 1), jnp.pad(x, 2, "reflect")),
        lax.pad(x, y[0, 0], [(1, -1, 1), (0, 2, 0)]),
    ),
    "indexing": lambda x, y: (
        *(x[1], x[-1, 2], x[1:, ::2], lax.slice(x, (0, 1), (3, 4), (2, 2)), jnp.diag(x)),
        *(x[np.array([2, 0]), np.array([1, -1])], jnp.take(x, np.array([1, 9]), axis=1)),
    ),
    "setting": lambda x, y: (
        *(x.at[1].set(y[0]), x.at[:, 1:3].set(0), x.at[np.array([2, 7])].set(y[:2])),
        *(jnp.zeros(6).at[::2].set(x[:, 0]), lax.dynamic_update_slice(x, y[:2, :2], (2, 1))),
    ),
    "dynamic slices": lambda x, y: (
        *(x[y[:, 0].argmax()], jnp.asarray(W)[x[0].argmax()], lax.dynamic_slice(x, (1, 3), (2, 2))),
        [lax.dynamic_slice_in_dim(x, whole(y)[0, 0] + shift, 2, 1) for shift in (-20, 0, 20)],
    ),
    "casts": lambda x, y: (whole(x), whole(x).astype(bool), (x > 0) * y, x.astype(jnp.float16)),
    "calls": lambda x, y: (
        *(jax.jit(lambda x: jax.jit(jnp.sin)(x) @ W)(x), jax.nn.relu(x), doubled(x)),
        *(jax.checkpoint(lambda x: x @ W)(x), lax.stop_gradient(x), jnp.array(x)),
        jax.grad(lambda x: (x * jnp.tanh(x @ W)).sum())(x),
    ),
    "scans": lambda x, y: [
        lax.scan(lambda h, row: (jnp.tanh(h @ W + row + y[1]), (h, row)), y[0], xs, reverse=back)
        for xs, back in ((x, False), (x, True), (x[:1], False), (x[:0], False), (W, False))
    ],
    "loops": lambda x, y: lax.fori_loop(0, 3, lambda i, h: h.at[i].set(h[i - 1] * y[i]), x),
    "branches": lambda x, y: (
        [lax.cond(s * x[0, 0] > 0, lambda: (x @ W, x > 0), lambda: (y, y > 0)) for s in (1, -1)],
        [lax.switch(whole(x)[0, 0] + i, [jnp.sin, jnp.cos, jnp.exp], y) for i in (-9, 1, 9)],
        lax.cond(True, jnp.sin, jnp.sort, x),
    ),
    "sorting": lambda x, y: (jnp.sort(x), jnp.sort(y, axis=0), jnp.sort(x, descending=True)),
    "results that are not computed": lambda x, y: (x, x, W, 1.5),
}


@pytest.mark.parametrize("name", CASES)
def test_primitives(name):
    check(CASES[name], X, Y)


def test_rounding():
    x = np.array([-2.5, -1.5, -0.5, -0.49999997, 0, 0.5, 1.2, 2.5, 2**23 + 1], np.float32)
    functions = jnp.round, lax.round, jnp.floor, jnp.ceil, jnp.sign
    check(lambda x: [f(x) for f in functions], x, rtol=0, atol=0)


def test_log1p_and_expm1_keep_their_digits():
    x = np.array([-1, -1e-3, -1e-9, 0, 1e-20, 1e-6, 0.4, 30, np.inf], np.float32)
    check(lambda x: (jnp.log1p(x), jnp.expm1(x), jax.nn.softplus(-x)), x, atol=0)


def test_missing_and_huge_inputs():
    def clean(x):
        filled = jnp.clip(jnp.where(jnp.isnan(x), 0, x), -5, 5)
        return filled, jnp.clip(x, -5, 5), jnp.isfinite(x), jnp.nan_to_num(x)

    check(clean, np.array([np.nan, np.inf, -np.inf, 1, -7], np.float32))


@pytest.mark.usefixtures("float64")
def test_each_value_keeps_its_dtype():
    def step(price, h):
        x = ((price - 1e9) / 0.01).astype(jnp.float32)
        return jax.nn.softplus(x @ W + h[h.argmax()]), price * 2, h.argmax(), h[::-1]

    check(step, 1e9 + normal(4).astype(np.float64) / 100, normal(4))


SPECS = {
    **{mode: cfc.Spec(FEATURES, HIDDEN, 2, mode) for mode in HEADS},
    **{a: cfc.Spec(FEATURES, HIDDEN, 2, activation=a, backbone_depth=2) for a in ACTIVATIONS},
    "mixed memory": cfc.Spec(FEATURES, HIDDEN, 2, "gated", mixed_memory=True),
    "wired": cfc.Spec.wired(cfc.Wiring.ncp(FEATURES, 8, 2), 2, mode="pure", mixed_memory=True),
}


@pytest.mark.parametrize("name", SPECS)
def test_a_step_of_a_cfc(name):
    spec = SPECS[name]
    params = weights_like(lambda key: cfc.init(key, spec))

    def step(state, x, dt):
        hidden, state = cfc.unroll(spec, params, x[None], dt[None], (dt > 0)[None], state)
        return cfc.readout(spec, params, hidden[0]), state

    check(step, normal(spec.state_size), normal(FEATURES, seed=1), np.float32(0.3))


def decay_init(key, input_size, hidden_size):
    return {"kernel": jax.random.normal(key, (input_size + hidden_size, hidden_size))}


def decay_step(params, state, x, dt, speed):
    goal = jnp.tanh(jnp.concatenate([x, state]) @ params["kernel"])
    return goal + (state - goal) * jnp.exp(-speed * dt)


CELLS = {
    "gru": lambda: cells.GRU,
    "lstm": lambda: cells.LSTM,
    "ltc": lambda: cells.LTC,
    "own": lambda: cells.Cell("decay", decay_init, decay_step, {"speed": 1.0}),
    "linen mgu": lambda: cells.from_flax("mgu", lambda n: linen.MGUCell(n)),
    "linen lstm": lambda: cells.from_flax("lstm", lambda n: linen.OptimizedLSTMCell(n)),
    "nnx": lambda: cells.from_flax("elman", lambda i, n, rngs: nnx.SimpleCell(i, n, rngs=rngs)),
    "nnx lstm": lambda: cells.from_flax("lstm", lambda i, n, rngs: nnx.LSTMCell(i, n, rngs=rngs)),
}


@pytest.mark.parametrize("name", CELLS)
def test_a_step_of_a_cell(name):
    cell = CELLS[name]()
    size = state_size(cell, FEATURES, HIDDEN)
    params = weights_like(lambda key: first_weights(cell, key, FEATURES, HIDDEN))

    def step(state, x, dt):
        def advance(state, inputs):
            state = next_state(cell, params, cell.hyperparameters, state, *inputs)
            return state, state[:HIDDEN]

        return lax.scan(advance, state, (x[None], dt[None]))

    check(step, normal(size), normal(FEATURES, seed=1), np.float32(0.3))


def test_the_interface():
    inputs = {"x": jax.ShapeDtypeStruct((4,), np.float32), "unused": jax.ShapeDtypeStruct((), bool)}
    model = trace(lambda x, unused: [x @ W], inputs, ["y"])
    assert [each.name for each in (*model.graph.input, *model.graph.output)] == ["x", "unused", "y"]
    assert (model.ir_version, [each.version for each in model.opset_import]) == (8, [17])


def test_a_name_twice_and_a_float64_in_32_bit_mode_are_refused():
    with pytest.raises(ConfigError, match="its own name"):
        trace(lambda h: [h], {"h": jax.ShapeDtypeStruct((4,), np.float32)}, ["h"])
    with pytest.raises(ConfigError, match="64-bit mode"):
        export(lambda x: [x], np.zeros(4))


def test_weights_are_stored_once():
    model = check(lambda x: lax.fori_loop(0, 3, lambda _, x: x @ W, x) @ W.copy(), X)
    assert [tuple(each.dims) for each in model.graph.initializer] == [W.shape]


def test_what_depends_on_weights_alone_is_evaluated():
    def step(x):
        grown = lax.while_loop(lambda w: w.max() < 5, lambda w: 2 * w, W)
        return x @ (jnp.sort(grown) + jax.random.uniform(jax.random.key(0), W.shape))

    assert operators(check(step, X)) == ["MatMul", "Identity"]


def test_what_no_result_needs_is_left_out(capsys):
    def step(x):
        jax.debug.print("stepping")
        return jax.jit(lambda x: (jnp.sin(x), jnp.sort(x @ W) + 1))(x)[:1]

    model = export(step, X)
    assert operators(model) == ["Sin", "Identity"]
    assert not model.graph.initializer
    assert not capsys.readouterr().out


def written(x):
    ref = jax.ref.new_ref(jnp.zeros_like(x))
    jax.jit(lambda ref, x: jax.ref.set(ref, ..., x))(ref, x)
    return ref[...]


@pytest.mark.parametrize(
    ("words", "function"),
    [
        ("'sort' of one array by another", lambda x: jnp.argsort(x) + 1),
        ("'while'", lambda x: lax.while_loop(lambda x: x.max() < 5, lambda x: 2 * x, x)),
        ("'and' on int32", lambda x: whole(x) & 3),
        ("'convert_element_type' on bfloat16", lambda x: x.astype(jnp.bfloat16)),
        ("'gather', with indices that depend on the inputs,", lambda x: x[x.argmax(0)]),
        ("'get' on a mutable array", written),
    ],
)
def test_anything_else_is_refused_by_name(words, function):
    with pytest.raises(ConfigError, match=f"{words} has no ONNX form here"):
        export(lambda x: [function(x)], X)
