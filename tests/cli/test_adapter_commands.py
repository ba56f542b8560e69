import dataclasses
import json
import shutil
import signal
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file, save_file

import liquidjax
from liquidjax import lora, market
from liquidjax.cli.main import main
from liquidjax.forecast.forecasting.forecaster import load_model
from liquidjax.market.times import to_time
from tests.processes import COMMAND, Fork, finish
from tests.small import contents

FIXTURES = Path(__file__).parents[1] / "fixtures"
BARS = market.simulate(1500, strength=0.3, seed=5).bars
LATER = "2021-01-01T00:00:00Z"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """`run`, its adapters `a` and `b`, and `twin`, a model that differs from it in one weight."""
    folder = tmp_path_factory.mktemp("files")
    shutil.copytree(FIXTURES / "format-1/run", folder / "run")
    shutil.copytree(FIXTURES / "forecaster-adapter-1/adapter", folder / "a")
    market.write_dbn(BARS, folder / "bars.dbn")
    model, record = load_model(folder / "run"), lora.load(folder / "a")
    weights, rng = jax.tree.map(np.copy, model.params), np.random.default_rng(0)
    save_file({f"{n}.kernel": w["kernel"] for n, w in weights.items()}, folder / "base.safetensors")

    inputs, outputs = weights["input"]["kernel"].shape
    a, b = (rng.normal(0, 0.1, shape).astype(np.float32) for shape in ((inputs, 3), (3, outputs)))
    other = {"input.kernel": lora.Factors(a, b, 6.0)}
    lora.save(
        folder / "b", dataclasses.replace(record, adapter=other, metadata={"last_seen": LATER})
    )
    weights["heads"]["bias"][0] += 1e-3
    model.with_params(weights).save(folder / "twin")
    twin = lora.capture(other, weights, lora.fingerprint(weights, "twin"), {"last_seen": LATER})
    lora.save(folder / "of-twin", twin)

    shutil.copytree(folder / "a", folder / "partial")
    shutil.rmtree(folder / "partial/state/d")
    lora.export_peft(folder / "peft", other)
    for name, option in {"dora": {"use_dora": True}, "gpt": {"fan_in_fan_out": True}}.items():
        shutil.copytree(folder / "peft", folder / name)
        path = folder / name / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | option))
    shutil.copytree(folder / "peft", folder / "whole")
    path = folder / "whole/adapter_model.safetensors"
    save_file(load_file(path) | {"base_model.model.norm.weight": np.ones(2, np.float32)}, path)
    return folder


@pytest.fixture
def cli(files, capsys, tmp_path, monkeypatch):
    shutil.copytree(files, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)

    def run(command, status=0):
        found = main(command.split())
        output = capsys.readouterr()
        assert found == status, output.err
        return output

    return run


def update(folder, target="input.kernel"):
    factors = (lora.read_peft if "peft" in folder else lora.load)(folder).adapter[target]
    return factors.alpha / factors.rank * factors.a.astype(float) @ factors.b


def test_from_adapting_to_deploying(cli):
    brief = "--config.adapter.epochs 2 --config.adapter.learning_rate=0.01"
    done = cli(f"adapt run --data bars.dbn --out new {brief} --config.train.epochs=1")
    assert all(words in done.out for words in ("frozen", "adapted", "Adapting ", "Saved in new"))
    assert "not train.epochs" in done.err
    summary = json.loads(cli("adapter inspect new --json").out)["metadata"]
    start = f"--data bars.dbn --start {summary['parts']['holdout']['first_time']}"
    scored = cli(f"backtest run --adapter new {start} --json")
    assert (json.loads(scored.out)["r2"], scored.err) == (summary["holdout"]["adapted"]["r2"], "")
    assert "its adapter" in cli("predict run --adapter new --data bars.dbn --out 1.csv").err

    assert "parameters changed" in cli("adapter merge --base run --adapter new --out merged").out
    assert summary["last_seen"] in cli("predict merged --data bars.dbn --out 2.csv").err
    pd.testing.assert_frame_equal(pd.read_csv("1.csv"), pd.read_csv("2.csv"))
    assert "a merge has none" in cli("report merged", status=2).err
    assert "another base" in cli(f"backtest merged --adapter new {start}", status=2).err
    for base in ("merged", "run --adapter new"):
        cli(f"adapt {base} --data bars.dbn --out next {brief}")
        train = lora.load("next").metadata["parts"]["train"]
        assert train["first_time"] == summary["parts"]["holdout"]["first_time"]
        shutil.rmtree("next")


def test_adding_an_adapter_to_one_that_continues_it_is_warned_of(cli):
    brief = "--data bars.dbn --config.adapter.epochs=2 --config.adapter.learning_rate=0.01"
    market.write_dbn(BARS[:1300], "first.dbn")
    cli(f"adapt run --out one {brief} --data first.dbn")
    cli(f"adapt run --adapter one --out two {brief}")
    for action in ("merge --base run", "combine"):
        for scales, is_twice in {(1, 1): True, (0.3, 0.7): False, (-1, 3): False}.items():
            both = "--adapter one:{} --adapter two:{}".format(*scales)
            assert ("two continues one" in cli(f"adapter {action} {both} --out x").err) == is_twice
            shutil.rmtree("x")
    assert not cli("adapter combine --adapter a --adapter two --out x").err


def test_an_adapter_of_another_instrument_is_warned_of(cli):
    record = lora.load("b")
    lora.save("b", dataclasses.replace(record, metadata=record.metadata | {"symbol": "QQQ"}))
    assert "adapter b on QQQ" in cli("predict run --adapter b --data bars.dbn --out f.csv").err
    assert "adapter b on QQQ" in cli("adapter merge --base run --adapter b --out x").err


def test_simulate_takes_the_flip(cli):
    cli("simulate --out flip.dbn --bars 900 --flip-at 400")
    expected = market.simulate(900, flip_at=400).bars
    np.testing.assert_allclose(market.read_bars("flip.dbn").close, expected.close)


@pytest.mark.parametrize("base", ["run", "run/model"])
def test_a_merge_adds_scaled_updates_and_moves_the_cut_off(cli, base):
    cli(f"adapter merge --base {base} --adapter a:-0.5 --adapter b --scale 2 --out merged")
    before, after = liquidjax.load("run"), liquidjax.load("merged")
    expected = before.params["input"]["kernel"] - update("a") + 2 * update("b")
    np.testing.assert_allclose(after.params["input"]["kernel"], expected, atol=1e-6)
    np.testing.assert_array_equal(after.params["input"]["bias"], before.params["input"]["bias"])
    assert after.cut_off == to_time(LATER)
    assert not Path("merged/summary.json").exists()


def test_inspect_agrees_with_the_dense_update(cli):
    for folder in ("b", "peft"):
        found = json.loads(cli(f"adapter inspect {folder} --json").out)["targets"]["input.kernel"]
        assert (found["rank"], found["scale"], found["sparsity"]) == (3, 2, 0)
        assert found["norm"] == pytest.approx(np.linalg.norm(update("b")))
        assert f"{found['norm']:.3g}" in cli(f"adapter inspect {folder}").out
    assert "norm.weight" in cli("adapter inspect whole").out
    long = "model.language_model.layers.11.self_attn.q_proj.kernel"
    lora.export_peft("long", {long: lora.load("b").adapter["input.kernel"]})
    assert cli("adapter inspect long").out.count(long) == 2


def test_combining_is_exact_or_says_its_error(cli):
    Path("b").rename("at-12:30")
    expected = 2 * update("a") + update("at-12:30")
    cli("adapter combine --adapter a:2 --adapter at-12:30 --out exact")
    np.testing.assert_allclose(update("exact"), expected, atol=1e-6)
    assert liquidjax.load("run", "exact").cut_off == to_time(LATER)
    told = cli("adapter combine --adapter a:2 --adapter at-12:30:1 --rank 1 --out cut").out
    assert f"{np.linalg.norm(update('cut') - expected) / np.linalg.norm(expected):.2%}" in told

    # Its targets now differ in rank, and training must keep each one's.
    shutil.rmtree("exact")
    lora.save("b", dataclasses.replace(lora.load("at-12:30"), metadata={}))
    assert "b does not say which" in cli("adapter combine --adapter a --adapter b --out exact").err
    cli("adapt run --data bars.dbn --adapter exact --out on --config.adapter.epochs=1")
    ranks = {path: factors.rank for path, factors in lora.load("on").adapter.items()}
    assert (ranks["input.kernel"], ranks["readout.kernel"]) == (5, 2)


def test_exports_combine_and_merge_into_safetensors(cli):
    cli("adapter export a --out peft-a")
    cli("adapter combine --adapter peft-a --adapter peft:-1 --out peft-sum")
    cli("adapter merge --base base.safetensors --adapter peft-sum:0.5 --out merged.safetensors")
    before, after = (
        load_file(f"{name}.safetensors")["input.kernel"] for name in ("base", "merged")
    )
    np.testing.assert_allclose(after - before, (update("a") - update("b")) / 2, atol=1e-6)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("predict twin --adapter a --data bars.dbn --out f.csv", "heads.bias has other values"),
        ("adapt twin --adapter a --data bars.dbn --out x", "belongs to another base"),
        ("adapter merge --base twin --adapter a --out x", "belongs to another base"),
        ("adapter merge --base run --adapter a --adapter of-twin --out x", "another base"),
        ("adapter combine --adapter a --adapter of-twin --out x", "another base"),
        ("backtest run --adapter partial --data bars.dbn", "damaged"),
        ("adapter inspect partial", "damaged"),
        ("adapter merge --base run --adapter partial --out x", "damaged"),
        ("adapter export partial --out x", "damaged"),
        ("predict a --data bars.dbn --out f.csv", "is an adapter, not a model"),
        pytest.param(f"adapter inspect {'x' * 300}", "name too long", id="unusable path"),
        ("adapter inspect nowhere", "no adapter"),
        ("adapter inspect run/model", "not an adapter"),
        ("adapter merge --base base.safetensors --adapter dora --out x", "use_dora"),
        ("adapter merge --base base.safetensors --adapter a --out x", "export the adapter first"),
        ("adapter merge --base run --adapter peft --out x", "safetensors base only"),
        ("adapter merge --base nowhere --adapter a --out x", "nowhere"),
        ("adapter merge --base run --adapter a:half --out x", "must be a number"),
        ("adapter merge --base run --adapter a:nan --out x", "finite"),
        ("adapter merge --base run --adapter= --out x", "path is empty"),
        ("predict run --adapter= --data bars.dbn --out f.csv", "path is empty"),
        ("adapter combine --adapter a --adapter peft --out x", "a is not. Export it first"),
        ("adapter combine --adapter peft --adapter nowhere --out x", "no adapter at"),
        ("adapter combine --adapter a:1e300 --out x", "Lower the scales"),
        ("adapter combine --adapter gpt --adapter peft --out x", "fan_in_fan_out"),
        ("adapter combine --adapter whole --adapter peft --out x", "replaces norm.weight"),
        ("adapter export peft --out x", "already"),
        ("adapt run --data bars.dbn --out x --config.adapter.rank=0", "at least 1"),
        ("adapter combine --adapter a --adapter b --rank 0 --out x", "at least 1"),
        ("adapt run --data bars.dbn --out run", "would overwrite"),
        ("adapt run --data bars.dbn --out run/model/x", "would overwrite"),
        ("adapt run --data bars.dbn --out bars.dbn", "would overwrite"),
        ("adapt run --data bars.dbn --adapter a --out a", "would overwrite"),
        ("adapt run --data bars.dbn --out b", "already exists"),
        ("adapter merge --base run --adapter a --out run", "would overwrite"),
        ("adapter merge --base run --adapter a --out a", "would overwrite"),
        (
            "adapter merge --base base.safetensors --adapter peft --out base.safetensors",
            "overwrite",
        ),
        ("adapter combine --adapter a --adapter b --out b", "would overwrite"),
        ("adapter export a --out a", "would overwrite"),
    ],
)
def test_refusals_name_the_cause_and_write_nothing(cli, command, cause):
    before = contents("."), sorted(Path().rglob("*"))
    message = cli(command, status=2).err
    assert cause in message
    assert message.count("\n") == 1
    assert (contents("."), sorted(Path().rglob("*"))) == before


KILLED_WHILE_WRITING = """
import os, signal
from liquidjax.store.runs import RunFolder
RunFolder.write_manifest = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_killed_merge_of_a_run_leaves_no_output(cli):
    merge = "adapter merge --base run --adapter a --out merged"
    finish(Fork(KILLED_WHILE_WRITING + COMMAND, *merge.split()), status=-signal.SIGKILL)
    assert not Path("merged").exists()
    cli(merge)
    assert [path.name for path in Path().glob("*merged*")] == ["merged"]
