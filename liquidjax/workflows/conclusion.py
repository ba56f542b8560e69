"""The end of a search: the winner meets the holdout."""

from liquidjax.errors import RunError, warn
from liquidjax.market import Bars
from liquidjax.market.csv_writer import write_csv
from liquidjax.market.splits import Splits
from liquidjax.report.progress import Display
from liquidjax.runs.folder import Record, RunFolder
from liquidjax.storage import checkpoint
from liquidjax.workflows.forecaster import load
from liquidjax.workflows.generations import best_trial


def conclude(folder: RunFolder, bars: Bars, splits: Splits, display: Display) -> Record:
    """Writes the model, `holdout.csv` and the summary, unless they are there. Returns the last."""
    trials, earlier = folder.read_trials(), folder.read_summary()
    is_scored = earlier is not None and earlier["trials"] == len(trials)
    rows = folder.path / "holdout.csv"
    if earlier is not None and is_scored and rows.exists() and checkpoint.exists(folder.model):
        display.say(f"{folder.path} is finished, with {len(trials)} trials.")
        return earlier
    if (best := best_trial(trials)) is None:
        raise RunError(f"{_why_none(trials)}, and start again in another folder.")
    if best["train_loss"] is None or best["train_loss"] > 10:
        warn(
            "Training failed: even the winner fits far worse than a forecast of zero. The verdict"
            " says nothing of the market. Lower learning_rate."
        )

    folder.drop_leaders(keep=best["trial"])
    folder.crown(best["trial"])
    card = load(folder.path).backtest(bars, start=bars.time[splits.holdout.start])
    write_csv(card.rows, rows)
    summary = {
        "verdict": card.verdict,
        "holdout": card.figures,
        "holdout_scored": (earlier["holdout_scored"] if earlier else 0) + (not is_scored),
        "trials": len(trials),
        "best": best,
    }
    folder.write_summary(summary)
    return summary


def _why_none(trials: list[Record]) -> str:
    if all(trial["status"] == "too_large" for trial in trials):
        return "No trial fitted in memory. Lower hidden_size or raise swarm.memory_mb"
    return (
        f"Every trial diverged: none of {len(trials)} had a finite validation loss."
        " Lower learning_rate"
    )
