"""Merging PEFT adapters into safetensors files that need not fit in memory."""

import dataclasses
import os
from collections.abc import Iterator, Sequence

import numpy as np

from liquidjax.errors import ConfigError, DataError, warn
from liquidjax.lora.adapter import Factors, shares, weighted
from liquidjax.lora.merging import MergeReport, check_range, fold
from liquidjax.lora.paths import listing
from liquidjax.lora.peft import fitting, tensor_file
from liquidjax.lora.peft.layout import PeftAdapter, read_peft
from liquidjax.lora.peft.model_files import ModelFiles
from liquidjax.lora.peft.tensor_file import FLOATS, Tensor
from liquidjax.store.atomic import check_apart, creating
from liquidjax.store.paths import local_path

_Path = str | os.PathLike


def merge_safetensors(
    base: _Path,
    adapters: _Path | Sequence[_Path],
    out: _Path,
    scales: Sequence[float] | None = None,
    *,
    scale: float = 1.0,
) -> MergeReport:
    """Folds PEFT adapters into a model's files, a few rows at a time.

    Every tensor keeps its dtype, and every file its metadata. `out` appears whole or not at all.

    Args:
        base: A safetensors file, an index of shards, or a model's folder.
        adapters: The folder of one, or of each.
        out: A new file if `base` is a lone safetensors file. Otherwise a new folder, which also
            gets the config and tokenizer files of `base`.
        scales: A factor for each adapter's update. Default: 1.
        scale: A factor for all of them.

    Returns:
        A report of what changed.
    """
    folders = [adapters] if isinstance(adapters, str | os.PathLike) else adapters
    base, out = local_path(base), local_path(out)
    model, pefts = ModelFiles.open(base), [read_peft(folder) for folder in folders]
    shards = [shard.path for shard in model.shards]
    check_apart(out, [model.folder or base, *shards, *(peft.path for peft in pefts)])
    if model.folder is None and out.is_dir():
        raise ConfigError(f"{out} is a folder, and a lone file merges into a file. Name one.")

    tensors = model.tensors
    catalogue = fitting.Catalogue(tensors)
    terms = weighted([fitting.updates(peft, catalogue) for peft in pefts], scales, scale)
    whole = _replacements(pefts, shares(len(pefts), scales, scale), catalogue)
    if (table := model.tied_table()) is not None:
        for peft in pefts:
            fitting.check_tie(peft, catalogue, table)
    added = {name: tensor for name, tensor in whole.items() if name not in tensors}
    if added:
        warn(
            f"The base has no {listing(added)}, so the merge adds them. Load it as the class that"
            " was trained, and with tie_word_embeddings off if one of them was tied."
        )
    rewrites = {
        name: _Rewrite(name, old, whole.get(name, old), terms.get(name, []))
        for name, old in tensors.items()
        if name in terms or name in whole
    }
    with creating(out) as fresh:
        model.write(fresh, rewrites, added)

    after = [*tensors.values(), *added.values()]
    inputs = [*tensors.values(), *(t for peft in pefts for t in peft.replacements.values())]
    factor_bytes = sum(f.a.nbytes + f.b.nbytes for own in terms.values() for _, f in own)
    changed = sum(rewrite.changed for rewrite in rewrites.values())
    return MergeReport(
        tensors=tuple(sorted([*rewrites, *added])),
        parameters=sum(tensor.size for tensor in after),
        parameters_changed=changed + sum(tensor.size for tensor in added.values()),
        bytes_before=sum(tensor.nbytes for tensor in inputs) + factor_bytes,
        bytes_after=sum(tensor.nbytes for tensor in after),
    )


@dataclasses.dataclass
class _Rewrite:
    """The new bytes of the tensor `old`: `start` plus the updates. It counts what they change."""

    name: str
    old: Tensor
    start: Tensor
    terms: list[tuple[float, Factors]]
    changed: int = 0

    def __iter__(self) -> Iterator[bytes]:
        if self.old.dtype not in FLOATS:  # A replaced counter, such as a batch norm's.
            self.changed = 0 if self.start.equals(self.old) else self.old.size
            yield from self.start.pieces()
            return
        width = self.old.shape[1] if self.terms else 1
        step = width * max(1, tensor_file.PIECE_BYTES // (4 * width))
        for begin in range(0, self.old.size, step):
            end = min(begin + step, self.old.size)
            old = self.old.values(begin, end)
            new = old if self.start is self.old else self._replacement(begin, end)
            if self.terms:
                rows = slice(begin // width, end // width)
                terms = [(c, dataclasses.replace(f, a=f.a[rows])) for c, f in self.terms]
                new = fold(new.reshape(-1, width), terms).ravel()
            with np.errstate(over="ignore"):
                new = new.astype(old.dtype, copy=False)
            check_range(self.name, old, new)
            self.changed += int((new != old).sum())
            yield new.tobytes()

    def _replacement(self, begin: int, end: int) -> np.ndarray:
        values = self.start.values(begin, end)
        if np.isnan(values).any():
            raise DataError(f"{self.start.file} holds NaN for {self.name}. Train it again.")
        # Never narrower than the base, so that the sum is rounded only once.
        return values if self.start.dtype == "F64" else values.astype(np.float32)


def _replacements(
    pefts: list[PeftAdapter], scales: list[float], base: fitting.Catalogue
) -> dict[str, Tensor]:
    whole: dict[str, Tensor] = {}
    for peft, scale in zip(pefts, scales, strict=True):
        # PEFT saves an adapted embedding's table even when it is the base's own.
        own = {
            name: tensor
            for name, tensor in fitting.replacements(peft, base).items()
            if name not in base.tensors or not tensor.equals(base.tensors[name])
        }
        if clashes := [name for name in own if name in whole and not own[name].equals(whole[name])]:
            raise DataError(
                f"{peft.path} and an earlier adapter replace {listing(clashes)} with different"
                " values, and only one can. Merge them one after the other; the last then wins."
            )
        if own and scale != 1:
            warn(f"{peft.path} replaces {listing(own)} outright: its scale does not apply there.")
        whole |= own
    return whole
