"""What is done with saved adapters, ours or PEFT's: inspecting, merging, combining, exporting."""

import dataclasses
import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from liquidjax import lora
from liquidjax.errors import ConfigError, RunError, warn
from liquidjax.forecast.forecasting import adapted
from liquidjax.forecast.forecasting.forecaster import is_run, load_model, model_path
from liquidjax.lora.adapter import Adapter
from liquidjax.lora.merging import MergeReport
from liquidjax.lora.paths import listing
from liquidjax.lora.peft.layout import is_peft, write_peft
from liquidjax.lora.record import Record
from liquidjax.market.times import iso
from liquidjax.store import models
from liquidjax.store.atomic import check_apart, check_vacant, creating
from liquidjax.store.paths import local_path
from liquidjax.store.runs import RunFolder

_Path = str | os.PathLike
_PEFT_LABELS = ("base_model_name_or_path", "task_type", "auto_mapping")


def inspect(path: _Path) -> dict[str, Any]:
    """Where an adapter comes from, and the analysis of each of its targets."""
    if is_peft(path):
        peft = lora.read_peft(path)
        name = peft.config.options.get("base_model_name_or_path")
        origin = {"layout": "peft", "base": {"name": name, "sha256": None}, "metadata": {}}
        return origin | _contents(peft.adapter) | {"replaces": sorted(peft.replacements)}
    record = lora.load(path)
    base = {"name": record.base.name, "sha256": record.base.sha256}
    origin = {"layout": "liquidjax", "base": base, "metadata": record.metadata}
    return origin | _contents(record.adapter) | {"replaces": []}


def merge(
    base: _Path, adapters: Sequence[_Path], scales: Sequence[float], out: _Path, scale: float = 1.0
) -> MergeReport:
    """Merges our adapters into a run's model, or PEFT's into safetensors."""
    if not is_run(base):
        return lora.merge_safetensors(base, adapters, out, scales, scale=scale)
    out, source = _destination(out, [model_path(base), *adapters]), RunFolder(base)
    model = load_model(base)
    records = [adapted.restore(model, path) for path in adapters]
    model, report = adapted.merge(model, records, scales, scale)
    _warn_of_overlap(adapters, records, [own * scale for own in scales])
    origins = [
        {"path": str(path), "scale": own * scale, "last_seen": record.metadata.get("last_seen")}
        for path, own, record in zip(adapters, scales, records, strict=True)
    ]
    # A model's folder alone has no config to pass on.
    stored = source.require_manifest() if (source.path / "config.json").exists() else None
    with creating(out) as fresh:
        models.write((folder := RunFolder(fresh)).model, model.stored())
        if stored is not None:
            origins = stored.get("adapters", []) + origins
            folder.write_manifest({**stored, "command": "merge", "adapters": origins})
    return report


def combine(
    adapters: Sequence[_Path], scales: Sequence[float], out: _Path, rank: int | None = None
) -> dict[str, tuple[int, float]]:
    """Writes one adapter in the layout that they share. Returns each target's rank and error."""
    out = _destination(out, adapters)
    in_peft = [path for path in adapters if is_peft(path)]
    if in_peft and len(in_peft) < len(adapters):
        ours = next(path for path in adapters if path not in in_peft)
        lora.load(ours)  # A mistyped path is no layout.
        raise ConfigError(f"{in_peft[0]} is in PEFT's format, and {ours} is not. Export it first.")
    combined, errors = (_combine_peft if in_peft else _combine_records)(adapters, scales, out, rank)
    return {path: (factors.rank, errors[path]) for path, factors in combined.items()}


def export(adapter: _Path, out: _Path, fan_in_fan_out: bool = False) -> None:
    """Writes one of our adapters in PEFT's format."""
    out = _destination(out, [adapter])
    if is_peft(adapter):
        raise ConfigError(f"{adapter} is in PEFT's format already.")
    record = lora.load(adapter)
    lora.export_peft(out, record.adapter, base_name=record.base.name, fan_in_fan_out=fan_in_fan_out)


def _combine_records(
    paths: Sequence[_Path], scales: Sequence[float], out: Path, rank: int | None
) -> tuple[Adapter, dict[str, float]]:
    records = [lora.load(path) for path in paths]
    base = records[0].base
    for path, record in zip(paths, records, strict=True):
        if wrong := base.differences(record.base):
            raise RunError(
                f"{path} belongs to another base than {paths[0]}: {listing(wrong, '; ')}."
                " Combine adapters of one base."
            )
    combined, errors = lora.combine([record.adapter for record in records], scales, rank=rank)
    _warn_of_overlap(paths, records, scales)
    # Their holdouts' figures say nothing of their sum, so only time and symbol are passed on.
    notes = {"symbol": symbol} if (symbol := adapted.symbol_of(records)) else {}
    if (seen := adapted.last_seen(records)) is not None:
        notes["last_seen"] = iso(seen)
        for path, record in zip(paths, records, strict=True):
            adapted.warn_if_undated(path, record)
    with creating(out) as fresh:
        lora.save(fresh, Record(combined, base, notes))
    return combined, errors


def _combine_peft(
    paths: Sequence[_Path], scales: Sequence[float], out: Path, rank: int | None
) -> tuple[Adapter, dict[str, float]]:
    pefts = [lora.read_peft(path) for path in paths]
    for peft in pefts:
        if peft.replacements:
            raise ConfigError(
                f"{peft.path} also replaces {listing(peft.replacements)} outright, which a sum of"
                " updates cannot hold. Use `adapter merge`, which takes several adapters."
            )
    first, *others = (peft.config.options for peft in pefts)
    if any(other["fan_in_fan_out"] != first["fan_in_fan_out"] for other in others):
        raise ConfigError("The adapters differ in fan_in_fan_out. Combine adapters of one base.")
    combined, errors = lora.combine([peft.adapter for peft in pefts], scales, rank=rank)
    if len(bases := {str(o["base_model_name_or_path"]) for o in (first, *others)} - {""}) > 1:
        warn(f"The adapters name different bases: {listing(sorted(bases))}. Are they one model?")
    # PEFT's Auto classes find the model by these.
    labels = {name: first[name] or None for name in _PEFT_LABELS}
    write_peft(out, combined, first["fan_in_fan_out"], labels)
    return combined, errors


def _warn_of_overlap(
    paths: Sequence[_Path], records: Sequence[Record], scales: Sequence[float]
) -> None:
    """A continued adapter holds the earlier one's update. A blend of them is fine; a sum is not."""
    given = zip(paths, map(adapted.lineage, records), scales, strict=True)
    for (earlier, older, x), (later, newer, y) in itertools.permutations(given, 2):
        if older[-1] in newer[:-1] and min(x, y) > 0 and round(x + y, 6) > 1:
            warn(
                f"{later} continues {earlier}, so what they share is counted twice. Give only"
                f" {later}, or scales that add up to 1."
            )


def _destination(out: _Path, inputs: Sequence[_Path]) -> Path:
    out = local_path(out)
    check_apart(out, (local_path(path) for path in inputs))
    check_vacant(out)
    return out


def _contents(adapter: Adapter) -> dict[str, Any]:
    arrays = [part for factors in adapter.values() for part in (factors.a, factors.b)]
    return {
        "parameters": sum(array.size for array in arrays),
        "bytes": sum(array.nbytes for array in arrays),
        "targets": {
            path: {"shape": list(adapter[path].shape), **dataclasses.asdict(analysis)}
            for path, analysis in lora.analyse(adapter).items()
        },
    }
