"""A walk-forward's periods, as text and in `report.html`."""

from liquidjax.report import page, results, search_page
from liquidjax.report.results import Row, Summary, shown
from liquidjax.report.tables import columns, render, scorecard
from liquidjax.store.records import Json
from liquidjax.store.runs import RunFolder

_FIGURES = {
    "r2": ("R²", "{:.4f}"),
    "d2": ("D²", "{:.4f}"),
    "sharpe": ("Sharpe", "{:.2f}"),
    "total_pnl_bps": ("P&L, bps", "{:,.0f}"),
}
_DONE = {"adapt": "adapted", "refit": "refitted", "tune": "tuned"}
_MOST_PRINTED, _WIDTH = 24, 120


def progress_text(period: Json) -> str:
    if period["update"] == "none":
        return f"from {_start(period)}"
    took = "" if period["seconds"] is None else f" in {period['seconds']:.1f} s"
    return f"from {_start(period)}, {_DONE[period['update']]}{took}"


def walk_text(summary: Summary) -> str:
    """The periods, the joined figures beside the baselines', and the verdict."""
    heading, *rows = periods(summary)
    if (hidden := len(rows) - _MOST_PRINTED) > 1:
        gap = (f"{hidden:,} more in the report", *[""] * (len(heading) - 1))
        rows[_MOST_PRINTED // 2 : -_MOST_PRINTED // 2] = [gap]
    return render(
        *(columns([heading, *rows]), "", *scorecard(summary, "All periods")),
        *_notes(summary),
        summary["verdict"]["text"],
        table_width=_WIDTH,
    )


def walk_html(folder: RunFolder, summary: Summary, command: str) -> str:
    """`command` reproduces the walk."""
    from liquidjax.report import charts  # Matplotlib is slow to import.

    return search_page.template("walk_forward.html").render(
        **page.holdout_parts(folder, summary, folder.require_manifest()),
        summary=summary,
        notes=_notes(summary),
        comparison=results.comparison(summary, "All periods"),
        importance=None,
        periods=periods(summary),
        period_charts=charts.by_period(summary["periods"]),
        skipped=[(_start(p), p["skipped"]) for p in summary["periods"] if p["skipped"]],
        data=results.bars(summary["data"]),
        command=command,
    )


def periods(summary: Summary) -> list[Row]:
    """A heading, then each period's figures beside the frozen model's, and its update's cost."""
    names = [results.merit(summary)[0]]
    names += ["sharpe", "total_pnl_bps"] if summary["target"]["kind"] == "return" else []
    sides = ["model", "frozen"] if summary["against_frozen"] else ["model"]
    cells = [(side, name, *_FIGURES[name]) for name in names for side in sides]
    labels = (label if side == "model" else side for side, _, label, _ in cells)
    rows: list[Row] = [("Period from", "bars", *labels, "update", "seconds", "kB")]
    for period in summary["periods"]:
        figures = (shown(period[side][name], form) for side, name, _, form in cells)
        cost: Row = ("skipped" if period["skipped"] else "", "", "")
        if period["update"] != "none":
            size = f"{period['bytes'] / 1000:,.0f}"
            cost = (period["update"], shown(period["seconds"], "{:,.1f}"), size)
        rows.append((_start(period), f"{period['bars']:,}", *figures, *cost))
    return rows


def _notes(summary: Summary) -> list[str]:
    lines, later = results.notes(summary), summary["periods"][1:]
    if any(p["model"][results.merit(summary)[0]] is None for p in summary["periods"]):
        lines.append("A period that is too short to judge has no ratios, but counts in the whole.")
    if summary["against_frozen"]:
        made = [period["seconds"] for period in later if period["update"] != "none"]
        skipped = sum(period["skipped"] is not None for period in later)
        text = f"Updates: {len(made):,} made, in {sum(filter(None, made)):,.1f} s"
        text += " and the time of those that were interrupted" if None in made else ""
        text += f", and {skipped:,} skipped, for reasons that the report gives." if skipped else "."
        lines += [text, summary["against_frozen"]["text"]]
    return lines


def _start(period: Json) -> str:
    return period["start"].removesuffix("T00:00:00Z")
