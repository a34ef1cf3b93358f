"""PPO on an approximate information state."""

import os
from typing import Any, ClassVar, Literal

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_ais._checks import count, number
from sb3_ais.algorithms import settings
from sb3_ais.algorithms.on_policy import AISOnPolicy
from sb3_ais.data.rollout import Rollout
from sb3_ais.networks.ais import AIS
from sb3_ais.networks.policies import AISPolicy


class AISPPO(AISOnPolicy):
    """
    Recurrent PPO whose memory also learns to predict the next reward and observation. A drop-in for RecurrentPPO.

    :param policy: ``"MlpLstmPolicy"``, ``"CnnLstmPolicy"`` or ``"MultiInputLstmPolicy"``; each fits itself to the space
    :param env: The env, a VecEnv or a registered id. With ``ais`` it may be None.
    :param learning_rate: A number, or a function of the progress that remains (1 to 0). ``"auto"`` starts at 1e-3,
        and falls with the steps taken: to 5e-4 by 60,000, and at last to 1.5e-4.
    :param n_steps: Steps per env and rollout. ``"auto"`` gives about 512 transitions, and at least ``bptt_steps``.
    :param batch_size: Transitions per minibatch, to the nearest whole sequence. None is the whole rollout.
        ``"auto"`` is an eighth of it, from 64 to 512; the 64 doubles at 100,000 steps and again at 400,000.
    :param n_epochs: Passes over each rollout. ``"auto"`` is 10 for 50,000 steps, and 3 from 85,000.
    :param gamma: The discount
    :param gae_lambda: Trade-off between bias and variance of the advantages. ``"auto"`` is 0.95, and for discrete
        actions it falls to 0.85 between 50,000 and 150,000 steps.
    :param clip_range: PPO's limit on the change of the probability ratio; may be a schedule. ``"auto"`` is 0.2, or
        0.14 for a ``Box``.
    :param clip_range_vf: The same for values, in the units of the reward; None for no limit
    :param normalize_advantage: Whether to standardise the advantages of each minibatch. The divisor is at least half
        their deviation over the last rollouts, so that a rare large reward keeps its weight.
    :param ent_coef: Weight of the entropy bonus. ``"auto"`` is 0.003, or 0 for a ``Box``.
    :param vf_coef: Weight of the critic's loss
    :param max_grad_norm: Largest norm of a gradient
    :param use_sde: Explore with generalised state-dependent noise (gSDE)
    :param sde_sample_freq: Steps between draws of that noise; -1 for once per rollout
    :param target_kl: Stop an update once the policy has moved 1.5 times this far
    :param stats_window_size: Episodes over which logged returns are averaged
    :param tensorboard_log: Folder for TensorBoard files
    :param policy_kwargs: Arguments of ``AISPolicy``
    :param verbose: 0 is silent, 1 prints the logs
    :param seed: Seed of the networks, the training and the env
    :param device: A torch device
    :param ais_coef: Weight of the AIS loss; 0 turns it off and skips its cost
    :param ais_lambda: λ in ``λ * (reward loss + termination loss) + (1 - λ) * transition loss``
    :param ipm: The transition loss: ``"kl"``, ``"mmd"`` or ``"energy"``
    :param transition_share: The random share of each minibatch on which the transition loss is measured
    :param bptt_steps: Steps through which gradients flow back. ``"auto"`` is the least of 32, ``n_steps`` and
        ``batch_size``; a number that does not fit into those two is refused.
    :param normalize_value: Whether the critic works in units of a typical return, so that ``vf_coef`` suits any task
    :param barrier_coef: Weight of the mean of -log π over all discrete actions. It keeps an action alive that has been
        useless so far, which an entropy bonus does not. ``"auto"`` falls from 0.015 to 0.003 between 50,000 and
        150,000 steps, and is 0 for a ``Box``.
    :param kl_coef: Weight of the KL divergence from the rollout's policy. Clipping only stops pushing a policy that has
        gone too far, while momentum and the other losses carry it on; this pulls it back. ``"auto"`` is 0.3, or 0
        if the advantages are not normalised.
    :param ais: An ``AIS``, or the path of its file, to start from. The agent takes a copy.
    :param freeze_ais: Keep that AIS as it is, and train only the actor and the critic
    :param backend: ``"reference"`` turns the kernels off, and runs plain torch
    """

    algorithm_name = "AISPPO"
    # Rollouts of 256 tune as well, but too many of them lack a reward that comes once in a few hundred steps.
    auto_batches = (512, 8, 64, 512)
    auto_values: ClassVar = {
        "learning_rate": (settings.FallingRate(1e-3),) * 2,
        # Once the critic knows something, the noise of later rewards makes the policy wander between close choices.
        "gae_lambda": (settings.Drift(0.95, 0.85), 0.95),
        "clip_range": (0.2, 0.14),
        "ent_coef": (0.003, 0.0),
        # Without it a policy grows so sure of itself that one bad update can leave it going round in circles for good.
        "barrier_coef": (settings.Drift(0.015, 0.003), 0.0),
        # Enough to keep a solved task solved through ten epochs; more slows the start
        "kl_coef": (settings.IfNormalised(0.3),) * 2,
    }
    clip_range: Any
    clip_range_vf: Any
    kl_coef: Any

    def __init__(
        self,
        policy: str | type[AISPolicy],
        env: GymEnv | str | None = None,
        learning_rate: float | Schedule | Literal["auto"] = "auto",
        n_steps: int | Literal["auto"] = "auto",
        batch_size: int | Literal["auto"] | None = "auto",
        n_epochs: int | Literal["auto"] = "auto",
        gamma: float = 0.99,
        gae_lambda: float | Literal["auto"] = "auto",
        clip_range: float | Schedule | Literal["auto"] = "auto",
        clip_range_vf: float | Schedule | None = None,
        normalize_advantage: bool = True,
        ent_coef: float | Literal["auto"] = "auto",
        vf_coef: float = 0.35,
        max_grad_norm: float = 0.5,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        target_kl: float | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        ais_coef: float = 3.0,
        ais_lambda: float = 0.5,
        ipm: str = "kl",
        transition_share: float = 0.25,
        bptt_steps: int | Literal["auto"] = "auto",
        normalize_value: bool = True,
        barrier_coef: float | Literal["auto"] = "auto",
        kl_coef: float | Literal["auto"] = "auto",
        ais: AIS | str | os.PathLike[str] | None = None,
        freeze_ais: bool = False,
        backend: Literal["auto", "reference"] = "auto",
    ):
        super().__init__(**{name: value for name, value in locals().items() if name not in ("self", "__class__")})

    def _check_settings(self) -> None:
        if vars(self)["n_epochs"] != settings.AUTO:
            self.n_epochs = count("n_epochs", self.n_epochs)
        super()._check_settings()
        self.clip_range = settings.schedule("clip_range", self.clip_range)
        if self.clip_range_vf is not None:
            self.clip_range_vf = settings.schedule("clip_range_vf", self.clip_range_vf)
        if self.target_kl is not None:
            self.target_kl = number("target_kl", self.target_kl)

    def _fill_targets(self, buffer: Rollout, action_values: np.ndarray, bootstraps: np.ndarray) -> None:
        buffer.compute_returns(buffer.values, bootstraps, self.gamma, self.gae_lambda)
        buffer.advantages[:] = buffer.returns - buffer.values

    def _loss_options(self) -> dict[str, Any]:
        left = self._current_progress_remaining
        limits = {"clip_range": self.clip_range(left), "clip_range_vf": self.clip_range_vf and self.clip_range_vf(left)}
        return limits | {"kl_coef": self.kl_coef}
