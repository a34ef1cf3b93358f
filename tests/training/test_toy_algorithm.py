"""A whole algorithm from public parts, with no env: it clones a teacher who names a cue three steps later."""

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_ais import AIS, AISPPO, Agent, Learner, Sequences
from sb3_ais.objectives import Term


def demonstrations(size):
    cue = th.randint(2, (size,))
    seen = th.zeros(5, size, dtype=th.long)
    seen[0] = 1 + cue
    actions = th.cat([th.randint(2, (3, size)), cue[None]])
    last = (th.arange(4) == 3)[:, None].expand(4, size)
    return Sequences(seen[:-1], actions, last.float(), seen[1:], terminated=last)


def test_cloning_from_a_list_of_sequences(seeded):
    model = AISPPO("MlpLstmPolicy", ais=AIS(spaces.Discrete(3), spaces.Discrete(2), lstm_hidden_size=32))

    def cloning(summary, batch):
        log_probs = model.policy.score(summary.z, batch.steps(batch.actions)).log_prob
        return {"cloning_loss": Term(1.0, -log_probs.mean())}

    logs = Learner(model.policy, cloning).train([demonstrations(32) for _ in range(300)])

    agent = Agent(model)
    actions = [agent.act(np.array(seen)) for seen in ([1, 2], [0, 0], [0, 0], [0, 0])]
    assert actions[-1].tolist() == [0, 1] and model.env is None
    assert logs[-1]["cloning_loss"] < 0.85 * np.log(2) and logs[-1]["ais_termination_loss"] < 0.1
