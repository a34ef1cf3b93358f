import copy

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import NatureCNN
from torch import nn

from sb3_ais import AISPPO, backends
from sb3_ais.backends.cpu.images import KernelNatureCNN
from sb3_ais.networks.encoders import ObservationEncoder
from sb3_ais.threads import is_small
from tests.toys import Noise, small, vec, weights

pytestmark = pytest.mark.usefixtures("exact")
GREY = spaces.Box(0, 255, (1, 44, 44), np.uint8)
SPACES = [
    GREY,
    spaces.Box(0, 255, (3, 36, 36), np.uint8),
    spaces.Box(0, 255, (4, 51, 66), np.uint8),
    spaces.Box(-3, 5, (2, 47, 41), np.float32),
    spaces.Box(-3, 5, (40, 53, 3), np.float64),
]


def twins(plain):
    fast = copy.deepcopy(plain)
    backends.select(fast)
    return plain, fast


def batch(space, size):
    return th.from_numpy(
        np.random.default_rng(0).uniform(space.low, space.high, (size, *space.shape)).astype(space.dtype)
    )


def results(network, images):
    """The outputs without and with gradients, and the gradients."""
    with th.inference_mode():
        acted = network(images)
    network.zero_grad()
    out = network(images)
    out.backward(th.randn(out.shape[::-1], generator=th.Generator().manual_seed(0)).T)
    return [acted, out.detach(), *(parameter.grad for parameter in network.parameters() if parameter.requires_grad)]


def assert_alike(plain, fast, images):
    for expected, found in zip(results(plain, images), results(fast, images), strict=True):
        assert found.is_contiguous() and found.dtype == expected.dtype
        th.testing.assert_close(found, expected, rtol=0, atol=1e-4 * expected.abs().max().item())


def off_the_kinks(network):
    """Open or shut each unit for good. Rounding can take a sum across 0, which changes a gradient by far more."""
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.weight.data *= 0.2
            layer.bias.data.copy_(th.where(th.rand_like(layer.bias) < 0.7, 1.0, -1.0))
    return network


@pytest.mark.parametrize("size", [3, 12, 70])
@pytest.mark.parametrize("space", SPACES, ids=lambda space: f"{space.shape}")
def test_the_cnn_equals_the_plain_one(space, size):
    th.manual_seed(0)
    plain, fast = twins(off_the_kinks(ObservationEncoder(space, 24, plain_images=True)))
    assert fast.state_dict().keys() == plain.state_dict().keys()
    assert type(fast(batch(space, size)).grad_fn).__name__ == "_CNNBackward"
    assert_alike(plain, fast, batch(space, size))


@pytest.mark.parametrize("onednn", [True, False])
def test_units_that_open_for_some_pixels_only(onednn, monkeypatch):
    """Small whole numbers add up exactly in any order, so no sum crosses 0 by rounding."""
    monkeypatch.setattr(th.backends.mkldnn, "enabled", onednn)
    th.manual_seed(0)
    plain = NatureCNN(SPACES[2], 16)
    for parameter in plain.parameters():
        parameter.data.copy_(th.randint_like(parameter, -1, 2) * (th.rand_like(parameter) < 0.2))
    plain, fast = twins(plain)
    assert type(fast) is KernelNatureCNN
    assert_alike(plain, fast, (batch(SPACES[2], 260) // 64).float())


@pytest.mark.parametrize(
    "change",
    [
        lambda cnn: cnn.cnn[2].register_forward_hook(lambda _, __, out: 2 * out),
        lambda cnn: cnn.cnn[2].register_full_backward_hook(lambda _, grads, __: (2 * grads[0],)),
        lambda cnn: cnn.cnn.__setitem__(1, nn.Tanh()),
        lambda cnn: cnn.linear.append(nn.Softmax(1)),
        lambda cnn: setattr(cnn.cnn[0], "padding", (1, 1)),
        lambda cnn: setattr(cnn.cnn[4], "bias", None),
        lambda cnn: nn.utils.parametrizations.weight_norm(cnn.cnn[0]),
        lambda cnn: cnn.cnn.requires_grad_(False),
    ],
)
def test_a_changed_cnn_runs_as_it_is_written(change):
    th.manual_seed(0)
    plain, fast = twins(off_the_kinks(ObservationEncoder(GREY, 8)))
    for encoder in (plain, fast):
        change(encoder.cnns[0])
    assert_alike(plain, fast, batch(GREY, 20))


def test_another_network_in_place_of_the_cnn_gets_scaled_floats():
    encoder, images = ObservationEncoder(GREY, plain_images=True), batch(GREY, 4)
    encoder.cnns[0] = nn.Flatten()
    assert th.equal(encoder(images), images.flatten(1) / 255)


def test_pixels_have_gradients_and_wrong_shapes_are_refused():
    plain, fast = twins(ObservationEncoder(GREY, 8))
    images = batch(GREY, 20).float().requires_grad_()
    assert th.equal(*(th.autograd.grad(encoder(images).sum(), images)[0] for encoder in (plain, fast)))
    for shape in [(20, 2, 44, 44), (20, 1, 60, 44), (20, 1, 12, 12)]:
        with pytest.raises(RuntimeError):
            fast(th.zeros(shape, dtype=th.uint8))


def test_weights_may_change_behind_torchs_back():
    (plain, fast), images = twins(off_the_kinks(ObservationEncoder(GREY, 8))), batch(GREY, 20)
    results(fast, images)
    for parameter in (*plain.parameters(), *fast.parameters()):
        parameter.detach().numpy()[0] *= 2
    assert_alike(plain, fast, images)


def test_the_number_of_threads_changes_no_bit():
    found, threads = [], th.get_num_threads()
    try:
        for count in (1, 2, 3):
            th.set_num_threads(count)
            model = small(AISPPO, vec(Noise, 10, observation_space=GREY), batch_size=80)
            found.append([*results(model.ais.generator.encoder, batch(GREY, 300)), weights(model.learn(160))])
    finally:
        th.set_num_threads(threads)
    assert all(th.equal(*pair) for other in found[1:] for pair in zip(found[0], other, strict=True))


def test_only_a_cnn_on_the_backend_counts_as_small():
    plain, fast = twins(ObservationEncoder(spaces.Box(0, 255, (3, 128, 128), np.uint8)))
    assert is_small(fast) and not is_small(plain) and not is_small(nn.Sequential(fast, nn.Conv2d(1, 1, 1)))
