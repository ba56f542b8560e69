"""What the adapter commands found, as plain text."""

from collections.abc import Mapping

from liquidjax.lora.merging import MergeReport
from liquidjax.lora.paths import listing
from liquidjax.report import results
from liquidjax.report.results import Row, Summary, shown
from liquidjax.report.tables import columns, pairs, render

_PARTS = {"train": "trained on", "validation": "chosen on", "holdout": "kept back"}
_MODELS = ("frozen", "earlier", "adapted")
_ANALYSIS = {
    "rank": ("rank", "{}"),
    "alpha": ("alpha", "{:g}"),
    "scale": ("scale", "{:.3g}"),
    "norm": ("norm", "{:.3g}"),
    "sparsity": ("sparsity", "{:.0%}"),
    "effective_rank": ("effective rank", "{:.2f}"),
    "rank_share": ("of rank", "{:.0%}"),
}
_SHOWN_VALUES = 8
_WIDE = 240  # A target's name can be long, and one that is folded cannot be searched for.


def adaptation_text(summary: Summary) -> str:
    """The new bars' parts, the candidates, the frozen model beside the adapted, and the verdict."""
    parts: list[Row] = [("New bars", "", "from", "to")]
    for name, label in _PARTS.items():
        part = summary["parts"][name]
        parts.append((label, f"{part['bars']:,}", part["first_time"], part["last_time"]))
    holdout = {name: summary["holdout"][name] for name in _MODELS if name in summary["holdout"]}
    sides = zip(*map(results.figures, holdout.values()), strict=True)
    figures = [("Kept back", *holdout), *((s[0][0], *(value for _, value in s)) for s in sides)]
    return render(
        *(columns(parts), "", columns(_candidates(summary)), "", columns(figures), ""),
        *results.reasons(holdout["adapted"], summary["reasons"], {}),
        *results.warnings(summary),
        f"With the adapter: {summary['verdict']['text']}",
        summary["text"],
    )


def inspection_text(found: Summary) -> str:
    base, notes = found["base"], found["metadata"]
    about = [
        ("layout", found["layout"]),
        ("base", shown(base["name"]) + (f" ({base['sha256'][:12]})" if base["sha256"] else "")),
        ("size", f"{found['parameters']:,} parameters, {found['bytes']:,} bytes"),
        *([("last bar seen", str(notes["last_seen"]))] if "last_seen" in notes else []),
        *([("also replaces", listing(found["replaces"]))] if found["replaces"] else []),
    ]
    sizes: list[Row] = [("target", *(label for label, _ in _ANALYSIS.values()))]
    spectra: list[Row] = [("target", "singular values")]
    for path, target in found["targets"].items():
        sizes.append((path, *(form.format(target[name]) for name, (_, form) in _ANALYSIS.items())))
        values = [f"{value:.3g}" for value in target["singular_values"]]
        rest = " ..." if len(values) > _SHOWN_VALUES else ""
        spectra.append((path, " ".join(values[:_SHOWN_VALUES]) + rest))
    closing = ["", str(notes["text"])] if "helped" in notes and "text" in notes else []
    tables = (pairs(None, about, "left"), "", columns(sizes), "", columns(spectra, (0, 1)))
    return render(*tables, *closing, table_width=_WIDE)


def merge_text(report: MergeReport) -> str:
    rows = [
        ("tensors changed", f"{len(report.tensors):,}"),
        ("parameters changed", f"{report.parameters_changed:,} of {report.parameters:,}"),
        ("bytes before, with the adapters", f"{report.bytes_before:,}"),
        ("bytes after", f"{report.bytes_after:,}"),
        ("saved", f"{report.percent_saved:.1f}%"),
    ]
    return render(pairs(None, rows))


def combination_text(targets: Mapping[str, tuple[int, float]]) -> str:
    rows = [(path, str(rank), f"{error:.2%}") for path, (rank, error) in targets.items()]
    return render(columns([("target", "rank", "error"), *rows]), table_width=_WIDE)


def _candidates(summary: Summary) -> list[Row]:
    return [
        ("Candidates", "rank", "learning rate", "best epoch", "validation loss"),
        *(
            (
                "chosen" if candidate == summary["best"] else "",
                str(candidate["rank"]),
                f"{candidate['learning_rate']:g}",
                f"{shown(candidate['best_epoch'])} of {candidate['epochs']}",
                shown(candidate["val_loss"], "{:.4f}"),
            )
            for candidate in summary["candidates"]
        ),
    ]
