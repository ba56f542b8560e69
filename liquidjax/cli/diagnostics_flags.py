"""The flags of `sensitivity` and `optimizers`."""

import argparse

NEEDS = {
    "time": "short steps",
    "memory": "a small optimizer state",
    "convergence": "few steps to a good loss",
    "robustness": "a wide range of learning rates that work",
    "adaptive": "an optimizer that adjusts itself",
}
SIZES = {
    "hidden_size": "units of state",
    "backbone_depth": "dense layers before the state's update",
    "batch_size": "windows in each step",
}


def add_sensitivity(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a finished run's folder")
    parser.add_argument("--data", metavar="PATH", help="the run's bars (default: where they were)")
    parser.add_argument("--json", action="store_true", help="print JSON")
    for flag, kind, metavar, meaning in (
        ("--leave-out", _names, "NAME,...", "dimensions not to measure"),
        ("--seeds", int, "N", "how many seeds to repeat each sweep on (default: 3)"),
        ("--points", int, "N", "values in a sweep (default: 3)"),
        ("--change", float, "SHARE", "the share by which twins differ (default: 0.01)"),
        ("--epochs", int, "N", "the most epochs for each network (default: the run's)"),
    ):
        parser.add_argument(
            flag, type=kind, metavar=metavar, default=argparse.SUPPRESS, help=meaning
        )


def add_optimizers(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run", nargs="?", metavar="RUN", help="race this run's winner (default: a built-in task)"
    )
    parser.add_argument("--data", metavar="PATH", help="the run's bars or, without RUN, any bars")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--steps", type=int, default=300, metavar="N", help="the race's length (default: 300)"
    )
    size = parser.add_argument_group("the network's size (default: the winner's, or 32, 1 and 32)")
    for name, meaning in SIZES.items():
        size.add_argument(f"--{name.replace('_', '-')}", type=int, metavar="N", help=meaning)
    needs = parser.add_argument_group(
        "what you need, each with a weight of 1 or as given (default: the first four)"
    )
    for name, meaning in NEEDS.items():
        needs.add_argument(
            f"--{name}", nargs="?", const=1.0, type=_weight, metavar="WEIGHT", help=meaning
        )


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _weight(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"a weight is a number; got {text!r}. If that is the run, put it before the flags"
        ) from None
