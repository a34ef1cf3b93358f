"""Planning on finite models: exact information states, the bounds of approximate ones, and a POMDP solver."""

from sb3_ais.tabular.bounds.ais_errors import AISErrors, ais_errors, lipschitz_constants
from sb3_ais.tabular.bounds.for_mdps import Approximation, Interval, abstract_features, model_mismatch, quantise_actions
from sb3_ais.tabular.bounds.for_pomdps import compress_history, compress_observations, history_errors, quantise_beliefs
from sb3_ais.tabular.bounds.ipm import IPM, MMD, BoundedLipschitz, Kolmogorov, TotalVariation, Wasserstein
from sb3_ais.tabular.dynamic_programming import Plan, evaluate_policy, solve_mdp
from sb3_ais.tabular.files.pomdp_format import read_pomdp
from sb3_ais.tabular.information.belief import Belief, start_belief, update_belief
from sb3_ais.tabular.information.controller import Controller, Memory
from sb3_ais.tabular.information.lqg import LQG
from sb3_ais.tabular.information.unfolding import InformationState, belief_mdp, delayed_mdp, machine_maintenance, unfold
from sb3_ais.tabular.models.mdp import MDP, POMDP, Payoff
from sb3_ais.tabular.models.revealed_rewards import reveal_rewards
from sb3_ais.tabular.models.tasks import TASKS, cheese_maze, drone_surveillance, rock_sample, tiger, voicemail
from sb3_ais.tabular.solver.first_bounds import informed_bound, qmdp_bound
from sb3_ais.tabular.solver.search import AlphaPolicy, Solution, solve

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
