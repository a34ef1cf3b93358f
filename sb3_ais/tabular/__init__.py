"""Planning on finite models: exact information states, the bounds of approximate ones, and a POMDP solver."""

from sb3_ais.tabular.approximations import Approximation, Interval, abstract_features, model_mismatch, quantise_actions
from sb3_ais.tabular.belief import Belief, start_belief, update_belief
from sb3_ais.tabular.bounds import AISErrors, ais_errors, lipschitz_constants
from sb3_ais.tabular.compression import compress_history, compress_observations, history_errors, quantise_beliefs
from sb3_ais.tabular.controller import Controller, Memory
from sb3_ais.tabular.dynamic import Plan, evaluate_policy, solve_mdp
from sb3_ais.tabular.first_bounds import informed_bound, qmdp_bound
from sb3_ais.tabular.information import InformationState, belief_mdp, delayed_mdp, machine_maintenance, unfold
from sb3_ais.tabular.ipm import IPM, MMD, BoundedLipschitz, Kolmogorov, TotalVariation, Wasserstein
from sb3_ais.tabular.lqg import LQG
from sb3_ais.tabular.model import MDP, POMDP, Payoff
from sb3_ais.tabular.reader import read_pomdp
from sb3_ais.tabular.reveal import reveal_rewards
from sb3_ais.tabular.solver import AlphaPolicy, Solution, solve
from sb3_ais.tabular.tasks import TASKS, cheese_maze, drone_surveillance, rock_sample, tiger, voicemail

__all__ = [
    "IPM",
    "LQG",
    "MDP",
    "MMD",
    "POMDP",
    "TASKS",
    "AISErrors",
    "AlphaPolicy",
    "Approximation",
    "Belief",
    "BoundedLipschitz",
    "Controller",
    "InformationState",
    "Interval",
    "Kolmogorov",
    "Memory",
    "Payoff",
    "Plan",
    "Solution",
    "TotalVariation",
    "Wasserstein",
    "abstract_features",
    "ais_errors",
    "belief_mdp",
    "cheese_maze",
    "compress_history",
    "compress_observations",
    "delayed_mdp",
    "drone_surveillance",
    "evaluate_policy",
    "history_errors",
    "informed_bound",
    "lipschitz_constants",
    "machine_maintenance",
    "model_mismatch",
    "qmdp_bound",
    "quantise_actions",
    "quantise_beliefs",
    "read_pomdp",
    "reveal_rewards",
    "rock_sample",
    "solve",
    "solve_mdp",
    "start_belief",
    "tiger",
    "unfold",
    "update_belief",
    "voicemail",
]
