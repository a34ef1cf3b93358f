"""Running statistics follow the data in any units, and pass over wild values."""

import numpy as np
import pytest
import torch as th
from hypothesis import given, settings, strategies as st

from sb3_ais.backends.cpu.crew import Calls, Job, Task
from sb3_ais.backends.kernels.rows import standardise
from sb3_ais.networks import moments
from sb3_ais.networks.moments import FENCE, FEW, LAST, MEAN, REACH
from sb3_ais.networks.scaling import RewardStandardiser, Standardiser
from sb3_ais.training.return_scale import ReturnScale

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
    compiled, statistics = np.empty(flat.shape, np.float32), (standardiser.mean.numpy(), standardiser.gain.numpy())
    call = standardise(np.array([0, len(flat)]), flat, *statistics, np.array([10.0]), compiled)
    Job([[Task(Calls(call), 0, 1)]], 1).run()
    np.testing.assert_allclose(compiled, expected, atol=1e-3)


@QUICK
@given(streams, wild_values, st.integers(0, 7), st.sampled_from([slice(0, 1), slice(99, 100), slice(40, 43)]))
def test_a_wild_value_leaves_no_trace(stream, wild, batch, where):
    glitched = stream.copy()
    glitched[batch, where] = wild
    standardiser = fitted(glitched)
    assert standardiser.gain.item() == pytest.approx(1 / stream.std(), rel=0.1)
    assert standardiser.mean.item() == pytest.approx(stream.mean(), abs=0.1 * stream.std())


def test_a_wild_value_in_an_entry_that_had_not_yet_varied():
    stream = SOURCES["bit"](np.random.default_rng(0), (8, 256, 1))
    stream[:2], stream[0, 9] = 0, 1e20
    assert fitted(stream).gain.item() == pytest.approx(2, rel=0.1)


def spoilt(stream, where, values):
    return np.where(where, values, stream)


#: From a clean stream of 30 batches, a uniform draw for each value, its batch's number, and garbage of unit size
FAULTS = {
    "a rare code": lambda clean, draw, batch, noise: spoilt(clean, draw < 0.02, -9999),
    "a common code": lambda clean, draw, batch, noise: spoilt(clean, draw < 0.3, -9999),
    "mostly a code": lambda clean, draw, batch, noise: spoilt(clean, draw < 0.8, 65535),
    "a code at each end": lambda clean, draw, batch, noise: spoilt(spoilt(clean, draw < 0.3, -999), draw > 0.7, 999),
    "two codes": lambda clean, draw, batch, noise: spoilt(spoilt(clean, draw < 0.04, -9999), draw < 0.02, -8888),
    "a dead start": lambda clean, draw, batch, noise: spoilt(clean, batch + draw < 2.5, -9999),
    "a dead spell": lambda clean, draw, batch, noise: spoilt(clean, (batch > 3) & (batch < 27), -9999),
    "a code before any signal": lambda clean, draw, batch, noise: spoilt(clean * (batch > 4), draw < 0.3, -9999),
    "garbage throughout": lambda clean, draw, batch, noise: spoilt(clean, draw < 0.1, 1e4 * noise),
    "a burst": lambda clean, draw, batch, noise: spoilt(clean, (draw < 0.1) & (abs(batch - 9) < 5), 300 * noise),
    "a total burst": lambda clean, draw, batch, noise: spoilt(clean, abs(batch - 9) < 5, 1e4 * noise),
    "a scale that falls": lambda clean, draw, batch, noise: spoilt(clean, batch < 5, 1000 * clean),
    "a scale that rises": lambda clean, draw, batch, noise: spoilt(clean, batch < 20, clean / 1000),
    "an offset that moves": lambda clean, draw, batch, noise: spoilt(clean, batch < 20, clean + 1000),
}


@pytest.mark.parametrize("source", ["normal", "bit", "skewed"])
@pytest.mark.parametrize("fault", FAULTS)
def test_they_end_up_with_the_signal_after_a_faulty_sensor(source, fault):
    for seed in range(5):
        rng, shape = np.random.default_rng(seed), (30, 256, 1)
        clean = SOURCES[source](rng, shape)
        standardiser = fitted(
            FAULTS[fault](clean, rng.random(shape), np.arange(30)[:, None, None], rng.normal(size=shape))
        )
        std, mean = th.std_mean(standardiser(th.as_tensor(clean.reshape(-1, 1))))
        assert 0.6 < std < 1.6 and abs(mean) < 0.6, seed


#: Streams in which most batches are narrow, although the wide values are real
UNEVEN = {
    "a counter": lambda rng, time: time,
    "a random walk": lambda rng, time: rng.normal(size=len(time)).cumsum(),
    "a level for each episode": lambda rng, time: rng.normal(size=20)[time // 1500] + 1e-4 * rng.normal(size=len(time)),
    "a constant for each episode": lambda rng, time: rng.normal(size=30)[time // 1024],
    "a controller that learns": lambda rng, time: (
        rng.normal(size=len(time)) * np.where((time < 2000) | (time % 600 < 30), 1, 1e-3)
    ),
    "mostly zero": lambda rng, time: rng.random(len(time)) * (rng.random(len(time)) < 0.1),
}


@pytest.mark.parametrize("name", UNEVEN)
def test_they_never_zoom_in_on_a_part_of_a_real_range(name):
    for seed in range(10):
        stream = UNEVEN[name](np.random.default_rng(seed), np.arange(100 * 256)).reshape(100, 256, 1).astype(float)
        standardiser = fitted(stream[:40])
        for end in range(41, 101):
            assert 0.5 < fitted(stream[end - 1 : end], standardiser).gain.item() * stream[:end].std() < 4, (seed, end)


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


def plain_survey(values, centre, reach):
    inside = values[np.abs(values - centre) <= FENCE * reach]
    if not len(inside):
        return [0, 0, 0, 0, False, True]
    rests = inside[inside > inside.min()], inside[inside < inside.max()]
    width = min([np.ptp(inside), *(np.ptp(rest) for rest in rests if len(rest) >= FEW and np.ptp(rest))])
    varied, narrow = min(map(len, rests)), 0 < FENCE * width < reach
    return [len(inside), inside.mean(), inside.std(), varied, narrow, narrow or len(values) - len(inside) > varied]


def plain_core(values, last):
    values = np.append(values, last) if np.ptp(values) == 0 else values
    above, below, best = values > values.min(), values < values.max(), (values[0], 0, 0)
    for part in (values, values[above], values[below], values[above & below]):
        if len(part) >= min(len(values), FEW) and np.ptp(part):
            median = np.sort(part)[len(part) // 2]
            distances = np.sort(np.abs(part - median)[part != median])
            reach = distances[2 * (len(distances) - 1) // 3]
            if not best[1] or FENCE * reach < best[1]:
                best = median, reach, (distances <= FENCE * reach).sum()
    return best


def faulty_entries(n_samples):
    """A stream with an entry for each source under each fault, and a constant one."""
    rng, shape, batch = np.random.default_rng(n_samples), (30, n_samples, 1), np.arange(30)[:, None, None]
    entries = [
        fault(source(rng, shape), rng.random(shape), batch, rng.normal(size=shape))
        for source in SOURCES.values()
        for fault in FAULTS.values()
    ]
    return np.concatenate([*entries, np.full(shape, 3.0)], 2)


@pytest.mark.parametrize("n_samples", [1, 2, 19, 500])
def test_surveys_and_cores_equal_their_plain_twins(n_samples):
    stream = faulty_entries(n_samples)
    rows = np.zeros((stream.shape[2], moments.ROW_SIZE))
    for batch in stream:
        surveys = [plain_survey(*entry) for entry in zip(batch.T, rows[:, MEAN], rows[:, REACH], strict=True)]
        np.testing.assert_allclose(moments._survey(batch, rows), surveys, rtol=1e-6, atol=1e-4)
        cores = [plain_core(*entry) for entry in zip(batch.T, rows[:, LAST], strict=True)]
        np.testing.assert_array_equal(moments._cores(batch, rows[:, LAST]).T, cores)
        moments.take_in(rows, batch)


def test_entries_do_not_affect_each_other():
    stream = faulty_entries(40)
    alone = [fitted(entry).records for entry in np.split(stream, stream.shape[2], 2)]
    assert th.equal(fitted(stream).records, th.cat(alone))
