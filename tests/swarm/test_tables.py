"""`Sequences.from_table`, and models of tables."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from liquidjax import LiquidJaxError, LiquidJaxWarning, swarm
from liquidjax.swarm import Sequences

LONG = {"id": "id", "time": "minute", "channel": "variable", "value": "value"}
PARTICLE = {"hidden_size": 16, "backbone_depth": 1, "learning_rate": 0.02, "batch_size": 16}


def stays(seed, count=120):
    """Events in no order. A stay ends badly if its lactate is high, and more so in the ward "b"."""
    rng, rows, outcomes = np.random.default_rng(seed), [], {}
    for number in range(count):
        name, level, ward = f"p{number:03}", rng.normal(), str(rng.choice(["a", "b", "c"]))
        rows.append((name, 0, "ward", ward))
        for minute in rng.integers(0, 600, rng.integers(2, 12)):
            rows.append((name, minute, "pulse", 80 + 15 * rng.normal()))
        for minute in rng.integers(0, 600, rng.integers(1, 4)):
            rows.append((name, minute, "lactate", 1e-3 * np.exp(level + 0.1 * rng.normal())))
        outcomes[name] = "died" if level + 2 * (ward == "b") > 1.2 else "lived"
    events = pd.DataFrame(rows, columns=list(LONG.values())).sample(frac=1, random_state=seed)
    return events, pd.Series(outcomes, name="outcome").sample(frac=1, random_state=seed)


EVENTS, OUTCOMES = stays(0)
NEW, NEW_OUTCOMES = stays(1)


def read(events=EVENTS, labels=OUTCOMES, **changes):
    return Sequences.from_table(events, labels=labels, **LONG | changes)


def frame(data):
    return pd.DataFrame(data.arrays.x, data.step_ids, list(map(str, data.schema.channels)))


@pytest.fixture(scope="module")
def model():
    return swarm.evaluate([PARTICLE], *read().split(0.2), epochs=20)[0].model


@pytest.mark.parametrize("step", [None, 60])
def test_a_long_table_is_what_pandas_pivots_it_to(step):
    numbers = EVENTS[EVENTS.variable != "ward"].astype({"value": float})
    numbers["at"] = numbers.minute // step * step if step else numbers.minute
    expected = numbers.pivot_table("value", ["id", "at"], "variable", "mean")
    data = read(step=step)
    found = frame(data).rename(lambda minute: minute // step * step if step else minute, level=1)
    np.testing.assert_allclose(found.loc[expected.index, expected.columns], expected)
    assert found.drop(expected.index)[expected.columns].isna().all(axis=None)
    times = found.index.get_level_values(1).to_series(index=found.index)
    np.testing.assert_array_equal(data.arrays.dt, times.groupby(level=0).diff().fillna(0))
    assert list(data.ids) == sorted(OUTCOMES.index)
    np.testing.assert_array_equal(data.targets()[:, 0], OUTCOMES[data.ids] == "died")


def test_dates_in_any_zone_or_as_text_are_durations():
    start = pd.Timestamp("2024-03-30 23:10", tz="Europe/Berlin")  # The clocks change that night.
    dates = start + pd.to_timedelta(EVENTS.minute, "min")
    expected = read(step=60)
    for times in (dates, dates.astype(str), dates.dt.as_unit("s"), dates - start):
        data = read(EVENTS.assign(minute=times), step="1h")
        np.testing.assert_array_equal(data.arrays.x, expected.arrays.x)
        np.testing.assert_array_equal(data.arrays.dt, 60 * expected.arrays.dt)
    days = read(EVENTS.assign(minute=EVENTS.minute / 1440), step=1 / 24)
    np.testing.assert_array_equal(days.arrays.x, expected.arrays.x)


WIDE = pd.DataFrame(
    {
        "id": [2, 1, 1, 1, 2],
        "hour": [0.5, 2.0, 0.0, 0.25, 3.0],
        "pulse": pd.array([60, None, 80, 90, 70], "Int64"),
        "sex": ["f", "m", "m", "m", "f"],
        "sick": [0, 1, 0, 1, 0],
    }
)


def wide(table=WIDE, **changes):
    return Sequences.from_table(table, **{"id": "id", "time": "hour"} | changes)


def test_a_wide_table_has_its_categories_its_static_rows_and_a_label_at_each_step():
    data = wide(labels="sick", static=pd.DataFrame({"id": [2, 1], "age": [40, 70]}))
    assert list(frame(data)) == ["pulse", "sex=f", "sex=m", "age"]
    expected = [[80, 0, 1, 70], [90, 0, 1, 70], [np.nan, 0, 1, 70], [60, 1, 0, 40], [70, 1, 0, 40]]
    np.testing.assert_array_equal(data.arrays.x, expected)
    assert list(data.step_ids) == [(1, 0), (1, 0.25), (1, 2), (2, 0.5), (2, 3)]
    assert data.targets().argmax(axis=1).tolist() == [0, 1, 1, 0, 0]
    indexed = wide(WIDE.set_index(["id", "hour"]), labels="sick")
    np.testing.assert_array_equal(indexed.arrays.x, data.arrays.x[:, :3])


def test_a_label_that_never_changes_is_its_sequences_and_is_never_an_input():
    table = WIDE.assign(sick=WIDE.id == 1)
    for labels in ("sick", table.groupby("id").sick.first()):
        data = wide(table, labels=labels)
        assert data.targets().tolist() == [[0, 1], [1, 0]]
        assert "sick" not in frame(data)
    assert wide(table, labels="sick", per="step").has_target_at_each_step


def test_a_bin_takes_no_reading_from_after_its_label():
    table = WIDE.assign(sick=[0, 1, 0, None, 1])
    data = wide(table, labels="sick", step=1)
    assert frame(data).pulse[1].tolist()[:2] == [80, 90]
    assert data.arrays.weight.tolist() == [1, 0, 1, 1, 1]


def test_a_column_that_is_given_itself_belongs_to_its_rows():
    table = WIDE.assign(sick=WIDE.id == 1).sort_values("hour")
    for part in (table, table[1:]):
        data = wide(part, labels=table.sick)
        assert (data.targets().tolist(), "sick" in frame(data)) == ([[0, 1], [1, 0]], False)
    data = wide(targets=WIDE.pulse.rename("later") + 1)
    assert data.targets().ravel().tolist() == [81, 91, 61, 71]


def test_of_several_targets_none_has_a_reading_from_after_it():
    table = pd.DataFrame({"id": 1, "hour": [0, 10, 20, 70], "x": [1, 100, 1000, 5]})
    table = table.assign(u=[1, None, None, 3], v=[None, 7, 2, 4])
    data = wide(table, targets=["u", "v"], step=60)
    expected = [[1, 1, np.nan], [550, np.nan, 2], [5, 3, 4]]
    np.testing.assert_array_equal(np.hstack([data.arrays.x, data.arrays.y]), expected)


def test_a_later_table_is_read_as_trainings_was_whatever_it_happens_to_hold():
    table = WIDE.assign(sex=["2", "m", "m", "m", "2"])
    [trial] = swarm.evaluate([PARTICLE], wide(table, labels="sick"), None, epochs=1)
    well = table[table.id == 2].assign(sex=2)  # Its label never changes, and its code is a number.
    expected = trial.predict(wide(table, labels="sick"))[3:]
    np.testing.assert_allclose(trial.predict(wide(well, labels="sick")), expected, atol=1e-6)
    assert trial.score(wide(well, labels="sick")) == trial.score(
        wide(well, labels="sick", per="step")
    )


def test_several_labels_of_text_keep_their_meaning():
    table = WIDE.assign(smokes=["no", "yes", "yes", "no", "no"])

    def given(smokes):
        return wide(table.assign(smokes=smokes), labels=["sick", "smokes"])

    [trial] = swarm.evaluate([PARTICLE], given(table.smokes), None, epochs=1)
    assert trial.score(given(pd.Categorical(table.smokes, ["yes", "no"]))) == trial.score(
        given(table.smokes)
    )
    assert not trial.model.matched(given("no")).targets()[:, 1].any()
    with pytest.raises(LiquidJaxError, match="smokes=Yes"):
        trial.score(given(table.smokes.str.title()))


def test_slices_and_splits_keep_each_sequence_with_its_id_and_its_label():
    data = read()
    train, validation = data.split(0.25, seed=3)
    assert sorted([*train.ids, *validation.ids]) == list(data.ids)
    assert len(validation) == 30
    assert abs(validation.targets()[:, 0].sum() - data.targets()[:, 0].sum() / 4) <= 1
    assert list(data.split(0.25, seed=4)[1].ids) != list(validation.ids)
    for part in (validation, data[5:9], data[[7, 2]], data[data.ids == "p011"], data[-1]):
        pd.testing.assert_frame_equal(frame(part), frame(data).loc[part.ids])
        np.testing.assert_array_equal(part.targets()[:, 0], OUTCOMES[part.ids] == "died")


def test_a_raw_table_is_learnt_and_new_ones_are_matched_by_name(model):
    test = read(NEW, NEW_OUTCOMES)
    assert model.classes == ["died", "lived"]
    assert model.channels == ["lactate", "pulse", "ward=a", "ward=b", "ward=c"]
    chances = pd.DataFrame(model.predict_proba(test), test.ids, model.classes)
    right = chances.idxmax(axis=1) == NEW_OUTCOMES[test.ids]
    assert model.score(test, "accuracy") == right.mean() > 0.85

    # These stays have one ward and one outcome, no labels, or a channel that is new.
    in_b = NEW.id[NEW.value == "b"]
    few = in_b[in_b.map(NEW_OUTCOMES) == "lived"]
    events = NEW[NEW.id.isin(few)]
    extra = pd.concat([events, events.assign(variable="new", value=1.0)])
    for data in (read(events, NEW_OUTCOMES), read(events, None), read(extra, None)):
        np.testing.assert_allclose(model.predict_proba(data), chances.loc[data.ids], atol=1e-5)
    assert model.score(read(events, NEW_OUTCOMES), "accuracy") == right[few].mean()


def test_what_only_validation_has_changes_no_training():
    def trained(events):
        data = read(events)
        return swarm.evaluate([PARTICLE], data[:90], data[90:], epochs=2)[0].train_losses

    is_last = EVENTS.id == "p119"
    changed = EVENTS.assign(value=EVENTS.value.mask(is_last & (EVENTS.variable == "ward"), "z"))
    extra = EVENTS[is_last].assign(variable="rare", value=1e6)
    assert trained(pd.concat([changed, extra])) == trained(EVENTS)


def test_a_model_of_a_table_is_saved_stepped_and_exported_with_its_encoding(model, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    test = read(NEW, None)[:4]
    model.save(tmp_path / "model")
    loaded = swarm.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.predict(test), expected := model.predict(test))
    loaded.export(tmp_path / "model.onnx")
    session = runtime.InferenceSession(tmp_path / "model.onnx")
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["channels"]) == model.channels

    for name, last in zip(test.ids, expected, strict=True):
        state, exported, before = loaded.start(), loaded.start(), 0
        for minute, own in NEW[NEW.id == name].groupby("minute"):
            readings = {
                n: v.iloc[0] if n == "ward" else v.mean() for n, v in own.groupby("variable").value
            }
            outputs, state = loaded.step(state, readings, minute - before)
            x = frame(test).loc[name, minute].reindex(model.channels).to_numpy("f")
            given = {"state": exported, "x": x, "dt": np.float32([minute - before])}
            (found, exported), before = session.run(None, given), minute
        np.testing.assert_allclose([outputs, found], [last, last], rtol=1e-3, atol=1e-3)


def test_several_labels_and_targets_are_matched_by_name():
    answers = pd.DataFrame(
        {"died": OUTCOMES == "died", "ward": OUTCOMES.sample(frac=1, random_state=0).to_numpy()}
    )
    amounts = answers.assign(ward=100.0 * (answers.ward == "died"))
    for kind, given in {"labels": answers, "targets": amounts}.items():
        data, swapped = (
            Sequences.from_table(EVENTS, **LONG, **{kind: own})
            for own in (given, given.iloc[:, ::-1])
        )
        [trial] = swarm.evaluate([PARTICLE], data, swapped, epochs=1)
        assert trial.score(data) == pytest.approx(trial.val_loss, rel=1e-4)
        assert trial.model.classes == (["died", "ward=lived"] if kind == "labels" else None)
    with pytest.raises(LiquidJaxError, match="not logits"):
        trial.predict_proba(data)


def test_a_renamed_channel_is_warned_of(model):
    with pytest.warns(LiquidJaxWarning, match="'Pulse'.*'pulse'"):
        model.predict(read(NEW.replace("pulse", "Pulse"), None))


@pytest.mark.parametrize(
    "use",
    [
        lambda model: model.predict(read(NEW.replace("b", "B"), None)),
        lambda model: model.step(model.start(), {"ward": "B"}, 0),
    ],
)
def test_a_misspelt_category_is_warned_of_at_the_users_line(model, use):
    with pytest.warns(LiquidJaxWarning, match="'ward' has 'B'") as caught:
        use(model)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.filterwarnings("ignore:'ward' has 'B ', which is read as 'b'")
def test_a_misspelt_category_is_read_as_trainings(model):
    tables = (read(NEW.replace("b", ward), None) for ward in ("b", "B "))
    np.testing.assert_array_equal(*map(model.predict, tables))
    steps = (model.step(model.start(), {"ward": ward}, 0)[0] for ward in ("b", "B "))
    np.testing.assert_array_equal(*steps)


def customers():
    """Only a purchase has a value. A customer leaves after more complaints than logins."""
    rng = np.random.default_rng(0)
    log = pd.DataFrame({"id": rng.integers(300, size=3000), "minute": rng.permutation(3000)})
    log["variable"] = rng.choice(["login", "complaint", "purchase"], 3000)
    log["value"] = np.where(log.variable == "purchase", rng.lognormal(3, 1, 3000), np.nan)
    counts = pd.crosstab(log.id, log.variable)
    return log, counts.complaint > counts.login


@pytest.fixture(scope="module")
def churn(tmp_path_factory):
    """In training, one complaint has an amount."""
    log, left = customers()
    log.loc[(log.variable == "complaint").idxmax(), "value"] = 20
    parts = read(log, left)[:240].split(0.2)
    result = swarm.tune(swarm.default_space(parts[0]), *parts, particles=2, generations=1)
    result.model.save(folder := tmp_path_factory.mktemp("churn") / "model")
    return swarm.load(folder)


@pytest.mark.parametrize(
    "written",
    [
        lambda values: values,
        lambda values: values.astype(object).fillna("").map(str),
        lambda values: values.map(str, na_action="ignore").astype(pd.ArrowDtype(pa.string())),
        lambda values: pd.arrays.ArrowExtensionArray(pa.array(values, from_pandas=False)),
    ],
)
def test_events_that_have_no_value_count_as_having_happened(churn, written):
    log, left = customers()
    assert churn.score(read(log.assign(value=written(log.value)), left)[240:], "auroc") > 0.95


def test_an_event_happens_whether_or_not_a_later_table_gives_it_a_value(churn):
    log, _ = customers()
    valued = log.assign(value=log.value.mask(log.variable == "login", 5))
    np.testing.assert_array_equal(churn.predict(read(valued, None)), churn.predict(read(log, None)))


def test_a_step_names_the_events_that_happened(churn):
    own, state = customers()[0].query("id == 299").sort_values("minute"), churn.start()
    assert own.variable.nunique() == 3
    for row, dt in zip(own.itertuples(), own.minute.diff().fillna(0), strict=True):
        value = {"login": True, "complaint": None, "purchase": row.value}[row.variable]
        outputs, state = churn.step(state, {"login": False, row.variable: value}, dt)
    np.testing.assert_allclose(outputs, churn.predict(read(own, None))[0], atol=1e-4)
    with pytest.raises(LiquidJaxError, match="NaN could mean either"):
        churn.step(state, {"login": np.nan}, 1)


def test_an_event_of_zero_did_not_happen_in_a_step_or_an_export(churn, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    churn.export(tmp_path / "model.onnx")
    session = runtime.InferenceSession(tmp_path / "model.onnx")
    expected, _ = churn.step(churn.start(), {"login": True}, 1)
    given = {"login=(happened)": 1, "complaint=(happened)": 0}
    x = pd.Series(given).reindex(churn.channels).to_numpy("f")
    exported, _ = session.run(None, {"state": churn.start(), "x": x, "dt": np.float32([1])})
    for found in (exported, churn.step(churn.start(), x, 1)[0]):
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_table_with_no_values_is_one_whose_values_are_blank():
    log, left = customers()
    absent = read(log.drop(columns="value"), left, value=None)
    blank = read(log.assign(value=np.nan), left)
    first, second = (swarm.evaluate([PARTICLE], d, None, epochs=1)[0] for d in (absent, blank))
    assert first.model.channels == second.model.channels
    np.testing.assert_array_equal(first.predict(blank), second.predict(absent))


def test_the_blanks_of_a_melted_table_change_nothing():
    melted = WIDE.assign(twice=2 * WIDE.hour).melt(["id", "hour"], ["pulse", "twice"])
    labels = WIDE.groupby("id").sick.last()
    trials = [
        swarm.evaluate([PARTICLE], read(table, labels, time="hour"), None, epochs=1)[0]
        for table in (melted, melted.dropna())
    ]
    assert melted.value.isna().any()
    assert trials[0].train_loss == trials[1].train_loss


def test_a_later_tables_blank_channel_is_unread_if_trainings_had_values(model):
    own = NEW[NEW.id == "p000"]
    blank = own.assign(value=own.value.where(own.variable == "pulse"))
    beside_others = read(pd.concat([blank, NEW[NEW.id != "p000"]]), None)[:1]
    np.testing.assert_allclose(model.predict(read(blank, None)), model.predict(beside_others))


def test_a_search_that_began_without_the_blank_rows_goes_on(tmp_path):
    parts = read(*customers()).split()
    options = {"particles": 2, "epochs": 1, "progress": False}
    blind = (part.without_blanks() for part in parts)
    began = swarm.tune(PARTICLE, *blind, tmp_path, generations=1, **options)
    resumed = swarm.tune(PARTICLE, *parts, tmp_path, generations=2, **options)
    assert resumed.records[:2] == began.records
    assert resumed.model.channels == ["purchase"]


def one_value(value, variable="pulse"):
    table = EVENTS.reset_index(drop=True)
    table.loc[table.index[table.variable == variable][0], "value"] = value
    return table


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: read(time="minutes"), "no column 'minutes', for time="),
        (lambda: read(EVENTS.to_numpy()), "DataFrame"),
        (lambda: read(EVENTS[:0]), "no rows"),
        (lambda: Sequences(EVENTS, None), "from_table"),
        (lambda: read(labels="death"), "no column 'death', for labels="),
        (lambda: read(labels=OUTCOMES.to_numpy()), "Series by id"),
        (lambda: read(labels=OUTCOMES.drop("p007")), "no label for the id 'p007'"),
        (lambda: read(labels=OUTCOMES.mask(OUTCOMES.index == "p008")), "for the id 'p008'"),
        (lambda: read(labels=pd.concat([OUTCOMES, OUTCOMES[["p001"]]])), "more than one.*'p001'"),
        (lambda: read(labels=pd.Series(np.arange(120) / 7, OUTCOMES.index)), "targets="),
        (lambda: read(labels=None, targets=OUTCOMES), "'outcome' holds categories"),
        (lambda: read(targets="minute"), "not both"),
        (lambda: read(one_value("<5")), "'pulse' seems to hold quantities.*'<5'"),
        (lambda: wide(WIDE.assign(pulse=["1,200", "2,5", "(3)", "−4", "5%"])), "'pulse' seems"),
        (lambda: wide(WIDE.assign(pulse="１２．５")), "'pulse' seems"),
        (lambda: wide(WIDE.assign(born="1950-03-01")), "'born' seems"),
        (lambda: wide(WIDE.assign(sex=["f", "m", "M ", "m", "f"])), "'sex' has both 'M ' and 'm'"),
        (lambda: read(EVENTS.assign(id=[" p000", *EVENTS.id[1:]])), "'id' has both"),
        (lambda: read(EVENTS.assign(variable=["Pulse", *EVENTS.variable[1:]])), "'Pulse'"),
        (lambda: wide(WIDE.assign(**{"Unnamed: 0": range(5)})), "row numbers"),
        (lambda: read(one_value(np.inf)), "'pulse' has an infinite value"),
        (lambda: read(EVENTS.assign(minute="noon")), "'minute'.*'noon'"),
        (
            lambda: read(EVENTS.assign(minute=EVENTS.minute.where(EVENTS.minute > 0))),
            "'minute' is empty",
        ),
        (lambda: read(EVENTS.assign(born=pd.Timestamp("1950"))), "'born' holds dates"),
        (lambda: read(EVENTS.assign(note=[f"n{i}" for i in range(len(EVENTS))])), "'note' has"),
        (lambda: read(EVENTS.assign(pulse=1)), "Two inputs are called 'pulse'"),
        (lambda: read(step="1h"), "number in their unit"),
        (lambda: read(step=0), "step"),
        (lambda: read(channel=None), "needs channel="),
        (lambda: read(static=pd.DataFrame({"age": [1]}, ["p000"])), "no static row for the id"),
        (lambda: wide(targets=WIDE.groupby("id").pulse.last()), "'pulse' has the name of"),
        (lambda: wide(WIDE.assign(zip="02139")), "'zip' seems"),
        (lambda: wide(WIDE.assign(seen=[[1]] * 5)), "'seen' holds a list"),
        (lambda: wide(WIDE.assign(hour=["1000", "1100", "1200", "1300", "1400"])), "'1000'"),
        (lambda: wide(WIDE.assign(hour=pd.Timestamp(0)), step="60"), "duration"),
        (lambda: wide(WIDE.assign(hour=0), labels="sick", step=1), "one id and one time"),
        (lambda: wide()["p1"], "ids.isin"),
        (lambda: swarm.evaluate([{}], wide(WIDE.assign(sick=1), labels="sick"), None), "one class"),
        (
            lambda: swarm.evaluate([{}], wide(labels="sick", time=None), wide(labels="sick")),
            "without time=",
        ),
        (lambda: wide(labels="sick", per="sequence"), "changes within the id 1"),
        (lambda: wide(WIDE.assign(sick=[0, None, 1, None, None]), labels="sick"), "per="),
        (lambda: wide(WIDE[["id", "hour", "sick"]], labels="sick"), "no inputs"),
        (lambda: wide(labels=["sick", "pulse"]), "'pulse' has 4"),
        (lambda: swarm.evaluate([{}], read(labels=None), None), "only to predict on"),
        (lambda: swarm.evaluate([{}], read(), read(step=60)), "step=None"),
        (lambda: swarm.evaluate([{}], read(), read(labels=OUTCOMES.str[0])), "labels include 'd'"),
        (
            lambda: swarm.evaluate(
                [{}], read(), read(EVENTS.assign(variable="x" + EVENTS.variable))
            ),
            "none of",
        ),
        (
            lambda: swarm.evaluate(
                [{}], wide(labels="sick"), wide(WIDE.drop(columns="sex"), labels="sick")
            ),
            "lacks the column 'sex'",
        ),
        (
            lambda: swarm.evaluate(
                [{}], wide(labels="sick"), wide(WIDE.assign(sex=1.5), labels="sick")
            ),
            "'sex' had categories in training, and here it has numbers",
        ),
    ],
)
def test_mistakes_are_named(call, cause):
    with pytest.raises(LiquidJaxError, match=cause):
        call()
