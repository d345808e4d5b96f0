import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from gradwire.models.segmentation_losses import LOSSES
from tests.models import oracles
from tests.models.graphs import evaluate

NOISE = np.random.RandomState(0).normal(size=(3, 8, 8, 1)).astype(np.float32)
MASKS = (np.random.RandomState(1).rand(3, 8, 8, 1) < 0.3).astype(np.float32)
CASES = {
    "poor": (NOISE, MASKS),
    "good": (NOISE + 8 * MASKS - 4, MASKS),
    "soft": (NOISE, 0.7 * MASKS),
    "clean": (NOISE, 0 * MASKS),
    "saturated": (np.sign(NOISE) * 80, MASKS),
}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("case", CASES)
def test_losses_match_the_oracle_and_have_finite_gradients(name, case):
    def build():
        logits, masks = map(tf.constant, CASES[case])
        loss = LOSSES[name](logits, masks)
        return loss, tf.gradients(loss, logits)[0]

    loss, gradient = evaluate(build)
    assert loss == pytest.approx(oracles.loss(name, *CASES[case]), rel=1e-4)
    assert np.isfinite(gradient).all()


def test_the_cases_lie_on_both_sides_of_the_adaptive_switch():
    good, poor = (oracles.loss("dice_sorensen", *CASES[case]) for case in ("good", "poor"))
    assert good < 0.3 < poor
