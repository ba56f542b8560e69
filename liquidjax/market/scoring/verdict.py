"""Says in plain words whether a scorecard's figures show skill and an edge."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

SIGNIFICANCE = 0.05
FEWEST_TRADES = 30
LEAST_ALPHA_T = 1.96  # Significant at that level on a two-sided test.


def fewest_bars(horizon: int) -> int:
    """Below this, a test's p-value means nothing."""
    return max(30, 4 * horizon)


def times_judged(figures: Mapping[str, Any]) -> int:
    """The bars of one time move together, and so count as one."""
    return figures.get("times", figures["judged_bars"])


def merit(figures: Mapping[str, Any]) -> float | None:
    """R² or, for quantiles, D²."""
    return figures.get("d2", figures.get("r2"))


def verdict(skill: bool, edge: bool, text: str) -> dict[str, Any]:
    return {"skill": skill, "edge": edge, "text": text}


def withheld(reason: str) -> dict[str, Any]:
    return verdict(False, False, f"No verdict: {reason}.")


def is_significant(p_value: float | None) -> bool:
    return p_value is not None and p_value < SIGNIFICANCE


def judge_returns(
    figures: Mapping[str, Any], horizon: int, may_be_bounce: bool = False
) -> dict[str, Any]:
    if (count := times_judged(figures)) < fewest_bars(horizon):
        return _too_short(count, horizon)
    if (r2 := figures["r2"]) is None or r2 <= 0:
        reason = "the forecasts were no better than always forecasting zero"
        return verdict(False, False, f"No skill and no edge: {reason}.")
    if not (is_significant(figures["p_value"]) and is_significant(figures["hodrick_p_value"])):
        reason = "the forecasts did not follow tradable returns more closely than chance allows"
        return verdict(False, False, f"No skill and no edge: {reason}.")
    if may_be_bounce:
        text = (
            "Skill, but no edge: the forecasts may predict only bid-ask bounce. Each open in these"
            " bars repeats the close before it, returns tend to reverse, and the skill is gone if"
            " orders fill one bar later."
        )
        return verdict(True, False, text)
    skill = "the forecasts predicted tradable returns"
    if why_not := _why_no_edge(figures):
        return verdict(True, False, f"Skill, but no edge: {skill}, but {why_not}.")
    paid = "trading them paid after costs, by more than holding the market explains"
    return verdict(True, True, f"Skill and an edge: {skill}, and {paid}.")


def _why_no_edge(figures: Mapping[str, Any]) -> str | None:
    if (trades := figures["trades"]) < FEWEST_TRADES:
        return f"{trades} trades are too few to judge a profit ({FEWEST_TRADES} are needed)"
    if (psr := figures["psr"]) is None or psr < 1 - SIGNIFICANCE:
        return "trading them showed no reliable profit after costs"
    if figures["total_return"] <= 0:
        return "positions this large lost money once their swings had compounded"
    if (alpha_t := figures["alpha_t"]) is None or alpha_t < LEAST_ALPHA_T:
        return "their profit was not reliably more than holding the market explains"
    return None


def judge_untraded(
    figures: Mapping[str, Any],
    horizon: int,
    subject: str,
    rival: str,
    reference: str = "the training mean",
) -> dict[str, Any]:
    """The forecasts called `subject` have been tested against those called `rival`."""
    if (count := times_judged(figures)) < fewest_bars(horizon):
        return _too_short(count, horizon)
    if (merit(figures) or 0) <= 0:
        return verdict(False, False, f"No skill: {subject} were no better than {reference}.")
    if not is_significant(figures["p_value"]):
        return verdict(False, False, f"No skill: {subject} were not reliably better than {rival}.")
    text = f"Skill: {subject} beat {rival} by more than chance allows; they are not traded."
    return verdict(True, False, text)


def judge_quantiles(figures: Mapping[str, Any], horizon: int) -> dict[str, Any]:
    """Sharp quantiles may still be breached too often, so it says whether they were."""
    rivals = "both HAR's and those of scaled history", "those of scaled history"
    found = judge_untraded(figures, horizon, "the quantiles", *rivals)
    if times_judged(figures) < fewest_bars(horizon):
        return found
    return found | {"text": " ".join([found["text"], *_of_coverage(figures["coverage"])])}


def _of_coverage(levels: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """Each level is another try, so each test's limit is divided by their number."""
    tested = [own for own in levels if own["kupiec_p_value"] is not None]
    off, clustered = (
        [own for own in tested if is_significant(own[test] * len(tested))]
        for test in ("kupiec_p_value", "independence_p_value")
    )
    if off:
        each = (f"{own['below']:.1%} below the {percent(own['level'])} quantile" for own in off)
        yield f"Their coverage was off by more than chance allows, with {', '.join(each)}."
    elif tested:
        yield "Their coverage was within chance of their levels."
    if clustered:
        yield f"The breaches were not independent at {_levels(clustered)}."
    if untested := [own for own in levels if own not in tested]:
        yield f"There were too few bars to judge the coverage at {_levels(untested)}."


def percent(level: float) -> str:
    return f"{100 * level:g}%"


def _levels(records: Sequence[Mapping[str, Any]]) -> str:
    *others, last = (percent(own["level"]) for own in records)
    return f"{', '.join(others)} and {last}" if others else last


def _too_short(bars: int, horizon: int) -> dict[str, Any]:
    return withheld(f"judging takes {fewest_bars(horizon)} bars, and only {bars} could be scored")
