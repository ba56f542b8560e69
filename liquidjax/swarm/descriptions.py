"""A network as a model's file has it: its weights and a description, but no code."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from liquidjax.cells import Cell
from liquidjax.errors import ConfigError, RunError
from liquidjax.networks import Network
from liquidjax.networks.cfc_unpadded import Wiring
from liquidjax.store.records import Json
from liquidjax.swarm import probes
from liquidjax.swarm.data.encoding import Encoding
from liquidjax.swarm.forms import Parser, has_own_cell, label


def describe(network: Network) -> Json:
    family, form = network.family, network.family.form
    wiring = form.get("wiring")
    own = (family, network.spec, network.params) if has_own_cell(family) else None
    return {
        "form": {name: label(value) for name, value in form.items()},
        "synapses": wiring and [matrix.astype(int).tolist() for matrix in wiring.synapses],
        "own_cell_outputs": own and probes.outputs(*own).tolist(),
        "own_cell_steps": own and probes.steps(*own),
        "spec": family.to_json(network.spec),
        "hyperparameters": {name: label(v) for name, v in network.hyperparameters.items()},
        "epochs": network.epochs,
        "trial": network.trial,
    }


def described(
    description: Json,
    weights: Sequence[np.ndarray],
    encoding: Encoding,
    cells: Sequence[Cell],
    source: object,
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
    inputs = live["wiring"].sizes[0] if "wiring" in live else spec["input_size"]
    parser = Parser(inputs, filling=encoding.filling)
    given = {key: live.get(key, value) for key, value in description["hyperparameters"].items()}
    numbers = {key: given[key] for key in parser.catalogue(form | live) if key in given}
    family = parser.particle(numbers | form | live).family
    spec = family.from_json(spec)
    params = shaped(weights, family.shapes(spec))
    if sample is None and params is None:
        raise RunError(f"{source} is damaged: its weights do not fit its description.")
    if sample is not None and (
        params is None
        or not np.allclose(probes.outputs(family, spec, params), sample, 1e-3, 1e-3)
        or probes.differ(description.get("own_cell_steps"), probes.steps(family, spec, params))
    ):
        raise ConfigError(
            f"The cell {name!r} has changed since {source} was saved. Give it as it was."
        )
    training = {name: description[name] for name in ("epochs", "trial")}
    return Network(family, spec, params, given, **training, encoding=encoding)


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
