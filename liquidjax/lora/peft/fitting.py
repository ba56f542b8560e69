"""Which tensor of a base each part of a PEFT adapter is for. Only names and shapes can tell."""

from liquidjax.errors import DataError, warn
from liquidjax.lora.adapter import Adapter
from liquidjax.lora.paths import listing
from liquidjax.lora.peft.layout import PeftAdapter
from liquidjax.lora.peft.tensor_file import FLOATS, Tensor

_REMEDY = "Use the base that the adapter was trained on."


class Catalogue:
    """A base's tensors, found by the names that PEFT gives them."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.tensors = tensors
        self._without_prefix: dict[str, list[str]] = {}
        for name in tensors:
            self._without_prefix.setdefault(name.partition(".")[2], []).append(name)

    def find(self, name: str) -> str | None:
        """Either name may lack the model's prefix, such as "transformer."."""
        for candidate in (name, name.partition(".")[2]):
            # With the module's own name taken off, "weight" would match by chance.
            if candidate in self.tensors and (candidate == name or "." in candidate):
                return candidate
        longer = self._without_prefix.get(name, [])
        if len(longer) > 1:
            raise DataError(f"The adapter's {name} could be any of {listing(longer)}. {_REMEDY}")
        return longer[0] if longer else None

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
    fitted = {}
    for name, tensor in peft.replacements.items():
        if (home := found[name]) is not None:
            old = base.tensors[home]
            can_cast = old.dtype == tensor.dtype or {old.dtype, tensor.dtype} <= FLOATS.keys()
            if old.shape != tensor.shape or not can_cast:
                raise DataError(
                    f"{peft.path} replaces {home} with {tensor.dtype} {tensor.shape}, but the base"
                    f" has {old.dtype} {old.shape}. {_REMEDY} If it was resized, save it so first."
                )
            fitted[home] = tensor
        elif peft.config.is_saved_whole(name):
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


def _home(peft: PeftAdapter, module: str, base: Catalogue) -> str:
    names = (base.find(f"{module}.{leaf}") for leaf in ("weight", "kernel", "embedding"))
    if (name := next(filter(None, names), None)) is None:
        raise DataError(
            f"{peft.path} updates {module}.weight, which the base lacks. {_REMEDY} If the tensor is"
            " tied to another, as an lm_head often is, save the base untied first."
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
