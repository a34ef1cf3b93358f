from sb3_ais.schedules import EntropyDecay
from tests.toys import AfterRollout, Noise, small


def test_the_entropy_weight_falls_linearly_and_is_restored(algo):
    seen, model = [], small(algo, Noise(), ent_coef=0.4)
    model.learn(64, [EntropyDecay(), AfterRollout(lambda _: seen.append(round(model.ent_coef, 6)))])
    assert seen == [0.4, 0.3, 0.2, 0.1] and model.ent_coef == 0.4
