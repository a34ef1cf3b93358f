# RecurrentPPO("MlpLstmPolicy", env). Its policy cannot be built on a MultiDiscrete or Tuple space, so a wrapper makes
# the one-hot codes that it would have made itself.
default:
  policy: MlpLstmPolicy
  n_timesteps: 1000000000
  env_wrapper: gymnasium.wrappers.FlattenObservation
