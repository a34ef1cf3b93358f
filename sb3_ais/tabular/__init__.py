"""Planning on finite models: exact information states, the bounds of approximate ones, and a POMDP solver."""

from sb3_ais.tabular.bounds.ais_errors import (
    AISErrors as AISErrors,
    ais_errors as ais_errors,
    lipschitz_constants as lipschitz_constants,
)
from sb3_ais.tabular.bounds.for_mdps import (
    Approximation as Approximation,
    Interval as Interval,
    abstract_features as abstract_features,
    model_mismatch as model_mismatch,
    quantise_actions as quantise_actions,
)
from sb3_ais.tabular.bounds.for_pomdps import (
    compress_history as compress_history,
    compress_observations as compress_observations,
    history_errors as history_errors,
    quantise_beliefs as quantise_beliefs,
)
from sb3_ais.tabular.bounds.ipm import (
    IPM as IPM,
    MMD as MMD,
    BoundedLipschitz as BoundedLipschitz,
    Kolmogorov as Kolmogorov,
    TotalVariation as TotalVariation,
    Wasserstein as Wasserstein,
)
from sb3_ais.tabular.dynamic_programming import Plan as Plan, evaluate_policy as evaluate_policy, solve_mdp as solve_mdp
from sb3_ais.tabular.files.pomdp_format import read_pomdp as read_pomdp
from sb3_ais.tabular.files.writing import write_pomdp as write_pomdp
from sb3_ais.tabular.information.belief import (
    Belief as Belief,
    start_belief as start_belief,
    update_belief as update_belief,
)
from sb3_ais.tabular.information.controller import Controller as Controller, Memory as Memory
from sb3_ais.tabular.information.lqg import LQG as LQG
from sb3_ais.tabular.information.unfolding import (
    InformationState as InformationState,
    belief_mdp as belief_mdp,
    delayed_mdp as delayed_mdp,
    machine_maintenance as machine_maintenance,
    unfold as unfold,
)
from sb3_ais.tabular.models.mdp import MDP as MDP, POMDP as POMDP, Payoff as Payoff
from sb3_ais.tabular.models.revealed_rewards import reveal_rewards as reveal_rewards
from sb3_ais.tabular.models.tasks import (
    TASKS as TASKS,
    cheese_maze as cheese_maze,
    drone_surveillance as drone_surveillance,
    rock_sample as rock_sample,
    tiger as tiger,
    voicemail as voicemail,
)
from sb3_ais.tabular.solver.first_bounds import informed_bound as informed_bound, qmdp_bound as qmdp_bound
from sb3_ais.tabular.solver.search import AlphaPolicy as AlphaPolicy, Solution as Solution, solve as solve
