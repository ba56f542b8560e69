import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from liquidjax import LiquidJaxError, lora
from tests.lora.common import bits, network, trained, update

SCALES = [0.7, -1.3, 2.0]
SHAPE = (6, 12)  # Of heads.kernel.


@pytest.fixture(scope="module")
def adapters():
    """Of mixed ranks, scaling rules and targets."""
    params = network()
    return [
        trained(params, 1, seed=1, alpha=3),
        trained(params, 3, seed=2, alpha=5, rslora=True, targets=["heads", "readout"]),
        trained(params, 4, seed=3, targets="heads"),
    ]


def total(adapters, path):
    return sum(c * update(a[path]) for c, a in zip(SCALES, adapters, strict=True) if path in a)


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_adapters_add_under_their_scales_and_unmerge_undoes_it(adapters, convert):
    params = jax.tree.map(convert, network())
    merged, _ = lora.merge(params, adapters, SCALES, scale=0.5)
    assert bits(params) == bits(network())
    for name, layer in network().items():
        expected = layer | {"kernel": layer["kernel"] + 0.5 * total(adapters, f"{name}.kernel")}
        for part, values in expected.items():
            assert type(merged[name][part]) is type(params[name][part])
            np.testing.assert_allclose(merged[name][part], values, atol=2e-7)
    restored = lora.unmerge(merged, adapters, SCALES, scale=0.5)
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=2e-7), restored, params)


def test_the_report_counts_values_and_bytes(adapters):
    merged, report = lora.merge(network(), adapters[2])
    assert report.tensors == ("heads.kernel",)
    assert (report.parameters, report.parameters_changed) == (193, 72)
    assert (report.bytes_before, report.bytes_after) == (4 * (193 + 72), 4 * 193)
    assert report.percent_saved == pytest.approx(100 * 72 / 265)
    merged, report = lora.merge(network(), [])
    assert bits(merged) == bits(network())
    assert (report.parameters_changed, report.percent_saved) == (0, 0)


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_half_precision_is_summed_in_float32_and_rounded_once(convert):
    one = np.ones((1, 1), jnp.bfloat16)
    nudge = {"w": lora.Factors(one, one, alpha=2**-9)}  # A quarter of bfloat16's step at 1.
    merged, _ = lora.merge({"w": convert(one)}, [nudge] * 4)
    assert merged["w"].dtype == jnp.bfloat16
    assert merged["w"].item() == 1 + 2**-7


def test_float64_weights_keep_their_digits():
    params = network(dtype=float)
    adapter = trained(network(), targets="heads")
    expected = params["heads"]["kernel"] + update(adapter["heads.kernel"])
    np.testing.assert_allclose(lora.merge(params, adapter)[0]["heads"]["kernel"], expected, 1e-13)


def test_concatenation_is_exact(adapters):
    combined, errors = lora.combine(adapters, SCALES)
    assert (combined["heads.kernel"].rank, combined["input.kernel"].rank) == (8, 1)
    assert errors == dict.fromkeys(adapters[0], 0)
    for path, factors in combined.items():
        np.testing.assert_allclose(update(factors), total(adapters, path), atol=1e-7)


@pytest.mark.parametrize("rank", [1, 3, 7])
def test_truncation_is_the_best_of_its_rank_and_reports_its_error(adapters, rank):
    combined, errors = lora.combine(adapters, SCALES, rank=rank)
    for path, factors in combined.items():
        dense = total(adapters, path)
        u, s, vt = np.linalg.svd(dense, full_matrices=False)
        best = u[:, :rank] * s[:rank] @ vt[:rank]
        assert factors.rank <= rank
        np.testing.assert_allclose(update(factors), best, atol=1e-7)
        error = np.linalg.norm(dense - best) / np.linalg.norm(dense)
        assert errors[path] == pytest.approx(error, abs=1e-9)


def test_analysis_agrees_with_a_dense_svd(adapters):
    for path, found in lora.analyse(adapters[1]).items():
        dense = update(adapters[1][path])
        singular = np.linalg.svd(dense, compute_uv=False)[:3]
        p = singular / singular.sum()
        assert (found.rank, found.alpha, found.scale) == (3, 5, pytest.approx(5 / 3**0.5))
        np.testing.assert_allclose(found.singular_values, singular)
        assert found.norm == pytest.approx(np.linalg.norm(dense))
        assert found.effective_rank == pytest.approx(np.prod(p**-p))
        assert found.rank_share == pytest.approx(found.effective_rank / 3)


def test_analysis_of_known_updates():
    a, b = np.eye(6, 4), np.diag([2.0, 2, 0, 0])
    found = lora.analyse({"two": lora.Factors(a, b, 4), "zero": lora.Factors(a, 0 * b, 4)})
    assert (found["two"].effective_rank, found["two"].rank_share) == pytest.approx((2, 0.5))
    assert found["two"].sparsity == 34 / 40
    assert dataclasses.astuple(found["zero"])[3:] == ((0, 0, 0, 0), 0, 36 / 40, 0, 0)
    assert lora.combine([{"zero": lora.Factors(a, 0 * b, 4)}], rank=1)[1] == {"zero": 0}


def ones(shape, value=1.0):
    return {"heads.kernel": lora.Factors(np.ones((shape[0], 1)), np.full((1, shape[1]), value), 1)}


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: lora.merge(network(), ones((6, 1))), r"\(6, 1\), but .* \(6, 12\)"),
        (lambda: lora.merge(network(), ones(SHAPE), [1, 2]), "each of 1 adapters"),
        (lambda: lora.merge(network(), ones(SHAPE), [np.nan]), "scale must be a finite number"),
        (lambda: lora.merge(network(), ones(SHAPE, np.nan)), "NaN or infinity at heads.kernel"),
        (lambda: lora.merge(network(dtype=np.float16), ones(SHAPE, 1e5)), "what float16 can hold"),
        (lambda: lora.merge(network(dtype=np.int8), ones(SHAPE)), "int8"),
        (lambda: lora.combine([]), "nothing to combine"),
        (lambda: lora.combine([ones(SHAPE)], rank=0), "rank must be"),
        (lambda: lora.combine([ones(SHAPE), ones((6, 1))]), "one base"),
        (lambda: lora.analyse("runs/adapter"), "An adapter is a dict"),
    ],
)
def test_mistakes_are_named(call, cause):
    with pytest.raises(LiquidJaxError, match=cause):
        call()
