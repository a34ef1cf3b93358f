"""
Importing this makes RecurrentPPO take the same gradient steps in about a third of the time. Never time it so.

Its minibatches are cut at every episode start, yet one such start makes it call the LSTM a step at a time.
"""

import torch as th
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy

_stock = RecurrentActorCriticPolicy._process_sequence


def _process_sequence(features, states, starts, lstm):
    starts = starts.reshape(states[0].shape[1], -1).clone()
    states = tuple(part * (1 - starts[:, :1]) for part in states)
    starts[:, 0] = 0
    return _stock(features, states, starts.flatten(), lstm)


RecurrentActorCriticPolicy._process_sequence = staticmethod(_process_sequence)
th.set_flush_denormal(True)
