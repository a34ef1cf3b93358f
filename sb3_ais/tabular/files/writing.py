"""Write a model in Cassandra's ``.POMDP`` format."""

import os
from collections.abc import Iterator

import numpy as np
from scipy import sparse

from sb3_ais.saving import replace_safely
from sb3_ais.tabular.files.pomdp_format import can_name
from sb3_ais.tabular.models.mdp import MDP, POMDP, entry_rows


def _entries(key: str, table: sparse.csr_array, n_states: int) -> Iterator[str]:
    rows = zip(*np.divmod(entry_rows(table), n_states), table.indices, table.data.tolist(), strict=True)
    return (f"{key}: {action} : {state} : {column} {value!r}" for action, state, column, value in rows)


def _lines(model: MDP) -> Iterator[str]:
    yield f"discount: {model.discount!r}\nvalues: reward"
    for axis in ("states", "actions", "observations")[: 3 if isinstance(model, POMDP) else 2]:
        names = getattr(model, axis)
        yield f"{axis}: {' '.join(names) if all(map(can_name, names)) else len(names)}"
    yield f"start: {' '.join(map(repr, model.start.tolist()))}"
    yield from _entries("T", model.transition_rows, model.n_states)
    if isinstance(model, POMDP):
        yield from _entries("O", model.observation_rows, model.n_states)
    rows, _, outcome = model.paid_outcomes()
    last = " : *" * (isinstance(model, POMDP) and len(outcome) == 1)
    for *slots, value in zip(*np.divmod(rows, model.n_states), *outcome, model.payoffs.tolist(), strict=True):
        if value:
            yield f"R: {' : '.join(map(str, slots))}{last} {value!r}"


def write_pomdp(model: MDP, path: str | os.PathLike[str]) -> None:
    """
    Write a ``.POMDP`` file, which for an MDP has no observations. If that fails, a file at ``path`` stays whole.

    The format has no observation before the first action, so that is left out. Names it cannot hold become numbers.
    """
    with replace_safely(path) as file:
        file.writelines(f"{line}\n".encode() for line in _lines(model))
