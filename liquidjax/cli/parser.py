"""The commands and their flags."""

import argparse
import shutil
import textwrap
from typing import Any, NoReturn

import liquidjax
from liquidjax.cli import diagnostics_flags, process
from liquidjax.errors import ConfigError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See `{self.prog} --help`.")


class _ListConfigKeys(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any) -> NoReturn:
        from liquidjax import config  # `--help` does without pandas, which this imports.

        width, indent = max(40, shutil.get_terminal_size().columns - 2), " " * 4
        lines = ["Each key is shown with its default. Quote a value that has brackets.", ""]
        for key, row in config.KEYS.items():
            lines.append(f"--config.{key}={row.default_text}")
            lines += (indent + line for line in textwrap.wrap(row.meaning, width - len(indent)))
        process.write_result("\n".join(lines))
        parser.exit()


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="liquidjax",
        description="Tunes a continuous-time forecaster on market bars, and says if it has skill.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=liquidjax.__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, takes_run: bool = False) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if takes_run:
            added.add_argument("run", metavar="RUN", help="a finished run's folder")
            added.add_argument("--data", required=True, metavar="PATH", help=_DATA)
            _add_other_markets(added)
            _add_reading_flags(added)
        return added

    for name, summary in {
        "tune": "Search for a forecaster and judge it on a holdout. Run again, it resumes.",
        "train": "Train and judge the one network that config.hyperparameters describes.",
    }.items():
        search = command(name, summary)
        search.epilog = (
            "Set any config key with --config.KEY=VALUE, as in --config.train.epochs=30,"
            " --config.target.horizon=5 or --config.backtest.cost_bps=0.5. --help-config lists"
            " them all."
        )
        search.add_argument("--data", metavar="PATH", help=f"{_DATA} (default: a simulated market)")
        _add_other_markets(search)
        _add_reading_flags(search)
        search.add_argument(
            "--workdir", metavar="DIR", help="the run folder (default: under runs/)"
        )
        _add_config(search)
        hosts = search.add_argument_group("several hosts, each running the same command")
        hosts.add_argument("--coordinator", metavar="HOST:PORT", help="host 0, and a free port")
        hosts.add_argument(
            "--hosts", type=int, metavar="N", help="how many (default: from SLURM or Open MPI)"
        )
        hosts.add_argument(
            "--host-id", type=int, metavar="I", help="this one, from 0 (default: likewise)"
        )

    refit = command("refit", "Retrain a run's model on all the bars, to deploy.", takes_run=True)
    refit.add_argument("--out", required=True, metavar="DIR", help="a new run folder")

    predict = command("predict", "Write a forecast and position for each bar.", takes_run=True)
    predict.add_argument("--out", required=True, metavar="FILE", help="the CSV file to write")

    backtest = command("backtest", "Score a saved model on other bars.", takes_run=True)
    backtest.add_argument(
        "--cost-bps",
        type=float,
        metavar="BPS",
        help="the cost of a trade of 1 (default: the run's)",
    )
    backtest.add_argument("--json", action="store_true", help="print JSON")

    export = command("export", "Write one step of a saved model as ONNX.")
    export.add_argument("run", metavar="RUN", help="a finished run's folder")
    export.add_argument("--out", required=True, metavar="FILE", help="the .onnx file to write")

    for using in (predict, backtest, export):
        using.add_argument("--adapter", metavar="DIR", help="an adapter from `adapt`, to apply")

    score = command("score", "Give anyone's forecasts the scorecard and verdict of a holdout.")
    score.epilog = (
        "A time is the start of the bar at whose close the forecast was made. A forecast is a"
        " return in basis points; for risk, give volatility_bps or quantiles such as q0.01. Set"
        " target.horizon, the backtest keys or a threshold with --config.KEY=VALUE:"
        " --config.backtest.cost_bps=0.5."
    )
    score.add_argument("forecasts", metavar="FORECASTS", help="a table of time,forecast")
    score.add_argument("--data", required=True, metavar="PATH", help=_DATA)
    _add_reading_flags(score)
    _add_config(score)
    score.add_argument("--json", action="store_true", help="print JSON")

    compare = command("compare", "Set runs side by side, allowing for how many were tried.")
    compare.add_argument("runs", nargs="+", metavar="RUN", help="finished runs or walk-forwards")
    compare.add_argument("--json", action="store_true", help="print JSON")

    adapt = command("adapt", "Train an adapter on the bars after a run's cut-off.", takes_run=True)
    adapt.epilog = "Set an adapter key with --config.KEY=VALUE: --config.adapter.targets=cell."
    adapt.add_argument("--adapter", metavar="DIR", help="an earlier adapter, to continue")
    adapt.add_argument("--out", required=True, metavar="DIR", help="a new folder")
    _add_config(adapt)
    _add_adapter_actions(command("adapter", "Inspect, merge, combine or export adapters."))

    walk = command(
        "walk-forward", "Forecast each period from earlier bars only, and judge them all."
    )
    walk.epilog = (
        "Run again, it resumes, and on a longer file it does only the new periods. Set any config"
        " key with --config.KEY=VALUE: --config.adapter.targets=cell."
    )
    walk.add_argument("--data", required=True, metavar="PATH", help=_DATA)
    walk.add_argument(
        "--first", required=True, metavar="DATE", help="the first period's start, in UTC"
    )
    walk.add_argument("--every", required=True, metavar="LENGTH", help="a period: 90d, 2w, 3mo, 1y")
    walk.add_argument(
        "--update",
        choices=("none", "adapt", "refit", "tune"),
        default="none",
        help="what is done to the model between periods (default: none)",
    )
    walk.add_argument("--workdir", metavar="DIR", help="its folder (default: under runs/)")
    _add_config(walk)
    _add_other_markets(walk)
    _add_reading_flags(walk)

    report = command("report", "Write a run's report.html again.")
    report.add_argument("run", metavar="RUN", help="a finished run's folder")

    sensitivity = command("sensitivity", "Measure which settings matter around a run's winner.")
    diagnostics_flags.add_sensitivity(sensitivity)
    _add_other_markets(sensitivity)
    _add_reading_flags(sensitivity)

    optimizers = command("optimizers", "Race the five optimizers, and rank them for your needs.")
    diagnostics_flags.add_optimizers(optimizers)
    _add_other_markets(optimizers)
    _add_reading_flags(optimizers)

    inspect = command("inspect", "Show what is read from a file.")
    inspect.add_argument("data", metavar="PATH", help=_DATA)
    _add_reading_flags(inspect)
    inspect.add_argument("--json", action="store_true", help="print JSON")

    convert = command("convert", "Save the bars as they are read, so that it is done once.")
    convert.add_argument("data", metavar="PATH", help=_DATA)
    _add_reading_flags(convert)
    convert.add_argument(
        "--out", required=True, metavar="FILE", help="a new .parquet, .csv, .dbn or .dbn.zst file"
    )

    simulate = command("simulate", "Write a simulated market as DBN.")
    simulate.add_argument("--out", required=True, metavar="FILE", help="compressed if it ends .zst")
    for flag, kind, meaning in (
        ("--bars", int, "how many (default: 40000)"),
        ("--strength", float, "the planted signal's R²; 0 is a random walk (default: 0.1)"),
        ("--drift-bps", float, "the mean return a bar (default: 0)"),
        ("--bounce-bps", float, "half the bid-ask spread (default: 0)"),
        ("--flip-at", int, "the bar from which the signal's sign is reversed (default: none)"),
        ("--seed", int, "seeds every draw (default: 0)"),
    ):
        simulate.add_argument(flag, type=kind, default=argparse.SUPPRESS, help=meaning)
    return parser


_DATA = "a DBN, CSV, Parquet, Feather, JSON or Excel file, or a folder or zip of them"


def _add_adapter_actions(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")

    def action(name: str, summary: str) -> argparse.ArgumentParser:
        return actions.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    inspect = action("inspect", "Show the rank, norm and sparsity of each update.")
    inspect.add_argument("adapter", metavar="DIR", help="our adapter, or PEFT's")
    inspect.add_argument("--json", action="store_true", help="print JSON")

    merge = action("merge", "Merge our adapters into a run's model, or PEFT's into safetensors.")
    merge.add_argument(
        "--base",
        required=True,
        metavar="PATH",
        help="a run, or a safetensors file, index or folder",
    )
    merge.add_argument(
        "--scale", type=float, default=1.0, help="multiplies every adapter's scale (default: 1)"
    )
    combine = action("combine", "Make several adapters of one base into one.")
    combine.add_argument("--rank", type=int, metavar="N", help="truncate to this (default: exact)")
    for several in (merge, combine):
        several.add_argument(
            "--adapter",
            dest="adapters",
            action="append",
            required=True,
            metavar="DIR[:SCALE]",
            help="an adapter and its scale; give it once for each",
        )

    export = action("export", "Write an adapter in PEFT's format.")
    export.add_argument("adapter", metavar="DIR", help="our adapter")
    export.add_argument(
        "--fan-in-fan-out", action="store_true", help="the PyTorch model stores weights [in, out]"
    )
    for writer in (merge, combine, export):
        writer.add_argument(
            "--out", required=True, metavar="PATH", help="where to write; it must not exist"
        )


def _add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="a Python file with get_config()")
    parser.add_argument(
        "--help-config",
        action=_ListConfigKeys,
        nargs=0,
        default=argparse.SUPPRESS,
        help="list every config key with its default and meaning, and exit",
    )


def _add_other_markets(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--also",
        action="append",
        metavar="PATH[:SYMBOL]",
        help="another market, as an input; give it once for each",
    )


def _add_reading_flags(parser: argparse.ArgumentParser) -> None:
    bars = parser.add_argument_group("choosing the bars")
    bars.add_argument("--symbol", help="which instrument, if the data holds several")
    bars.add_argument(
        "--universe", metavar="all|A,B,C", help="many instruments, for one model and one portfolio"
    )
    bars.add_argument("--start", metavar="TIME", help="the first time to use, in UTC: 2024-01-31")
    bars.add_argument("--end", metavar="TIME", help="use only data before this time")
    bars.add_argument("--interval", metavar="LENGTH", help="make longer bars: 5m, 1h, 1d")
    files = parser.add_argument_group("for a file that is ambiguous or very large")
    files.add_argument(
        "--timezone", metavar="ZONE", help="the zone of times that have none (default: UTC)"
    )
    files.add_argument("--date-order", choices=("dmy", "mdy", "ymd"), help="if dates read two ways")
    files.add_argument("--decimal", choices=("point", "comma"), help="if numbers read both ways")
    files.add_argument(
        "--columns", metavar="ROLE=NAME,...", help="each role's name or place: time=Datum,close=5"
    )
    files.add_argument("--encoding", metavar="NAME", help="of text that is not UTF-8: cp1251, gbk")
    files.add_argument(
        "--splits", choices=("adjust", "keep"), help="for jumps in price that look like splits"
    )
    files.add_argument("--max-bars", type=int, metavar="N", help="refuse more rows than this")
    files.add_argument("--max-mb", type=float, metavar="MB", help="refuse more data, decompressed")
