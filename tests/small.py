"""A search small enough for tests, and ways to compare what searches leave behind."""

import json
import os
from pathlib import Path

import pandas as pd

from liquidjax.report.drawing import Chart

# Every particle pads to one shape, so the whole search compiles one program.
SMALL = {
    "search.particles": 3,
    "search.generations": 3,
    "space.hidden_size": (17, 32),
    "space.backbone_depth": (1, 1),
    "space.learning_rate": (3e-3, 2e-2),
    "space.dropout": (0.0, 0.2),
    "space.batch_size": (9, 32),
    "train.epochs": 6,
}
# For a universe, whose many bars make even that slow.
TINY = {
    "search.particles": 2,
    "search.generations": 1,
    "space.hidden_size": (8, 8),
    "space.backbone_depth": (1, 1),
    "space.learning_rate": (5e-3, 2e-2),
    "space.batch_size": (16, 16),
    "train.epochs": 8,
    "train.sequence_length": 8,
}


def blank_chart(title, *_, **__):
    """In place of `drawing.draw`."""
    return Chart(title, "", False)


def flags(config):
    return [f"--config.{key}={value}" for key, value in config.items()]


def trials(folder):
    """The recorded trials, but for their timings."""
    lines = Path(folder, "trials.jsonl").read_text().splitlines()
    return [{**json.loads(line), "seconds": None} for line in lines]


def assert_forecasts_as_stored(card, run):
    """For a run of liquidjax 0.1, whose P&L is in log returns."""
    rows, stored = (table.drop(columns="pnl_bps") for table in (card.rows, run.holdout))
    pd.testing.assert_frame_equal(rows, stored, atol=1e-4, check_dtype=False)
    is_traded = run.summary["holdout"]["trades"] is not None
    assert ("stored as log returns" in str(run)) == is_traded


def contents(folder):
    return {
        os.path.relpath(path, folder): (path.read_bytes(), path.stat().st_mtime_ns)
        for path in Path(folder).rglob("*")
        if path.is_file() and path.name != ".lock"
    }
