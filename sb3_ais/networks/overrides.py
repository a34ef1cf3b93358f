"""Which of a policy's methods a subclass may override."""

#: Training, ``predict``, ``inspect`` and export all go through these.
OPEN_METHODS = ("step", "unroll", "choose", "score", "appraise", "decide")
#: RecurrentPPO trains or acts through these. Here they only serve callers, so overriding one would change nothing.
CLOSED_METHODS = (
    "forward",
    "evaluate_actions",
    "get_distribution",
    "predict_values",
    "extract_features",
    "obs_to_tensor",
    "scale_action",
    "unscale_action",
    "_predict",
    "_get_action_dist_from_latent",
)


def overrides(owner: object, name: str) -> bool:
    """Whether a user's subclass, or an assignment to this object, has replaced a method."""
    cls = next(cls for cls in type(owner).__mro__ if name in vars(cls))
    return name in vars(owner) or not cls.__module__.startswith(("sb3_ais.", "stable_baselines3."))


def check_overrides(policy: object) -> None:
    """Refuse a change of the policy that training would ignore, wholly or in part."""
    for name in CLOSED_METHODS:
        if overrides(policy, name):
            raise ValueError(
                f"{type(policy).__name__} overrides {name}, which training never calls. Move the change into the "
                f"methods that everything goes through: {', '.join(OPEN_METHODS)}."
            )
    if overrides(policy, "step") != overrides(policy, "unroll"):
        raise ValueError(
            f"{type(policy).__name__} overrides one of step, which acts, and unroll, which trains. Override both."
        )
