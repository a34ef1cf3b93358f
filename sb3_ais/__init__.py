"""Recurrent agents for Stable-Baselines3 whose memory is an approximate information state (AIS)."""

from typing import TYPE_CHECKING

import gymnasium as gym

from sb3_ais._lazy import lazy_names

if TYPE_CHECKING:
    from sb3_ais.agent import Agent as Agent
    from sb3_ais.algorithms.actor_critic import AISActorCritic as AISActorCritic
    from sb3_ais.algorithms.dqn import AISDQN as AISDQN
    from sb3_ais.algorithms.ppo import AISPPO as AISPPO
    from sb3_ais.algorithms.sac import AISSAC as AISSAC
    from sb3_ais.data.episodes import Episodes as Episodes
    from sb3_ais.data.sequences import Sequences as Sequences
    from sb3_ais.logs.evaluation import estimate_value as estimate_value
    from sb3_ais.logs.inverse import recover_reward as recover_reward
    from sb3_ais.logs.planning import plan as plan
    from sb3_ais.logs.recording import record as record
    from sb3_ais.networks.ais import AIS as AIS
    from sb3_ais.networks.extractor import AISFeaturesExtractor as AISFeaturesExtractor
    from sb3_ais.networks.planned import PlannedAgent as PlannedAgent
    from sb3_ais.novelty import NoveltyBonus as NoveltyBonus
    from sb3_ais.training.learner import Learner as Learner

__version__ = "0.2.0"
__all__, __getattr__ = lazy_names(
    __name__,
    {
        "networks.ais": "AIS",
        "algorithms.ppo": "AISPPO",
        "algorithms.actor_critic": "AISActorCritic",
        "algorithms.sac": "AISSAC",
        "algorithms.dqn": "AISDQN",
        "networks.extractor": "AISFeaturesExtractor",
        "agent": "Agent",
        "training.learner": "Learner",
        "novelty": "NoveltyBonus",
        "data.episodes": "Episodes",
        "logs.planning": "plan",
        "networks.planned": "PlannedAgent",
        "logs.inverse": "recover_reward",
        "logs.recording": "record",
        "logs.evaluation": "estimate_value",
        "data.sequences": "Sequences",
    },
)

for _name, _limit in {
    "Tiger": 300,
    "Voicemail": 300,
    "CheeseMaze": 300,
    "RockSample": 200,
    "DroneSurveillance": 200,
}.items():
    gym.register(
        f"sb3_ais/{_name}-v0", "sb3_ais.envs.finite:make_task", kwargs={"name": _name}, max_episode_steps=_limit
    )
gym.register("sb3_ais/BlindCatch-v0", "sb3_ais.envs.catch:BlindCatch")
