import pytest
import torch as th

from sb3_ais import AISFeaturesExtractor, backends
from sb3_ais.networks import extractor
from tests.toys import ACTION_SPACES, BOX

pytestmark = pytest.mark.usefixtures("seeded", "exact")


def make_memory(*arguments):
    module = extractor.make_memory(*arguments)
    backends.select(module)
    return module


@pytest.fixture(params=extractor.MEMORIES)
def kind(request):
    return request.param


def step_by_step(module, inputs, state, starts):
    outputs = []
    for step, start in zip(inputs, starts, strict=True):
        output, state = module.step(step, state * ~start[:, None])
        outputs.append(output)
    return th.stack(outputs), state


def with_gradients(run, module, inputs, state, starts):
    results = run(inputs, state, starts)
    loss = sum((part * th.arange(part.numel()).view_as(part).cos()).sum() for part in results)
    return *results, *th.autograd.grad(loss, [inputs, state, *module.parameters()])


@pytest.mark.parametrize("options", [{}, {"n_layers": 2}, {"bias": False}])
@pytest.mark.parametrize("rate", [0.0, 0.1, 1.0])
def test_a_sequence_equals_single_steps(kind, options, rate):
    module = make_memory(kind, 5, 20, {} if kind in ("legendre", "lookup") else options)
    inputs, state = (
        th.randn(140 if kind == "lookup" else 70, 3, 5, requires_grad=True),
        th.randn(3, module.state_dim, requires_grad=True),
    )
    starts = th.rand(len(inputs), 3) < rate
    starts[:, 0] = False
    if kind == "lookup":  # Its clock magnifies the rounding of a time that is not whole
        module, inputs, state = module.double(), inputs.double(), state.double()
    whole = with_gradients(module, module, inputs, state, starts)
    single = with_gradients(lambda *args: step_by_step(module, *args), module, inputs, state, starts)
    th.testing.assert_close(whole, single, rtol=1e-3, atol=5e-4)


def test_an_episode_start_erases_the_past(kind):
    module = make_memory(kind, 5, 8, {})
    inputs, starts = th.randn(6, 1, 5), th.zeros(6, 1, dtype=th.bool)
    inputs[:4] *= 100
    fresh, _ = module(inputs[4:], th.zeros(1, module.state_dim), starts[4:])
    assert not th.allclose(module(inputs, th.ones(1, module.state_dim), starts)[0][4:], fresh, atol=1e-3)
    starts[4] = True
    th.testing.assert_close(module(inputs, th.ones(1, module.state_dim), starts)[0][4:], fresh)


@pytest.mark.parametrize(("width", "batch"), [(3, 1), (16, 5), (64, 4), (100, 70)])
def test_the_kernel_is_torchs_lstm(width, batch):
    ours, plain = make_memory("lstm", 7, width, {}), th.nn.LSTM(7, width)
    layer = ours.layers[0]
    for theirs, value in zip(
        plain.parameters(), [*layer.weight.T.split([7, width], 1), layer.bias, 0 * layer.bias], strict=True
    ):
        theirs.data = value.detach().contiguous()
    inputs, state = 3 * th.randn(9, batch, 7), th.randn(batch, 2 * width)
    outputs, last = ours(inputs, state, th.zeros(9, batch, dtype=th.bool))
    expected, expected_last = plain(inputs, tuple(part.contiguous() for part in ours.parts(state)))
    th.testing.assert_close((outputs, ours.parts(last)), (expected, expected_last))
    outputs.square().sum().backward()
    expected.square().sum().backward()
    grad = th.cat([plain.weight_ih_l0.grad, plain.weight_hh_l0.grad], 1).T
    th.testing.assert_close(ours.layers[0].weight.grad, grad, rtol=1e-3, atol=1e-4)


def test_the_legendre_memory_holds_a_long_delay():
    module = make_memory("legendre", 4, 8, {})
    module.read = th.nn.Identity()
    symbols = th.randint(4, (3000,))
    with th.no_grad():
        states, _ = module(th.eye(4)[symbols, None], th.zeros(1, module.state_dim), th.zeros(3000, 1, dtype=th.bool))
    inputs, targets = states[32:, 0].double(), th.eye(4).double()[symbols[:-32]]
    readout = th.linalg.lstsq(inputs[:2000], targets[:2000], rcond=1e-5, driver="gelsd").solution
    assert ((inputs[2000:] @ readout).argmax(1) == targets[2000:].argmax(1)).float().mean() > 0.9


def test_the_extractor_uses_the_previous_action_and_the_state():
    extractor = AISFeaturesExtractor(BOX, ACTION_SPACES[0])
    observation, actions = th.ones(2, 3), th.tensor([0, 1])
    z, state = extractor(observation, actions, extractor.initial_state(2))
    assert z.shape == (2, extractor.features_dim) and not th.allclose(z[0], z[1])
    assert not th.allclose(extractor(observation, actions, state)[0], z)
    fresh, _ = extractor(observation, actions, state, th.tensor([True, True]))
    th.testing.assert_close(fresh[0], fresh[1])


def test_the_memory_enters_z_at_unit_size():
    observation, actions = th.randn(4, 3), th.tensor([0, 1, 2, 0])
    extractor = AISFeaturesExtractor(BOX, ACTION_SPACES[0])
    z, state = extractor(observation, actions, extractor.initial_state(4))
    th.testing.assert_close(th.std_mean(z[:, :128], 1), (th.ones(4), th.zeros(4)), rtol=0, atol=0.02)
    extractor.normalize_memory = False
    th.testing.assert_close(extractor(observation, actions, extractor.initial_state(4))[0][:, :128], state[:, :128])


def test_no_action_gain_hides_the_previous_action():
    extractor = AISFeaturesExtractor(BOX, ACTION_SPACES[0], action_gain=0)
    z, _ = extractor(th.ones(2, 3), th.tensor([0, 1]), extractor.initial_state(2))
    th.testing.assert_close(z[0], z[1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"action_gain": "5"}, "action_gain must be"),
        ({"action_gain": float("nan")}, "action_gain must be"),
        ({"hidden_size": 1}, "normalize_memory=False"),
    ],
)
def test_bad_options_of_the_extractor_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        AISFeaturesExtractor(BOX, ACTION_SPACES[0], **options)
