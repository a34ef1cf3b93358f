# RecurrentPPO("MlpLstmPolicy", VecNormalize(env)). Ids become one-hot codes, which are not normalised.
default: &default
  policy: MlpLstmPolicy
  n_timesteps: 50000
  normalize: true
structured: &structured
  <<: *default
  env_wrapper: gymnasium.wrappers.FlattenObservation
  normalize: "dict(norm_obs=False)"
BabyAI-GoToRedBall-v0:
  <<: *structured
  # The mission always names a red ball.
  env_wrapper: [{sb3_ais.envs.MiniGridWrapper: {mission: false}}, gymnasium.wrappers.FlattenObservation]
