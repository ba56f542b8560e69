"""The diagnostics, as rows for the report and as plain text."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

from rich.table import Table

from liquidjax.report.results import Row, shown
from liquidjax.report.tables import columns, pairs, render

Result = Mapping[str, Any]

_MEANINGS = {
    "non_finite": "A loss or a gradient was NaN or infinite. Lower the learning rate.",
    "exploding": "The gradient grew very large before clipping. Lower the learning rate.",
    "vanishing": "The gradient all but vanished, so the weights stopped learning.",
    "plateaued": (
        "By the end, the loss fell by less than its noise, as is usual on market data. If it never"
        " fell and no other flag is raised, try a higher learning rate."
    ),
    "oscillating": "The loss swung back and forth. Lower the learning rate.",
}
_MOST_TRIALS_NAMED = 12


def health(trials: Sequence[Result], best: Result) -> list[Row]:
    statuses = collections.Counter(trial["status"] for trial in trials)
    flags = collections.Counter(flag for trial in trials for flag in trial["health"])
    return [
        *((f"trials with status {status}", str(count)) for status, count in statuses.most_common()),
        *((f"trials flagged {flag}", str(count)) for flag, count in flags.most_common()),
        ("the winner's flags", ", ".join(best["health"]) or "none"),
    ]


def flags(trials: Sequence[Result]) -> list[Row]:
    """Each flag that was raised, with what it means and, in a search, who raised it."""
    rows: list[Row] = []
    for flag, meaning in _MEANINGS.items():
        if numbers := [str(trial["trial"]) for trial in trials if flag in trial["health"]]:
            more = len(numbers) - _MOST_TRIALS_NAMED
            who = ", ".join(numbers[:_MOST_TRIALS_NAMED]) + f" and {more} more" * (more > 0)
            who = f" Raised by trial{'s' * (len(numbers) > 1)} {who}." if len(trials) > 1 else ""
            rows.append((flag, meaning + who))
    return rows


def convergence(trial: Result) -> list[Row]:
    """How its training went, if its record says."""
    if not (report := trial["convergence"]):
        return []
    norms = [
        (f"mean {name.replace('_', ' ')}", shown(report["metrics"][name]["mean"], "{:.3g}"))
        for name in ("gradient_norm", "update_norm")
        if name in report["metrics"]
    ]
    return [
        ("steps", f"{report['steps']:,}"),
        ("first batch's loss", shown(report["first_loss"], "{:.4g}")),
        ("best batch's loss", shown(report["best_loss"], "{:.4g}")),
        ("mean loss, last window", shown(report["loss"], "{:.4g}")),
        ("trend", shown(report["trend"])),
        ("convergence rate, a step", shown(report["rate"], "{:.2g}")),
        ("the same, over the loss", shown(report["relative_rate"], "{:.2g}")),
        *norms,
        ("flags", ", ".join(report["flags"]) or "none"),
    ]


def tracking(trial: Result) -> list[Row]:
    """Sensitivity during training, if any was measured. A heading comes first."""
    rows: list[Row] = [
        (
            d["name"],
            f"{d['importance']:.2f}",
            f"{d['value']:.3g}",
            shown(d["sensitivity"], "{:+.2g}"),
            shown(d["spread"], "{:.2g}"),
            str(d["samples"]),
        )
        for d in tracked(trial)
    ]
    return rows and [("", "importance", "value", "sensitivity", "spread", "samples"), *rows]


def tracked(trial: Result) -> Sequence[Result]:
    return trial["sensitivity"]["dimensions"] if trial["sensitivity"] else []


def sensitivity(result: Result) -> list[Row]:
    """Most important first, with the noise floor in its place among them. A heading comes first."""
    share = "{:.2f}" if result["noise_floor"] >= 0.01 else "{:.4f}"  # Or the floor reads as zero.
    rows: list[Row] = [
        (
            d["name"],
            share.format(d["importance"]),
            " to ".join(map(share.format, d["interval"] or ())) or "n/a",
            f"{d['value']:.4g}",
            shown(d["sensitivity"], "{:+.2g}"),
            d["advice"],
        )
        for d in result["dimensions"]
    ]
    above = sum(d["advice"] != "safe to leave" for d in result["dimensions"])
    rows.insert(above, ("(noise floor)", share.format(result["noise_floor"]), "", "", "", ""))
    return [("", "importance", "95% interval", "value", "sensitivity", "advice"), *rows]


def sensitivity_note(result: Result) -> str:
    figure = result["figure"]
    meaning = (
        "lower is better" if figure == "loss" else "minus the Sharpe ratio, so lower is better"
    )
    return (
        f"Importance is a share of how far sweeping each range moves the validation {figure}"
        f" ({result['loss']:.5g} here; {meaning}). Under the noise floor, a change of seed"
        f" does as much ({result['seed_noise']:.2g}). Sensitivity is the value times the slope"
        " there, on one seed, so trust the sweeps where they disagree; negative means that a higher"
        f" value helps. From {result['trials']} networks on {len(result['seeds'])} seeds, without"
        " the holdout."
    )


def recommendations(dimensions: Sequence[Result]) -> list[Row]:
    return [(d["name"], d["recommendation"]) for d in dimensions]


def race(result: Result) -> list[Row]:
    """Best first. A heading comes first."""
    heading = ("", "score", "best rate", "loss", "step time", "state bytes", "steps to target")
    rows: list[Row] = [
        (
            e["name"],
            f"{e['score']:.2f}",
            shown(e["learning_rate"], "{:g}"),
            shown(e["val_loss"], "{:.4g}"),
            f"{e['relative_step_time']:.2f}x",
            f"{e['state_bytes']:,}",
            "never" if e["steps_to_target"] is None else f"{e['steps_to_target']:.0f}",
            f"{len(e['working_rates'])} of {len(result['learning_rates'])}",
        )
        for e in result["ranking"]
    ]
    return [(*heading, "rates work"), *rows]


def race_title(result: Result) -> str:
    needs = [
        name if weight == 1 else f"{name} (weight {weight:g})"
        for name, weight in result["needs"].items()
        if weight
    ]
    values, names = result["hyperparameters"], ("hidden_size", "backbone_depth", "batch_size")
    sizes = ", ".join(f"{name} {values[name]}" for name in names if name in values)
    return (
        f"Ranked for {', '.join(needs)}, on a network of {result['weights']:,} weights ({sizes})."
    )


def race_note(result: Result) -> str:
    rates = result["learning_rates"]
    return (
        f"Each took {result['steps']} steps at each learning rate from {rates[0]:g} to"
        f" {rates[-1]:g}, and is shown at its best. Step time is relative to Adam's. A rate works"
        f" if the validation loss falls from {result['untrained_loss']:.4g} to the target loss,"
        f" {result['target_loss']:.4g}. The race uses one seed, so close scores can swap places."
    )


def race_choice(result: Result) -> list[str]:
    """The flags that choose the first. It needs its own rates: SGD's are far above the default."""
    first = result["ranking"][0]
    name, best, working = first["name"], first["learning_rate"], first["working_rates"]
    if best is None:
        return [f"The first, {name}, diverged at every rate. Add --convergence to what you need."]
    lines = [
        f"To use the first: --config.train.optimizer={name}",
        f"  with, for train: --config.hyperparameters.learning_rate={best:g}",
    ]
    if len(working) > 1:
        span = f"({working[0]:g},{working[-1]:g})"
    else:
        span = f"({best / 3:.2g},{best * 3:.2g})"
    lines.append(f'  or for tune: --config.space.learning_rate="{span}"')
    if not working:
        lines.append("It never reached the target loss. Add --convergence if that matters.")
    return lines


def training_text(trial: Result) -> str:
    """One model's convergence report, what its flags mean, and its sensitivity as it trained."""
    if not (rows := convergence(trial)):
        return ""
    fold = ", in the last fold" if trial["folds"] else ""
    parts: list[Table | str] = [f"Convergence{fold}", pairs(None, rows)]
    if raised := flags([trial]):
        parts += ["", pairs(None, raised, "left")]
    if measured := tracking(trial):
        advice = recommendations(tracked(trial))
        parts += ["", f"Sensitivity during training{fold}", columns(measured)]
        parts += ["", pairs(None, advice, "left")]
    return render(*parts)


def sensitivity_text(result: Result) -> str:
    table = columns(sensitivity(result), words=(0, 5))
    advice = pairs(None, recommendations(result["dimensions"]), "left")
    return render(table, "", advice, "", sensitivity_note(result))


def race_text(result: Result) -> str:
    uses = pairs("Good for", [(e["name"], e["good_for"]) for e in result["ranking"]], "left")
    choice = race_choice(result)
    title, table = race_title(result), columns(race(result))
    return render(title, "", table, "", uses, "", race_note(result), "", *choice)
