"""Running statistics follow the data in any units, and pass over wild values."""

import numpy as np
import pytest
import torch as th
from hypothesis import given, settings
from hypothesis import strategies as st

from sb3_ais.algorithms.return_scale import ReturnScale
from sb3_ais.networks.kernels.moments import standardise
from sb3_ais.networks.scaling import RewardStandardiser, Standardiser

QUICK = settings(max_examples=40, deadline=None, derandomize=True, database=None)
SOURCES = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "uniform": lambda rng, shape: rng.random(shape),
    "bit": lambda rng, shape: rng.integers(2, size=shape).astype(float),
    "flag": lambda rng, shape: (rng.random(shape) < 0.05).astype(float),
    "skewed": lambda rng, shape: rng.exponential(size=shape),
}
streams = st.builds(
    lambda name, seed: SOURCES[name](np.random.default_rng(seed), (8, 256, 1)),
    st.sampled_from(list(SOURCES)),
    st.integers(0, 1000),
)
wild_values = st.builds(lambda sign, power: sign * 10.0**power, st.sampled_from([-1, 1]), st.integers(3, 36))


def fitted(batches, standardiser=None):
    standardiser = standardiser or Standardiser(batches[0].shape[1])
    for batch in batches:
        standardiser.update(th.as_tensor(batch))
    standardiser.settle()
    return standardiser


@QUICK
@given(streams, st.integers(-30, 30), st.sampled_from([0, -7, 1e9]))
def test_they_equal_those_of_all_the_data_in_any_units(stream, power, offset):
    data = (stream + offset) * 10.0**power
    standardiser, flat = fitted(data), data.reshape(-1, 1)
    expected = fitted(stream)(th.as_tensor(stream.reshape(-1, 1)))
    np.testing.assert_allclose(expected, (stream - stream.mean()).reshape(-1, 1) / stream.std(), rtol=0.05, atol=0.03)
    np.testing.assert_allclose(standardiser(th.as_tensor(flat)), expected, atol=1e-3)
    compiled = standardise(flat, standardiser.mean.numpy(), standardiser.gain.numpy(), 10.0)
    np.testing.assert_allclose(compiled, expected, atol=1e-3)


@QUICK
@given(streams, wild_values, st.integers(0, 7), st.sampled_from([slice(0, 1), slice(99, 100), slice(40, 43)]))
def test_a_wild_value_leaves_no_trace(stream, wild, batch, where):
    spoilt = stream.copy()
    spoilt[batch, where] = wild
    standardiser = fitted(spoilt)
    assert standardiser.gain.item() == pytest.approx(1 / stream.std(), rel=0.1)
    assert standardiser.mean.item() == pytest.approx(stream.mean(), abs=0.1 * stream.std())


def test_a_wild_value_in_an_entry_that_had_not_yet_varied():
    stream = SOURCES["bit"](np.random.default_rng(0), (8, 256, 1))
    stream[:2], stream[0, 9] = 0, 1e20
    assert fitted(stream).gain.item() == pytest.approx(2, rel=0.1)


def test_a_code_for_no_reading_never_gets_in():
    rng = np.random.default_rng(0)
    stream = np.where(rng.random((50, 256, 1)) < 0.1, -9999, rng.normal(size=(50, 256, 1)))
    assert fitted(stream).gain.item() == pytest.approx(1, rel=0.1)


def test_a_range_that_really_grows_is_followed():
    stream = np.random.default_rng(0).normal(size=(40, 256, 1))
    stream[4:] *= 1e4
    assert fitted(stream).gain.item() == pytest.approx(1e-4, rel=0.3)


def test_a_rare_reward_has_unit_size():
    standardiser = fitted([(np.arange(1000)[:, None] < 2) * 0.02], RewardStandardiser())
    assert standardiser(th.tensor([0.02])).item() == pytest.approx(1, abs=0.01)


def return_scale(rollouts):
    scale = ReturnScale()
    for rewards in rollouts:
        scale = scale.after(rewards, np.full(rewards.shape, 0.9))
    return scale


@QUICK
@given(streams, wild_values, st.integers(0, 4))
def test_a_wild_reward_leaves_little_trace(stream, wild, batch):
    spoilt = stream.copy()
    spoilt[batch, 17] = wild
    gains = [fitted(rewards, RewardStandardiser()).gain.item() for rewards in (stream, spoilt)]
    assert 0.5 < gains[0] / gains[1] < 2 and 0.5 < return_scale(stream).lasting / return_scale(spoilt).lasting < 2


def test_the_unit_of_a_return_outlasts_a_drought():
    rewards = np.zeros((3000, 16, 2))
    rewards[0, 3] = 5
    assert return_scale(rewards).lasting == return_scale(rewards[:1]).lasting > 1
