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
    """Whether a user has replaced a method, in a subclass or by assignment."""
    module = getattr(getattr(owner, name), "__module__", None) or ""
    return not module.startswith(("sb3_ais.", "stable_baselines3.", "sb3_contrib."))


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
