"""How often a whole search claims skill or an edge where there is none, and where there is.

    python experiments/studies/null_test.py [--config FILE] [--nulls 40] [--planted 10]
    python experiments/studies/null_test.py --data BARS [--symbol S]

With `--data`, the nulls are those bars with any signal destroyed.
"""

import collections
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from absl import app, flags
from ml_collections import ConfigDict, config_flags
from surrogates import volatile_fair_game, without_signal

import liquidjax
from liquidjax import market
from liquidjax.cli import as_script

_DEFAULT = Path(__file__).parents[2] / "configs/null_test.py"
_CONFIG = config_flags.DEFINE_config_file("config", None, "The search to repeat.")
_DATA = flags.DEFINE_string("data", None, "Your bars, in place of simulated ones.")
_SYMBOL = flags.DEFINE_string("symbol", None, "Which instrument of --data.")
_NULLS = flags.DEFINE_integer("nulls", 40, "Markets with no signal.", lower_bound=0)
_PLANTED = flags.DEFINE_integer("planted", 10, "Simulated markets with one.", lower_bound=0)
_BARS = flags.DEFINE_integer("bars", 20_000, "In each simulated market.")

_FAIR_GAME = "volatile fair game"
_WALKS = {
    "plain walk": {},
    "drifting walk": {"drift_bps": 0.5},
    "bouncing walk": {"bounce_bps": 5},
    _FAIR_GAME: {},
}


def markets(target: str) -> Iterator[tuple[str, market.Bars]]:
    if _DATA.value:
        bars = market.read_bars(_DATA.value, _SYMBOL.value)
        for seed in range(_NULLS.value):
            yield "signal destroyed", without_signal(bars, target, seed)
        return
    for seed in range(_NULLS.value):
        kind = list(_WALKS)[seed % len(_WALKS)]
        bars = market.simulate(_BARS.value, strength=0, seed=seed, **_WALKS[kind]).bars
        if kind == _FAIR_GAME:
            bars = volatile_fair_game(bars, seed)
        # A simulated walk's volatility clusters, which is a signal for that target.
        yield kind, bars if target == "return" else without_signal(bars, target, seed)
    for seed in range(_PLANTED.value if target == "return" else 0):
        yield "planted", market.simulate(_BARS.value, seed=_NULLS.value + seed).bars


def main(_: list[str]) -> None:
    config = liquidjax.default_config()
    config.update(ConfigDict(_CONFIG.value).to_dict())
    counts: dict[str, collections.Counter] = collections.defaultdict(collections.Counter)
    for seed, (kind, bars) in enumerate(markets(config.target.kind)):
        with tempfile.TemporaryDirectory() as folder:
            run = liquidjax.tune(bars, {**config, "seed": seed}, folder, progress=False)
        verdict = run.summary["verdict"]
        counts[kind].update(runs=1, skill=verdict["skill"], edge=verdict["edge"])
        print(f"{seed:3} {kind}: {verdict['text']}", file=sys.stderr, flush=True)
    counts["all nulls"] = sum((counts[k] for k in counts if k != "planted"), collections.Counter())
    print(f"{'markets':20}runs  skill  edge")
    for kind, count in sorted(counts.items(), key=lambda item: item[0] == "planted"):
        print(f"{kind:20}{count['runs']:4}{count['skill']:7}{count['edge']:6}")


if __name__ == "__main__":
    with as_script(_DEFAULT):
        app.run(main)
