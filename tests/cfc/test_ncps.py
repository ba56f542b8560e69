"""Against ncps's own PyTorch module."""

import jax
import numpy as np
import pytest

from liquidjax import LiquidJaxError, cfc

torch = pytest.importorskip("torch", reason="needs PyTorch")
ncps = pytest.importorskip("ncps.torch", reason="needs ncps")
wirings = pytest.importorskip("ncps.wirings", reason="needs ncps")

CASES = [
    {"units": 6},
    {"units": 6, "mode": "no_gate", "activation": "silu", "backbone_layers": 2, "proj_size": 2},
    {"units": 6, "mode": "pure", "activation": "gelu", "backbone_units": 4, "mixed_memory": True},
    {"units": 6, "activation": "relu", "backbone_layers": 4, "backbone_dropout": 0.2},
    {"units": 6, "activation": "tanh", "backbone_units": 6, "mixed_memory": True, "proj_size": 3},
    {"units": 6, "backbone_layers": 0, "proj_size": 1},
    {"units": 6, "backbone_layers": 0, "mode": "pure"},
    {"units": lambda: wirings.AutoNCP(14, 3)},
    {"units": lambda: wirings.AutoNCP(14, 3), "mode": "no_gate", "proj_size": 2},
    {"units": lambda: wirings.AutoNCP(14, 3), "mode": "pure", "mixed_memory": True},
    {"units": lambda: wirings.Random(7, sparsity_level=0.5)},
]


def module(units=6, **options):
    torch.manual_seed(0)
    return ncps.CfC(4, units() if callable(units) else units, **options).eval()


@pytest.mark.parametrize("case", CASES)
def test_outputs_and_gradients_match_at_irregular_times(case):
    theirs, rng = module(**case), np.random.default_rng(0)
    x, dt = rng.normal(size=(20, 4)).astype("f"), rng.exponential(size=20).astype("f")
    given = {name: case[name] for name in ("mode", "activation") if name in case}
    arrays = {name: value.numpy() for name, value in theirs.state_dict().items()}
    spec, params = cfc.from_ncps(arrays, **given)

    inputs = [torch.tensor(array, requires_grad=True) for array in (x, dt)]
    outputs, state = theirs(inputs[0], timespans=inputs[1])
    direction = rng.normal(size=outputs.shape).astype("f")
    (outputs * torch.tensor(direction)).mean().backward()

    def ours(params, x, dt):
        hidden, state = cfc.unroll(spec, params, x, dt)
        outputs = cfc.readout(spec, params, hidden)
        return (outputs * direction).mean(), (outputs, state)

    gradients, results = jax.jit(jax.grad(ours, (0, 1, 2), has_aux=True))(params, x, dt)
    state = torch.cat(state) if isinstance(state, tuple) else state
    # Importing is linear, so it also carries gradients over. Masks have none, and stay.
    by_name = {name: p if p.grad is None else p.grad for name, p in theirs.named_parameters()}
    expected = (outputs, state), (cfc.from_ncps(by_name, **given)[1], *(a.grad for a in inputs))
    pairs = zip(*map(jax.tree.leaves, ((results, gradients), expected)), strict=True)
    for seen, wanted in pairs:
        wanted = wanted.detach() if isinstance(wanted, torch.Tensor) else wanted
        np.testing.assert_allclose(seen, wanted, rtol=0, atol=1e-5)
    assert min(np.abs(leaf).max() for leaf in jax.tree.leaves(gradients)) > 1e-5


def test_bfloat16_weights_come_over_exactly():
    half = module().bfloat16()
    ours = cfc.from_ncps(half.state_dict())[1]
    widened = cfc.from_ncps(half.float().state_dict())[1]
    np.testing.assert_array_equal(cfc.flatten(ours), cfc.flatten(widened))


def test_a_wiring_of_ncps_is_pointed_to_the_importer():
    with pytest.raises(LiquidJaxError, match="from_ncps"):
        cfc.Wiring(wirings.AutoNCP(14, 3))


def test_it_is_found_inside_a_larger_model():
    inner = module(proj_size=2)
    outer = torch.nn.ModuleDict({"embed": torch.nn.Linear(9, 4), "rnn": inner})
    found, alone = (cfc.from_ncps(model.state_dict()) for model in (outer, inner))
    assert found[0] == alone[0] == cfc.Spec(4, 6, 2, "gated", backbone_width=128)
    np.testing.assert_array_equal(cfc.flatten(found[1]), cfc.flatten(alone[1]))


@pytest.mark.parametrize(
    ("change", "mode", "cause"),
    [
        (lambda d: d, "pure", "no w_tau"),
        (lambda d: module(mode="pure").state_dict(), "default", "must be .pure"),
        (lambda d: d, "tau", "mode must be one of"),
        (lambda d: {"epoch": 3, "state_dict": d}, "default", "'epoch', 'state_dict'"),
        (lambda d: {}, "default", "ff1.weight"),
        (lambda d: module(), "default", "state_dict"),
        (lambda d: d | {"norm.weight": np.ones(3)}, "default", "norm.weight"),
        (lambda d: d | {"rnn_cell.ff2.bias": np.ones(3)}, "default", "do not fit"),
        (lambda d: {k: d[k] for k in d if "time_b" not in k}, "default", "lacks rnn_cell.time_b"),
        (lambda d: {f"{n}.{k}": d[k] for k in d for n in "ab"}, "default", "one of"),
    ],
)
def test_mistakes_are_named(change, mode, cause):
    with pytest.raises(LiquidJaxError, match=cause):
        cfc.from_ncps(change(dict(module().state_dict())), mode)
