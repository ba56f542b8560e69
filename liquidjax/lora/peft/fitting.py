"""Which tensor of a base each part of a PEFT adapter is for. Only names and shapes can tell."""

import collections
from collections.abc import Iterable

from liquidjax.errors import DataError, warn
from liquidjax.lora.adapter import Adapter
from liquidjax.lora.paths import listing
from liquidjax.lora.peft.layout import PeftAdapter
from liquidjax.lora.peft.renames import common_name
from liquidjax.lora.peft.tensor_file import FLOATS, Tensor

_REMEDY = "Use the base that the adapter was trained on."
_IF_RENAMED = "If transformers renames the tensor as it loads, merge with PEFT itself."
# The modules that transformers adds to a base for a new task.
_TASK_HEADS = {
    "classifier",
    "classification_head",
    "pre_classifier",
    "pooler",
    "qa_outputs",
    "score",
}


class _Index:
    """Finds names by a key for each. Either key may lack the model's prefix, as "transformer."."""

    def __init__(self, keys: Iterable[str], names: Iterable[str]) -> None:
        self._whole, self._without_prefix = (collections.defaultdict(list) for _ in range(2))
        for key, name in zip(keys, names, strict=True):
            self._whole[key].append(name)
            self._without_prefix[key.partition(".")[2]].append(name)

    def matches(self, key: str) -> list[str]:
        shorter = key.partition(".")[2]
        # With the module's own name taken off, "weight" would match by chance.
        by_shorter = self._whole[shorter] if "." in shorter else []
        return self._whole[key] or by_shorter or self._without_prefix[key]


class Catalogue:
    """A base's tensors, found by the names that PEFT gives them."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.tensors = tensors
        self._as_stored = _Index(tensors, tensors)
        self._renamed = _Index(map(common_name, tensors), tensors)

    def find(self, name: str) -> str | None:
        found = self._as_stored.matches(name) or self._renamed.matches(common_name(name))
        if len(found) > 1:
            raise DataError(f"The adapter's {name} could be any of {listing(found)}. {_REMEDY}")
        return found[0] if found else None

    def neighbours_are_in_out(self, name: str) -> set[bool]:
        """Whether the layers beside `name` are stored `[in, out]`, where a bias gives it away."""
        parent, found = _parent(_parent(name)), set()
        for other, tensor in self.tensors.items():
            if other.endswith(".weight") and _parent(_parent(other)) == parent:
                bias = self.tensors.get(f"{_parent(other)}.bias")
                if bias and len(set(tensor.shape)) == len(tensor.shape) == 2:
                    found.add(bias.shape == tensor.shape[1:])
        return found


def updates(peft: PeftAdapter, base: Catalogue) -> Adapter:
    """The adapter by the base's names, with each update turned the way its tensor is stored."""
    homes = {path: _home(peft, _parent(path), base) for path in peft.adapter}
    if len(set(homes.values())) < len(homes):
        raise DataError(f"{peft.path} has two modules for one tensor of the base. {_REMEDY}")
    # Tables and Flax's kernels are always `[in, out]`.
    linear = {
        path: name
        for path, name in homes.items()
        if path.endswith(".kernel") and name.endswith(".weight")
    }
    in_out, fitted = _orientations(peft, linear, base), {}
    for path, name in homes.items():
        factors = peft.adapter[path] if in_out.get(path, True) else peft.adapter[path].transposed()
        if factors.shape != base.tensors[name].shape:
            raise DataError(
                f"{peft.path} updates {name} with shape {factors.shape}, but the base has"
                f" {base.tensors[name].shape}. {_REMEDY}"
            )
        fitted[name] = factors
    return fitted


def replacements(peft: PeftAdapter, base: Catalogue) -> dict[str, Tensor]:
    """The adapter's whole tensors by the base's names. A new task's head keeps its own name."""
    found = {name: base.find(name) for name in peft.replacements}
    fitted: dict[str, Tensor] = {}
    for name, tensor in peft.replacements.items():
        if (home := found[name]) is not None:
            old = base.tensors[home]
            can_cast = old.dtype == tensor.dtype or {old.dtype, tensor.dtype} <= FLOATS.keys()
            if old.shape != tensor.shape or not can_cast:
                raise DataError(
                    f"{peft.path} replaces {home} with {tensor.dtype} {tensor.shape}, but the base"
                    f" has {old.dtype} {old.shape}. {_REMEDY} If it was resized, save it so first."
                )
            if not fitted.setdefault(home, tensor).equals(tensor):
                raise DataError(f"{peft.path} has two values for the base's {home}. {_REMEDY}")
        elif peft.config.is_saved_whole(name):
            _check_new(peft, name, base)
            fitted[name] = tensor
        # PEFT saves both ends of a tied embedding, of which a base's file holds one.
        elif not any(found[other] and tensor.equals(t) for other, t in peft.replacements.items()):
            raise DataError(f"{peft.path} replaces {name}, which the base lacks. {_REMEDY}")
    return fitted


def check_tie(peft: PeftAdapter, base: Catalogue, table: str) -> None:
    """The base's files hold one `table` for the embedding and for a language head tied to it."""
    if not peft.config.predicts_tokens:
        return
    copies = {
        base.find(name)
        for name, tensor in peft.replacements.items()
        if peft.config.is_saved_whole(name) and tensor.shape == base.tensors[table].shape
    }
    if copies == {table}:
        raise DataError(
            f"{peft.path} replaces {table} but not the head that is tied to it, and the base's"
            " files hold one tensor for both. Save the base untied first, or merge with PEFT."
        )
    if not copies and any(_home(peft, _parent(path), base) == table for path in peft.adapter):
        warn(
            f"{peft.path} updates {table}, which is tied to the head. As in PEFT's own merge, the"
            " head changes too, so the result differs from the model that was trained. To avoid"
            " that, save the base untied first."
        )


def _check_new(peft: PeftAdapter, name: str, base: Catalogue) -> None:
    """Refuses to add what the base may hold under another name, since a loader would take that."""
    parts = name.split(".")
    if _TASK_HEADS.intersection(parts):
        return
    # A bias has the shape of many others, so it is judged by its module's weight.
    judged = weight if (weight := f"{_parent(name)}.weight") in peft.replacements else name
    shape = peft.replacements[judged].shape
    alike = [
        other
        for other, tensor in base.tensors.items()
        if tensor.shape == shape and _layer_numbers(other) == _layer_numbers(name)
    ]
    # A language head that is tied is left out of the files, and has the shape of the embedding.
    may_be_tied = len(alike) == 1 and len(shape) == 2 and peft.config.predicts_tokens
    is_in_a_layer = _layer_numbers(name) and any(p.startswith(f"{parts[0]}.") for p in peft.adapter)
    if is_in_a_layer or (alike and not may_be_tied):
        suspects = f", such as {listing(alike)}" if alike else ""
        raise DataError(
            f"{peft.path} replaces {name}, which the base lacks or holds under another"
            f" name{suspects}. {_REMEDY} {_IF_RENAMED}"
        )


def _layer_numbers(name: str) -> list[str]:
    return [part for part in name.split(".") if part.isdigit()]


def _home(peft: PeftAdapter, module: str, base: Catalogue) -> str:
    names = (base.find(f"{module}.{leaf}") for leaf in ("weight", "kernel", "embedding"))
    if (name := next(filter(None, names), None)) is None:
        raise DataError(
            f"{peft.path} updates {module}.weight, which the base lacks. {_REMEDY} If the tensor is"
            " tied to another, as an lm_head often is, save the base untied first."
            f" {_IF_RENAMED}"
        )
    if (dtype := base.tensors[name].dtype) not in FLOATS:
        raise DataError(f"{name} is {dtype}, which cannot hold an update. Use an unquantized base.")
    return name


def _orientations(peft: PeftAdapter, homes: dict[str, str], base: Catalogue) -> dict[str, bool]:
    """Whether each linear layer is stored `[in, out]`.

    PEFT goes by a layer's class, and saves one `fan_in_fan_out`: that of the last layer it met. So
    shapes decide where they can, and the flag is believed for square layers if nothing belies it.
    """
    flag = peft.config.options["fan_in_fan_out"]
    in_out, squares = {}, []
    for path, name in homes.items():
        shape, stored = peft.adapter[path].shape, base.tensors[name].shape
        in_out[path] = flag if (stored == shape) == (stored == shape[::-1]) else stored == shape
        if stored == shape == shape[::-1]:
            squares.append(name)
    is_mixed = any(way != flag for way in in_out.values())
    for name in squares:
        if is_mixed or base.neighbours_are_in_out(name) == {not flag}:
            raise DataError(
                f"Cannot tell which way round the square {name} is stored: {peft.path} has"
                f" fan_in_fan_out={flag}, and other layers' shapes say the opposite. Correct that"
                " option; if the adapter mixes Linear and Conv1D layers, merge it with PEFT itself."
            )
    return in_out


def _parent(name: str) -> str:
    return name.rpartition(".")[0]
