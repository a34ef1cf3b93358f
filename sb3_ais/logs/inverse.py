"""
Inverse reinforcement learning: a reward on z that tells demonstrations from other play.

It is adversarial imitation (Ho and Ermon, NeurIPS 2016) with a least-squares discriminator. That is fitted to all play
so far, and not to the latest alone, so that it can also guide an agent which starts from nothing.
"""

from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.vec_env import VecEnv
from tqdm.auto import trange

from sb3_ais._checks import count
from sb3_ais.algorithms.ppo import AISPPO
from sb3_ais.data.episodes import without_rewards
from sb3_ais.data.log import Log
from sb3_ais.logs.recording import as_vec_env, record
from sb3_ais.logs.summaries import summarise
from sb3_ais.networks.ais import AIS
from sb3_ais.threads import few_threads
from sb3_ais.vec_ais import VecAISReward

#: The times that a rival trains on the reward and its play is added, and the share of the budget that is recorded
ROUNDS, RECORDED_SHARE = 4, 0.25
#: The gradient steps of each fit, and the steps of either side in each
FIT_STEPS, BATCH_SIZE = 600, 256
MAX_ROWS = 200_000


class Play(NamedTuple):
    """Steps as the reward head takes them, and the length of each episode, and whether it ended for good."""

    inputs: th.Tensor
    lengths: np.ndarray
    ended: np.ndarray

    @classmethod
    def of(cls, policy: Any, episodes: Any) -> Play:
        seen = summarise(policy, Log(episodes, policy.layout, policy.actions), MAX_ROWS)
        codes = policy.actions.encode(th.as_tensor(seen.actions[seen.steps], device=policy.device))
        lengths = np.diff([*seen.starts, len(seen.z)]) - 1
        return cls(
            th.cat([seen.z[seen.steps].to(policy.device), codes], 1),
            lengths,
            seen.terminated[seen.starts + lengths - 1],
        )

    def time_after_the_end(self, horizon: int) -> float:
        """Per step of play, if every episode lasted until the horizon."""
        return float((horizon - self.lengths) @ self.ended / self.lengths.sum())


def _discriminate(ais: AIS, experts: Play, others: list[Play], rng: np.random.Generator) -> None:
    """
    Have the reward head give the experts' share of the time that is spent at each z and action.

    The end of an episode counts as one more state, whose reward is subtracted from all. Else staying alive would pay
    or cost whatever the experts did (Kostrikov, Agrawal, Dwibedi, Levine and Tompson, ICLR 2019).
    """
    heads = ais.heads
    sides = (
        experts,
        Play(
            th.cat([play.inputs for play in others]),
            *map(np.concatenate, zip(*(play[1:] for play in others), strict=True)),
        ),
    )
    after = np.array([side.time_after_the_end(max(side.lengths.max() for side in sides)) for side in sides])
    labels = th.tensor([1.0, 0.0], device=ais.device).repeat_interleave(BATCH_SIZE)
    weights = labels.new_tensor(1 / (1 + after)).repeat_interleave(BATCH_SIZE)
    heads.reward_standardiser.mean.zero_()
    heads.reward_standardiser.gain.fill_(1)
    optimizer = th.optim.AdamW(heads.reward.parameters(), weight_decay=0.1)
    for step in range(FIT_STEPS):
        inputs = th.cat([side.inputs[rng.integers(len(side.inputs), size=BATCH_SIZE)] for side in sides])
        optimizer.zero_grad()
        (weights * (heads.expected_reward(inputs) - labels).square()).mean().backward()
        optimizer.param_groups[0]["lr"] = 3e-3 * (1 - step / FIT_STEPS)
        optimizer.step()
    shares = after / (1 + after) + 1e-3
    heads.reward_standardiser.mean.fill_(-shares[0] / shares.sum())
    heads.note_training({"ais_reward_loss"})


def recover_reward(
    demonstrations: Any,
    env: gym.Env | VecEnv | str,
    total_timesteps: int = 60_000,
    *,
    policy_kwargs: dict[str, Any] | None = None,
    progress_bar: bool = True,
    seed: int | None = None,
) -> AIS:
    """
    Find a reward under which agents learn to do what was demonstrated. No reward of the env or the logs is used.

    :param demonstrations: See ``AIS.fit``
    :param env: An env, a VecEnv or an id, with no ``VecNormalize``
    :param total_timesteps: About the steps to take in it
    :param policy_kwargs: Arguments of ``AIS``
    :param progress_bar: Show one, on a terminal or in a notebook
    :param seed: That of the networks, the training and the env
    :return: An AIS whose reward head gives that reward. ``VecAISReward`` pays it.
    """
    venv, total = as_vec_env(env), count("total_timesteps", total_timesteps, low=100)
    recorded, trained = int(RECORDED_SHARE * total / (ROUNDS + 1)), int((1 - RECORDED_SHARE) * total / ROUNDS)
    clone = AISPPO("MlpLstmPolicy", venv, policy_kwargs=policy_kwargs, seed=seed)
    blind = without_rewards(demonstrations)
    policy = clone.imitate(blind, progress_bar=progress_bar).policy
    ais, rng = clone.ais, clone.randomness.rng
    with few_threads(policy.is_small):
        experts, others = Play.of(policy, blind), [Play.of(policy, record(None, venv, recorded, seed=seed))]
        _discriminate(ais, experts, others, rng)
        rival = AISPPO("MlpLstmPolicy", VecAISReward(venv, ais), ais=ais, seed=seed)
        for _ in trange(ROUNDS, desc="Rivals", disable=None if progress_bar else True):
            rival.set_env(VecAISReward(venv, ais))
            rival.learn(trained, reset_num_timesteps=False)
            others.append(Play.of(policy, record(rival, venv, recorded)))
            _discriminate(ais, experts, others, rng)
    return ais
