import numpy as np
import pytest

from liquidjax import swarm
from liquidjax.swarm.evaluation import Swarm
from liquidjax.swarm.sequences import scored_steps, windows_by_part
from liquidjax.swarm.training.history import Budget
from liquidjax.swarm.training.plan import Plan
from liquidjax.swarm.trial import Fold
from tests.swarm.common import particle_of

PARTICLES = [
    {"hidden_size": 9, "backbone_depth": 1, "batch_size": 5, "learning_rate": 1e-2},
    {"hidden_size": 12, "backbone_depth": 1, "batch_size": 11},
]
TRAIN, VALIDATION = [slice(0, 150), slice(0, 260)], [slice(150, 255), slice(260, 400)]


def test_each_fold_equals_a_swarm_given_only_its_rows(float64):
    x = np.random.default_rng(0).normal(size=(400, 3))
    y = np.cumsum(x[:, :1], axis=0) % 1
    train, own = windows_by_part(x, y, None, [(rows, 7) for rows in TRAIN], 8, 1)
    validation, held_out = windows_by_part(x, y, None, [(rows, 7) for rows in VALIDATION], 8, 1)
    folds = list(map(Fold, own, held_out))
    pooled = Swarm(train, validation, Plan.for_this_machine("single"), True, folds).evaluate(
        [particle_of(**values) for values in PARTICLES], Budget(3, 3, windows_per_epoch=30)
    )

    for k, parts in enumerate(zip(TRAIN, VALIDATION, strict=True)):
        data = [swarm.Sequences.windows(x[rows], y[rows], length=8) for rows in parts]
        alone = swarm.evaluate(PARTICLES, *data, epochs=3, layout="single", windows_per_epoch=30)
        for i, trial in enumerate(alone):
            assert pooled[i].folds[k].val_losses == pytest.approx(trial.val_losses, rel=1e-10)
            assert pooled[i].folds[k].convergence.steps == trial.convergence.steps
            assert set(trial.health) <= set(pooled[i].health)

    targets = np.concatenate([y[rows][1:] for rows in VALIDATION])
    for i, trial in pooled.items():
        errors = trial.outputs[scored_steps(validation)] - targets
        assert trial.val_loss == pytest.approx(np.mean(errors**2), rel=1e-10)
        kernels = (t.params["heads"]["kernel"] for t in (trial, alone[i]))
        np.testing.assert_allclose(*kernels, atol=1e-10)
