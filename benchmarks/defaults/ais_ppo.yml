# AISPPO("MlpLstmPolicy", env)
default:
  policy: MlpLstmPolicy
  n_timesteps: 1000000000
# The zoo's VecEnv cannot hold a raw mission, so this is the wrapper that AISPPO would apply.
BabyAI-GoToRedBall-v0:
  policy: MlpLstmPolicy
  n_timesteps: 1000000000
  env_wrapper: sb3_ais.envs.MiniGridWrapper
