"""The diagnostics as plain text."""

from rich.table import Table

from liquidjax.report import diagnostics
from liquidjax.report.diagnostics import Result
from liquidjax.report.tables import columns, pairs, render


def training_text(trial: Result) -> str:
    """One model's convergence report, what its flags mean, and its sensitivity as it trained."""
    if not (convergence := diagnostics.convergence(trial)):
        return ""
    fold = ", in the last fold" if trial.get("folds") else ""
    parts: list[Table | str] = [f"Convergence{fold}", pairs(None, convergence)]
    if flags := diagnostics.flags([trial]):
        parts += ["", pairs(None, flags, "left")]
    if tracking := diagnostics.tracking(trial):
        advice = diagnostics.recommendations(diagnostics.tracked(trial))
        parts += ["", f"Sensitivity during training{fold}", columns(tracking)]
        parts += ["", pairs(None, advice, "left")]
    return render(*parts)


def sensitivity_text(result: Result) -> str:
    table = columns(diagnostics.sensitivity(result), words=(0, 5))
    advice = pairs(None, diagnostics.recommendations(result["dimensions"]), "left")
    return render(table, "", advice, "", diagnostics.sensitivity_note(result))


def race_text(result: Result) -> str:
    uses = pairs("Good for", [(e["name"], e["good_for"]) for e in result["ranking"]], "left")
    choice = diagnostics.race_choice(result)
    title, table = diagnostics.race_title(result), columns(diagnostics.race(result))
    return render(title, "", table, "", uses, "", diagnostics.race_note(result), "", *choice)
