# AISDQN. Ids that have no entry get the class's defaults.
default:
  policy: MlpLstmPolicy
  n_timesteps: 100000
  policy_kwargs: {memory: lstm, lstm_hidden_size: 64}
  env_wrapper: sb3_ais.envs.adapt

# MiniGrid, with no bonus.
MiniGrid-SimpleCrossingS9N2-v0: &minigrid
  env_wrapper: sb3_ais.envs.MiniGridWrapper
  vec_env_wrapper: sb3_ais.envs.batch_minigrid
  n_timesteps: !!float 1e6
  n_envs: 32
  train_freq: 8
  gradient_steps: 16
  batch_size: 256
  learning_starts: 10000
  learning_rate: lin_0.001
  n_steps: 5
  gamma: 0.98
  burn_in: 0
  exploration_fraction: 0.2
  exploration_final_eps: 0.03
  replay_buffer_kwargs: {priority: 0.6}
  transition_share: 0.125
  policy: MlpLstmPolicy
  policy_kwargs: {memory: lstm, lstm_hidden_size: 64, features_extractor_kwargs: {features_dim: 64}, net_arch: [64]}
MiniGrid-LavaCrossingS9N2-v0: *minigrid
MiniGrid-DoorKey-8x8-v0: *minigrid
