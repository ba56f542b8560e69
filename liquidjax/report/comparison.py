"""Several runs side by side, as plain text."""

from collections.abc import Iterator

from rich.table import Table

from liquidjax.report.results import LABELS, Row, Summary, shown
from liquidjax.report.tables import columns, render

_HEADINGS = {"r2": "R²", "d2": "D²", "ic": "IC", "qlike": "QLIKE", "pinball": "pinball"}
_HEADINGS |= {"sharpe": "Sharpe", "total_pnl_bps": "P&L, bps"}
FIGURES = tuple(_HEADINGS)
_WIDTH = 160


def comparison_text(summary: Summary) -> str:
    parts = [part for holdout in summary["holdouts"] for part in _of_holdout(holdout)]
    closing = "The correction knows only of these runs. Give all that you tried on the same bars."
    return render(*parts, closing, table_width=_WIDTH)


def _of_holdout(holdout: Summary) -> Iterator[Table | str]:
    runs, looks = holdout["runs"], holdout["looks"]
    times = "once" if looks == 1 else f"{looks} times, which Holm's correction allows for"
    yield f"The holdout from {holdout['first_time']} to {holdout['last_time']} was scored {times}."
    names = [name for name in FIGURES if any(r["figures"].get(name) is not None for r in runs)]
    rows: list[Row] = [("Run", "target", *map(_HEADINGS.__getitem__, names))]
    rows[0] += ("p-value", "corrected", "verdict")
    for run in runs:
        target = f"{run['target'].get('column', run['target']['kind'])}, {run['target']['horizon']}"
        figures = (shown(run["figures"].get(name), LABELS[name][1]) for name in names)
        tests = (shown(run[name], "{:.2g}") for name in ("p_value", "corrected_p_value"))
        rows.append((run["run"], target, *figures, *tests, _verdict(run)))
    yield from (columns(rows, (0, 1, len(rows[0]) - 1)), "")
    if keys := list(runs[0]["settings"]):
        differences = [(key, *(shown(run["settings"][key]) for run in runs)) for key in keys]
        by_run = zip(("They differ in", *(run["run"] for run in runs)), *differences, strict=True)
        yield from (columns(list(by_run)), "")
    for seeds in holdout["seeds"]:
        rows = [(f"Over {len(seeds['runs'])} seeds", "mean", "deviation", "least", "most")]
        for name, spread in seeds["figures"].items():
            rows.append((_HEADINGS[name], *map(LABELS[name][1].format, spread.values())))
        yield from (columns(rows), f"Those are of {', '.join(seeds['runs'])}.", "")


def _verdict(run: Summary) -> str:
    def words(verdict: Summary) -> str:
        return (
            "skill and an edge" if verdict["edge"] else "skill" if verdict["skill"] else "no skill"
        )

    if run["alone"]["text"].startswith("No verdict"):
        return "none"
    now, alone = words(run), words(run["alone"])
    return now if now == alone else f"{now} (alone: {alone})"
