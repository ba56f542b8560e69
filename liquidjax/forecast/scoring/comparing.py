"""Sets finished runs side by side, and allows for how many met the same holdout."""

import collections
import json
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special
from scipy.sparse import csgraph

from liquidjax import config
from liquidjax.errors import ConfigError
from liquidjax.market.scoring import statistics
from liquidjax.market.scoring.verdict import is_significant
from liquidjax.report.comparison import FIGURES, comparison_text
from liquidjax.store.paths import local_path
from liquidjax.store.records import Json
from liquidjax.store.runs import WALK_MANIFEST, RunFolder
from liquidjax.store.walks import WalkFolder

_IDLE = ("seed", "monitor.", "sensitivity.", "swarm.")  # The last three change no model.


class Comparison:
    """What `compare` found. Printed, it shows the runs of each holdout, and their verdicts.

    Attributes:
        summary: `holdouts`, each with its `runs`, its count of `looks` and its spread over `seeds`.
    """

    def __init__(self, summary: dict[str, Any]) -> None:
        self.summary: dict[str, Any] = summary

    def __repr__(self) -> str:
        return comparison_text(self.summary)


class _Run(NamedTuple):
    """A finished run. `market` has whatever shows that another run's bars are of the same one."""

    name: str
    summary: Json
    settings: Json
    market: set[str]
    first: pd.Timestamp
    last: pd.Timestamp

    def shares_holdout(self, other: "_Run") -> bool:
        overlaps = self.first <= other.last and other.first <= self.last
        return overlaps and not self.market.isdisjoint(other.market)


def compare(*runs: str | os.PathLike) -> Comparison:
    """Sets runs side by side, and corrects the p-values of those that share a holdout.

    Args:
        *runs: Finished runs or walk-forwards. Give all that you tried, and not only the best.

    Returns:
        Its `.summary`. Printed, it shows each run's figures, and the verdicts that still stand.

    Examples:
        >>> other = liquidjax.train(market.simulate(8000).bars, workdir="runs/other")
        >>> table = str(liquidjax.compare("runs/example", other))
    """
    if not runs or not all(isinstance(run, str | os.PathLike) for run in runs):
        raise ConfigError("Give each run or its folder as an argument: compare(first, second).")
    found = list(map(_read, {local_path(run).resolve(): run for run in runs}.values()))
    links = np.array([[one.shares_holdout(other) for other in found] for one in found])
    _, groups = csgraph.connected_components(links)
    holdouts = collections.defaultdict(list)
    for group, run in zip(groups, found, strict=True):
        holdouts[group].append(run)
    return Comparison({"holdouts": list(map(_of_holdout, holdouts.values()))})


def _read(path: str | os.PathLike) -> _Run:
    folder = WalkFolder(path) if (local_path(path) / WALK_MANIFEST).is_file() else RunFolder(path)
    summary, stored = folder.require_summary(), folder.require_manifest()
    data, times = summary.get("data", stored["data"]), folder.read_table(folder.holdout)["time"]
    symbols = filter(None, data.get("symbols", [data["symbol"]]))
    market = {symbol.partition(".")[0].casefold() for symbol in symbols}  # A future's product.
    settings = config.flatten(stored["config"]) | {"data": data["fingerprint"][:8]}
    settings |= {"command": stored["command"], **stored.get("walk", {})}
    market = market or {str(own) for own in (data["path"], data.get("last_close")) if own}
    return _Run(os.fspath(path), summary, settings, market, times.min(), times.max())


def _of_holdout(runs: Sequence[_Run]) -> Json:
    looks = sum(run.summary.get("holdout_scored", 1) for run in runs)
    tests = np.array([_p_values(run.summary["holdout"]) for run in runs])
    corrected = np.column_stack([statistics.holm(column, looks) for column in tests.T])
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    differing = [key for key in keys if len({repr(run.settings.get(key)) for run in runs}) > 1]

    def record(run: _Run, own: float, of_skill: float, of_edge: float) -> Json:
        verdict, figures = run.summary["verdict"], run.summary["holdout"]
        is_tested = figures["p_value"] is not None and not verdict["text"].startswith("No verdict")
        skill = verdict["skill"] and is_significant(of_skill)
        return {
            "run": run.name,
            "target": {"horizon": run.settings["target.horizon"]} | run.summary["target"],
            "settings": {key: run.settings.get(key) for key in differing},
            "figures": {name: figures[name] for name in FIGURES if name in figures},
            "p_value": own if is_tested else None,
            "corrected_p_value": of_skill if is_tested else None,
            "alone": verdict,
            "skill": skill,
            "edge": skill and verdict["edge"] and is_significant(of_edge),
        }

    each = zip(runs, tests[:, 0].tolist(), corrected.tolist(), strict=True)
    return {
        "first_time": min(run.first for run in runs).isoformat().replace("+00:00", "Z"),
        "last_time": max(run.last for run in runs).isoformat().replace("+00:00", "Z"),
        "looks": looks,
        "runs": [record(run, own, *both) for run, own, both in each],
        "seeds": _over_seeds(runs),
    }


def _p_values(figures: Json) -> tuple[float, float]:
    """Of skill and of an edge. Each needs all of its tests, so it has the worst one's."""

    def worst(*p_values: float | None) -> float:
        return max(1.0 if p is None else p for p in p_values)

    psr, alpha_t = figures.get("psr"), figures.get("alpha_t")
    of_profit = None if psr is None else 1 - psr
    of_alpha = None if alpha_t is None else min(1.0, 2 * float(special.ndtr(-alpha_t)))
    return worst(figures["p_value"], figures.get("hodrick_p_value", 0)), worst(of_profit, of_alpha)


def _over_seeds(runs: Sequence[_Run]) -> list[Json]:
    """For each set of runs that differ in their seed alone."""
    alike = collections.defaultdict[str, dict[int, _Run]](dict)
    for run in runs:
        fixed = {key: own for key, own in run.settings.items() if not key.startswith(_IDLE)}
        alike[json.dumps(fixed, sort_keys=True)].setdefault(run.settings["seed"], run)

    def spread(group: Sequence[_Run]) -> Json:
        table = pd.DataFrame([run.summary["holdout"] for run in group]).filter(FIGURES)
        table = table.astype(float)
        table["sharpe"] = table["sharpe"].mask(table["total_pnl_bps"] == 0, 0)  # It never traded.
        table = table.dropna(axis=1)
        figures = table.agg(["mean", "std", "min", "max"]).to_dict() if table.size else {}
        return {"runs": [run.name for run in group], "figures": figures}

    return [spread(list(group.values())) for group in alike.values() if len(group) > 1]
