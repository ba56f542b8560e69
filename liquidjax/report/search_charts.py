"""The charts of any search: its progress, its hyperparameters and its training."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullLocator

from liquidjax.report import drawing
from liquidjax.report.drawing import BAD, FAINT, OURS, Chart
from liquidjax.report.results import Summary
from liquidjax.search.effects import Effect
from liquidjax.search.space import Choice, Dimension, MixedSpace


def progress(trials: Sequence[Summary], best: Summary, label: str) -> Chart:
    def plot(axes: Axes) -> None:
        numbers = [trial["trial"] for trial in trials]
        _scatter(axes, trials, numbers, best, best["trial"])
        finished = [t["objective"] if t["status"] == "ok" else np.nan for t in trials]
        so_far = np.fmin.accumulate(finished)
        axes.step(numbers, so_far, where="post", color=OURS, label="best so far")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.set(xlabel="trial", ylabel=label)

    return drawing.draw("The search's progress", plot)


def by_hyperparameter(
    trials: Sequence[Summary], best: Summary, space: MixedSpace, effects: Mapping[str, Effect]
) -> list[Chart]:
    """A chart for each hyperparameter of the `space`, in the order of their `effects`."""

    def having(name: str) -> list[Summary]:
        return [t for t in trials if t["objective"] is not None and name in t["hyperparameters"]]

    def plot(name: str, axes: Axes) -> None:
        place = _lay_out(axes, space[name])
        scored, own = having(name), best["hyperparameters"]
        places = [place(trial["hyperparameters"][name]) for trial in scored]
        _scatter(axes, scored, places, best, place(own[name]) if name in own else None, False)
        if effect := effects.get(name):
            style = "D" if isinstance(space[name], Choice) else "-"
            axes.plot(list(map(place, effect.values)), effect.scores, style, color=OURS)

    return [
        drawing.draw(name, functools.partial(plot, name), is_small=True)
        for name in effects or space
        if having(name)
    ]


def _lay_out(axes: Axes, dimension: Choice | Dimension) -> Callable[[Any], float]:
    """Sets the horizontal axis, and returns what gives a value's place on it."""
    if isinstance(dimension, Choice):
        count = len(dimension.options)
        axes.set_xticks(range(count), map(str, dimension.options), parse_math=False)
        axes.set_xlim(-0.5, count - 0.5)
        return dimension.options.index
    if dimension.scale == "log":
        axes.set_xscale("log")
        axes.xaxis.set_minor_locator(NullLocator())
    else:
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=dimension.scale == "integer"))
    return float


def learning_curves(best: Summary) -> Chart:
    def plot(axes: Axes) -> None:
        epochs = np.arange(1, best["epochs"] + 1)
        train, validation = (np.array(best["curves"][n], float) for n in ("train_loss", "val_loss"))
        axes.plot(epochs, train, ".-", color=FAINT, label="training")
        axes.plot(epochs, validation, ".-", color=OURS, label="validation")
        kept = best["best_epoch"]
        axes.plot(kept, validation[kept - 1], "*", color=BAD, markersize=12, label="epoch kept")
        axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
        axes.set(xlabel="epoch", ylabel="loss")

    fold = ", in its last fold" if best["folds"] else ""
    return drawing.draw(f"The winner's learning curves{fold}", plot)


def importance(sensitivity: Summary) -> Chart:
    dimensions, floor = sensitivity["dimensions"][::-1], sensitivity["noise_floor"]

    def plot(axes: Axes) -> None:
        axes.set_position((0.29, 0.17, 0.67, 0.8))  # Room for the names.
        for row, d in enumerate(dimensions):
            axes.barh(row, d["importance"], 0.65, color=OURS if d["importance"] > floor else FAINT)
            if d["interval"]:
                axes.plot(d["interval"], [row, row], "|-", color="black", linewidth=1)
        axes.axvline(floor, color=BAD, linestyle="--")
        axes.set_yticks(range(len(dimensions)), [d["name"] for d in dimensions])
        axes.grid(axis="y", visible=False)
        axes.set(xlabel="importance", xlim=(0, None))

    return drawing.draw("Importance, with 95% intervals and the noise floor (dashed)", plot)


def _scatter(
    axes: Axes,
    trials: Sequence[Summary],
    places: Sequence[float],
    best: Summary,
    best_place: float | None,
    labelled: bool = True,
) -> None:
    """A trial that blew up would flatten all the others, so it is pinned to the top edge."""
    x, y = np.array(places, float), np.array([trial["objective"] for trial in trials], float)
    least, middle = np.nanquantile(y, [0, 0.5])
    top = min(np.nanmax(y), middle + 10 * (middle - least)) if middle > least else np.nanmax(y)

    def mark(x: object, y: object, label: str, **style: object) -> None:
        axes.scatter(x, y, label=label if labelled else None, **style)  # type: ignore[arg-type]

    is_pruned = np.array([trial["status"] == "pruned" for trial in trials])
    whole, pruned = (y <= top) & ~is_pruned, (y <= top) & is_pruned
    mark(x[whole], y[whole], "a trial", color=FAINT, s=12)
    if pruned.any():
        mark(x[pruned], y[pruned], "pruned", color=FAINT, facecolor="none", linewidth=0.7, s=12)
    if (y > top).any():
        mark(
            x[y > top],
            np.full((y > top).sum(), top),
            "off the scale",
            color=FAINT,
            marker="^",
            s=16,
        )
    if best_place is not None:  # The winner's cell may lack the hyperparameter.
        mark(best_place, best["objective"], "the winner", color=BAD, marker="*", s=90, zorder=3)
