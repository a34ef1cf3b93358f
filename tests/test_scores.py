import math

import pytest
import torch as th

from sb3_ais.objectives.scores import IPMS, categorical_score, check_ipm, mixture_score, reward_loss

P, Q = th.tensor([0.5, 0.3, 0.2]).double(), th.tensor([0.2, 0.2, 0.6]).double()


def mean_categorical_score(ipm, q):
    return float(P @ categorical_score(ipm, q.log().expand(3, 3), th.arange(3)))


def mixture(weights, means, stds, batch):
    weights, means, stds = (th.as_tensor(part).double().expand(batch, -1) for part in (weights, means, stds))
    return weights.log(), means, stds


def test_mean_scores_on_three_points():
    assert mean_categorical_score("kl", Q) == pytest.approx(1.389715, abs=1e-6)
    # Ours includes the constant k(y, y) = 1, which makes it non-negative.
    assert mean_categorical_score("mmd", Q) - 1 == pytest.approx(-0.12)
    support = th.tensor([0.0, 1.0, 3.0]).double()
    energy = mixture_score("energy", *mixture(Q, support, [1e-9] * 3, 3), support)
    assert float(P @ energy) == pytest.approx(1.96, abs=1e-6)


def test_mmd_score_of_a_mixture():
    score = mixture_score("mmd", *mixture([0.3, 0.7], [-1, 1], [0.5, 1], 1), th.tensor([0.5]))
    assert float(score) - 1 == pytest.approx(-0.676662, abs=1e-6)


def test_mixture_scores_equal_their_definitions(seeded):
    law = th.distributions.MixtureSameFamily(
        th.distributions.Categorical(th.tensor([0.3, 0.7])),
        th.distributions.Normal(th.tensor([-1.0, 1.0]), th.tensor([0.5, 1.0])),
    )
    x, other = law.sample((2, 400_000))
    y, ours = th.tensor([0.5]), mixture([0.3, 0.7], [-1, 1], [0.5, 1], 1)
    assert float(mixture_score("kl", *ours, y)) == pytest.approx(-float(law.log_prob(y)), abs=1e-5)
    energy = 2 * (x - y).abs().mean() - (x - other).abs().mean()
    assert float(mixture_score("energy", *ours, y)) == pytest.approx(float(energy), abs=0.01)


def test_categorical_energy_score_equals_its_definition():
    distance = math.sqrt(2) * (1 - th.eye(3).double())
    assert mean_categorical_score("energy", Q) == pytest.approx(float(2 * P @ distance @ Q - Q @ distance @ Q))


@pytest.mark.parametrize("ipm", IPMS)
def test_the_true_law_scores_best(ipm, seeded):
    for q in th.randn(50, 3).double().softmax(1):
        assert mean_categorical_score(ipm, q) > mean_categorical_score(ipm, P)


def test_reward_loss_is_the_mean_squared_error():
    assert reward_loss(th.tensor([1.0, 2.0]), th.tensor([0.0, 4.0])) == 2.5


def test_wasserstein_is_explained():
    with pytest.raises(ValueError, match="paper trains with ipm='kl'"):
        check_ipm("wasserstein")
