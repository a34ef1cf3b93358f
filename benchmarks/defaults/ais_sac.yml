# AISSAC("MlpLstmPolicy", env)
default:
  policy: MlpLstmPolicy
  n_timesteps: 1000000000
