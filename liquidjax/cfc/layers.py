"""Which layers a network has, and their sizes.

    input, recurrent        the first affine map of `[x, h]`, in its parts for x and for h (no bias)
    backbone_1, ...         the later backbone layers
    heads                   the maps that the update takes, side by side. Without a backbone there
                            is none, and the first map gives them
    level, leak             A and w of mode "pure": a bias and no kernel
    memory_input, memory    mixed memory's four maps of `[x, h]`
    readout                 present if the spec has an `output_size`

A wiring's later cells have their own: `input_1`, `recurrent_1`, and so on.
"""

from typing import NamedTuple

from jaxtyping import Array, Int

from liquidjax.cfc.spec import HEADS, Spec

Size = Int[Array, ""] | int

# Each block of each kernel has a random stream, whose number must not depend on any size.
_MEMORY_STREAMS, _DIRECT_STREAMS = 1000, 1008
ROWS_A_STREAM = 2**20


class Layout(NamedTuple):
    """One layer: `blocks` maps side by side, each from `inputs` (None: no kernel) to `outputs`."""

    inputs: Size | None
    outputs: Size
    blocks: int = 1
    fan_in: Size = 1
    stream: int = 0
    bias: float | None = 0.0  # Its first value, if there is one.


def in_cell(name: str, cell: int) -> str:
    return f"{name}_{cell}" if cell else name


def layouts(
    spec: Spec, hidden: Size | None = None, width: Size | None = None, inputs: Size | None = None
) -> dict[str, Layout]:
    """`hidden`, the backbone's `width` and `inputs`, which may be traced, override the spec's."""
    hidden = spec.hidden_size if hidden is None else hidden
    width = spec.backbone_size if width is None else width
    heads, layers = HEADS[spec.mode], {}

    def split(names: list[str], x: Size, h: Size, outputs: Size, blocks: int, stream: int) -> None:
        layers[names[0]] = Layout(x, outputs, blocks, x + h, stream)
        layers[names[1]] = Layout(h, outputs, blocks, x + h, stream + blocks, bias=None)

    below = spec.input_size if inputs is None else inputs
    if spec.mixed_memory:
        split(["memory_input", "memory"], below, hidden, hidden, 4, _MEMORY_STREAMS)
    for cell, units in enumerate([hidden] if spec.wiring is None else spec.layer_sizes):
        names = [in_cell("input", cell), in_cell("recurrent", cell)]
        if spec.backbone_depth:
            split(names, below, units, width, 1, 0)
            for i in range(1, spec.backbone_depth):
                layers[f"backbone_{i}"] = Layout(width, width, 1, width, 2 + heads + i)
            layers["heads"] = Layout(width, units, heads, width, 3)
        else:
            split(names, below, units, units, heads, _DIRECT_STREAMS + 2 * heads * cell)
        if spec.mode == "pure":
            layers[in_cell("level", cell)] = Layout(None, units, bias=1.0)
            layers[in_cell("leak", cell)] = Layout(None, units)
        below = units
    if spec.output_size is not None:
        layers["readout"] = Layout(below, spec.output_size, 1, below, 2)
    return layers


def shapes(
    spec: Spec, hidden: Size | None = None, width: Size | None = None, inputs: Size | None = None
) -> dict[str, dict[str, tuple]]:
    def parts(layout: Layout) -> dict[str, tuple]:
        columns = layout.blocks * layout.outputs
        kernel = {} if layout.inputs is None else {"kernel": (layout.inputs, columns)}
        return kernel | ({} if layout.bias is None else {"bias": (columns,)})

    return {name: parts(layout) for name, layout in layouts(spec, hidden, width, inputs).items()}
