"""Chooses some of the sequences, and takes them out of their arrays."""

import numpy as np
from jaxtyping import Int

from liquidjax.swarm.data.arrays import Arrays, spans

Places = Int[np.ndarray, " some"]


def subset(arrays: Arrays, index: Places, shares_rows: bool) -> tuple[Arrays, Places]:
    """The sequences at `index`, with no rows but their own, and which rows those were."""
    starts, lengths = arrays.starts[index], arrays.each_length[index]
    rows = np.unique(spans(starts, lengths)) if shares_rows else spans(starts, lengths)
    targets = rows if arrays.has_step_targets else index
    by_name = {"x": rows, "dt": rows, "mask": rows, "y": targets, "weight": targets}
    taken = {
        name: None if (array := getattr(arrays, name)) is None else array[own]
        for name, own in by_name.items()
    }
    taken["has_step_targets"] = arrays.has_step_targets
    if arrays.lengths is not None:
        return Arrays.ragged(lengths, **taken), rows
    chosen = Arrays.dense(len(index), arrays.longest, **taken)
    if shares_rows:
        chosen = chosen.replace(starts=rows.searchsorted(starts).astype(np.int32))
    return chosen.replace(unscored=arrays.unscored[index]), rows


def classes(arrays: Arrays) -> Int[np.ndarray, " n"]:
    """Each sequence's class. Of several, it is the one of which it has the largest share."""
    y, weight = arrays.scored_targets()
    counts = np.add.reduceat(np.nan_to_num(y) * weight[:, None], arrays.places[:-1])
    shares = counts / counts.sum(axis=0).clip(min=1e-30)
    return np.where(counts.any(axis=1), shares.argmax(axis=1), -1)


def at_random(order: Places, share: float) -> tuple[Places, Places]:
    """Two parts, of which the second has places spread evenly along `order`."""
    count = round(share * len(order))
    chosen = order[((np.arange(count) + 0.5) * len(order) / max(1, count)).astype(int)]
    return np.setdiff1d(order, chosen), np.sort(chosen)


def by_time(windows: Arrays, share: float) -> tuple[Places, Places]:
    """The last windows, after those that end before the first target of the last."""
    places = np.arange(len(windows.starts))
    last = places[len(places) - round(share * len(places)) :]
    first_target = (windows.starts + windows.unscored)[last].min(initial=len(windows.x))
    return places[windows.starts + windows.longest <= first_target], last
