# AISSAC. Ids that have no entry get the class's defaults.
default:
  policy: MlpLstmPolicy
  n_timesteps: 50000
  policy_kwargs: {memory: lstm, lstm_hidden_size: 64}
  env_wrapper: sb3_ais.envs.adapt
