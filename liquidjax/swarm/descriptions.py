"""A network as a model's file has it: its weights and a description, but no code."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PyTree

from liquidjax.cells import BUILT_IN, Cell
from liquidjax.errors import ConfigError, RunError
from liquidjax.networks import Family, Network, Spec, Steps
from liquidjax.networks.cfc_unpadded import Wiring
from liquidjax.store.records import Json
from liquidjax.swarm.forms import Parser, label


def describe(network: Network) -> Json:
    family, form = network.family, network.family.form
    wiring = form.get("wiring")
    sample = sample_outputs(family, network.spec, network.params) if has_own_cell(family) else None
    return {
        "form": {name: label(value) for name, value in form.items()},
        "synapses": wiring and [matrix.astype(int).tolist() for matrix in wiring.synapses],
        "own_cell_outputs": None if sample is None else sample.tolist(),
        "spec": family.to_json(network.spec),
        "hyperparameters": {name: label(v) for name, v in network.hyperparameters.items()},
        "epochs": network.epochs,
        "trial": network.trial,
    }


def described(
    description: Json, weights: Sequence[np.ndarray], cells: Sequence[Cell], source: object
) -> Network:
    """The inverse of `describe`. `cells` are the user's; `source` names the file in an error."""
    form, sample, spec = (description[key] for key in ("form", "own_cell_outputs", "spec"))
    name, live = form["cell"], dict[str, Any]()
    if sample is not None:
        live["cell"] = next((cell for cell in cells if getattr(cell, "name", None) == name), None)
        if live["cell"] is None:
            raise ConfigError(
                f"{source} holds your cell {name!r}, but not its code. Give it as cell=."
            )
    if description["synapses"]:
        live["wiring"] = Wiring(description["synapses"])
    parser = Parser(live["wiring"].sizes[0] if "wiring" in live else spec["input_size"])
    given = {key: live.get(key, value) for key, value in description["hyperparameters"].items()}
    numbers = {key: given[key] for key in parser.catalogue(form | live) if key in given}
    family = parser.particle(numbers | form | live).family
    spec = family.from_json(spec)
    params = shaped(weights, family.shapes(spec))
    if sample is None and params is None:
        raise RunError(f"{source} is damaged: its weights do not fit its description.")
    if sample is not None and (
        params is None or not np.allclose(sample_outputs(family, spec, params), sample, 1e-3, 1e-3)
    ):
        raise ConfigError(
            f"The cell {name!r} has changed since {source} was saved. Give it as it was."
        )
    return Network(family, spec, params, given, description["epochs"], description["trial"])


def named_weights(network: Network) -> dict[str, np.ndarray]:
    """By names that sort as the pytree's leaves do."""
    leaves = enumerate(jax.tree.leaves_with_path(network.params))
    return {
        f"{place:06}/{jax.tree_util.keystr(path, simple=True, separator='.')}": np.asarray(leaf)
        for place, (path, leaf) in leaves
    }


def shaped(weights: Sequence[np.ndarray], shapes: PyTree) -> PyTree | None:
    """The stored leaves, in order, as the pytree `shapes`. None if they do not fit it."""
    wanted, tree = jax.tree.flatten(shapes)
    if [leaf.size for leaf in weights] != [leaf.size for leaf in wanted]:
        return None
    return jax.tree.unflatten(tree, map(np.reshape, weights, (leaf.shape for leaf in wanted)))


def has_own_cell(family: Family) -> bool:
    cell = family.form["cell"]
    return isinstance(cell, Cell) and cell not in BUILT_IN.values()


def sample_outputs(family: Family, spec: Spec, params: PyTree | None) -> Float[np.ndarray, " n"]:
    """A network's outputs for a fixed sequence: what tells one cell's code from another's.

    Without `params`, they are those of its first weights.
    """
    rng, [traced] = np.random.RandomState(0), family.traced(spec, [spec])
    x, dt = rng.normal(size=(4, spec.input_size)), rng.uniform(0.5, 2, 4)

    def outputs(params: PyTree | None) -> jax.Array:
        params = family.init(jax.random.key(0), spec, traced) if params is None else params
        steps = Steps(jnp.asarray(x), jnp.asarray(dt))
        return family.scan(spec, params, traced, jnp.zeros(spec.state_size), steps)[0]

    with jax.default_matmul_precision("highest"):
        return np.asarray(jax.jit(outputs)(params), float)[:, :4].ravel()
