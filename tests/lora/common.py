import json

import jax
import numpy as np
import safetensors.numpy

from liquidjax import cfc, lora
from liquidjax.cfc import parameters

SPEC = cfc.Spec(3, 6, 1, backbone_depth=2, tau_min=0.5, tau_max=8.0)


def network(seed=0, dtype=np.float32):
    rng = np.random.default_rng(seed)
    return {
        name: {part: (rng.normal(size=shape) / 3).astype(dtype) for part, shape in layer.items()}
        for name, layer in parameters.shapes(SPEC).items()
    }


def trained(weights, rank=4, seed=0, **settings):
    """An adapter as training might leave it: neither factor is zero."""
    rng = np.random.default_rng(seed)
    shapes = jax.eval_shape(lambda: lora.init(jax.random.key(0), weights, rank, **settings))
    return jax.tree.map(lambda x: (rng.normal(size=x.shape) / 8).astype(x.dtype), shapes)


def update(factors):
    """`s A B` in float64."""
    rank = factors.a.shape[1]
    scale = factors.alpha / (np.sqrt(rank) if factors.rslora else rank)
    return scale * np.asarray(factors.a).astype(float) @ np.asarray(factors.b).astype(float)


def bits(tree):
    return jax.tree.map(lambda x: (x.dtype, x.shape, np.asarray(x).tobytes()), tree)


def contents(folder):
    """Everything under a folder, hidden or not, to show that a refusal wrote nothing."""
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def write_peft(folder, tensors, **options):
    """A PEFT adapter made by hand, of rank 2 and scale 3."""
    folder.mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 6} | options
    (folder / "adapter_config.json").write_text(json.dumps(config))
    named = {f"base_model.model.{name}": values for name, values in tensors.items()}
    safetensors.numpy.save_file(named, folder / "adapter_model.safetensors")
    return folder
