# AISSAC. Ids that have no entry get the class's defaults.
default:
  policy: MlpLstmPolicy
  n_timesteps: 50000
  policy_kwargs: {memory: lstm, lstm_hidden_size: 64}
  env_wrapper: sb3_ais.envs.adapt

# From benchmarks/tasks.py. Like the published agents, it sees its last reward.
bench/HalfCheetahBulletPositions-v0:
  env_wrapper: sb3_ais.envs.PreviousReward
  n_timesteps: !!float 5e5
  n_envs: 4
  train_freq: 8
  gradient_steps: 16
  learning_starts: 4000
  learning_rate: lin_0.001
  gamma: 0.98
  n_steps: 2
  policy: MlpLstmPolicy
  policy_kwargs: {memory: lstm, lstm_hidden_size: 64, net_arch: {pi: [128, 64]}}
