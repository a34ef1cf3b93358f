# RecurrentPPO as a baseline: on MiniGrid it has our observations, encoder, network sizes and bonus.
default:
  policy: MlpLstmPolicy
  n_envs: 8
  n_timesteps: !!float 5e5
  normalize: true

# In place of the default where observations are categories, images or several arrays, which that cannot normalise.
structured:
  policy: sb3_ais.zoo.baselines.EncoderLstmPolicy
  n_envs: 8
  n_timesteps: !!float 5e5
  normalize: {norm_obs: false, norm_reward: true}
  env_wrapper: sb3_ais.zoo.baselines.fit_observations

# The fallback, which every MiniGrid id uses or starts from.
MiniGrid-MultiRoom-N4-S5-v1: &minigrid
  env_wrapper: sb3_ais.envs.MiniGridWrapper
  vec_env_wrapper: sb3_ais.envs.batch_minigrid
  callback:
    - sb3_ais.NoveltyBonus: {bonus: 0.005, repeat_penalty: 0.003}
  n_timesteps: !!float 2e6
  n_envs: 32
  n_steps: 32
  batch_size: 256
  n_epochs: 2
  learning_rate: lin_0.002
  gae_lambda: 0.9
  gamma: 0.98
  ent_coef: 0.03
  vf_coef: 0.5
  normalize: {norm_obs: false, norm_reward: true}
  policy: sb3_ais.zoo.baselines.EncoderLstmPolicy
  # With a shared LSTM, which its critic does not train, it learnt none of the tuning tasks.
  policy_kwargs: {lstm_hidden_size: 128, shared_lstm: false, enable_critic_lstm: true, net_arch: [64]}

# Tasks with a budget of their own.
MiniGrid-Empty-8x8-v0:
  <<: *minigrid
  n_timesteps: !!float 1e5
MiniGrid-SimpleCrossingS9N1-v0:
  <<: *minigrid
  n_timesteps: !!float 4e5
MiniGrid-SimpleCrossingS9N2-v0:
  <<: *minigrid
  n_timesteps: !!float 4e5
MiniGrid-SimpleCrossingS9N3-v0:
  <<: *minigrid
  n_timesteps: !!float 4e5
MiniGrid-SimpleCrossingS11N5-v0:
  <<: *minigrid
  n_timesteps: !!float 4e5
MiniGrid-LavaCrossingS9N1-v0:
  <<: *minigrid
  n_timesteps: !!float 5e5
MiniGrid-LavaCrossingS9N2-v0:
  <<: *minigrid
  n_timesteps: !!float 6e5
MiniGrid-DoorKey-8x8-v0:
  <<: *minigrid
  n_timesteps: !!float 3e5
MiniGrid-KeyCorridorS3R1-v0:
  <<: *minigrid
  n_timesteps: !!float 2e5
MiniGrid-KeyCorridorS3R2-v0:
  <<: *minigrid
  n_timesteps: !!float 6e5
MiniGrid-KeyCorridorS3R3-v0:
  <<: *minigrid
  n_timesteps: !!float 1e6
MiniGrid-ObstructedMaze-1Dl-v0:
  <<: *minigrid
  n_timesteps: !!float 7e5
MiniGrid-ObstructedMaze-1Dlh-v0:
  <<: *minigrid
  n_timesteps: !!float 1e6
MiniGrid-FourRooms-v0:
  <<: *minigrid
  n_timesteps: !!float 2e6
  # The goal is found by chance anyway, so all that helps is not to search a place twice.
  callback:
    - sb3_ais.NoveltyBonus: {bonus: 0, repeat_penalty: 0.01}
  gamma: 0.97
  gae_lambda: 0.5
  n_envs: 64
  batch_size: 512
  n_epochs: 3
MiniGrid-MemoryS13-v0:
  <<: *minigrid
  n_timesteps: !!float 1.2e6
  # A large bonus makes it worth walking back to see the cue. Large batches bring out the faint signal that it matters.
  callback:
    - sb3_ais.NoveltyBonus: {bonus: 0.05, repeat_penalty: 0}
  gamma: 0.99
  gae_lambda: 0.9
  n_envs: 64
  batch_size: 1024
  n_epochs: 4

# The zoo looks entries up by exact id, so the other ids are listed.
MiniGrid-BlockedUnlockPickup-v0: *minigrid
MiniGrid-DistShift1-v0: *minigrid
MiniGrid-DistShift2-v0: *minigrid
MiniGrid-DoorKey-16x16-v0: *minigrid
MiniGrid-DoorKey-5x5-v0: *minigrid
MiniGrid-DoorKey-6x6-v0: *minigrid
MiniGrid-Dynamic-Obstacles-16x16-v0: *minigrid
MiniGrid-Dynamic-Obstacles-5x5-v0: *minigrid
MiniGrid-Dynamic-Obstacles-6x6-v0: *minigrid
MiniGrid-Dynamic-Obstacles-8x8-v0: *minigrid
MiniGrid-Dynamic-Obstacles-Random-5x5-v0: *minigrid
MiniGrid-Dynamic-Obstacles-Random-6x6-v0: *minigrid
MiniGrid-Empty-16x16-v0: *minigrid
MiniGrid-Empty-5x5-v0: *minigrid
MiniGrid-Empty-6x6-v0: *minigrid
MiniGrid-Empty-Random-5x5-v0: *minigrid
MiniGrid-Empty-Random-6x6-v0: *minigrid
MiniGrid-Fetch-5x5-N2-v0: *minigrid
MiniGrid-Fetch-6x6-N2-v0: *minigrid
MiniGrid-Fetch-8x8-N3-v0: *minigrid
MiniGrid-GoToDoor-5x5-v0: *minigrid
MiniGrid-GoToDoor-6x6-v0: *minigrid
MiniGrid-GoToDoor-8x8-v0: *minigrid
MiniGrid-GoToObject-6x6-N2-v1: *minigrid
MiniGrid-GoToObject-8x8-N2-v1: *minigrid
MiniGrid-KeyCorridorS4R3-v0: *minigrid
MiniGrid-KeyCorridorS5R3-v0: *minigrid
MiniGrid-KeyCorridorS6R3-v0: *minigrid
MiniGrid-LavaCrossingS11N5-v0: *minigrid
MiniGrid-LavaCrossingS9N3-v0: *minigrid
MiniGrid-LavaGapS5-v0: *minigrid
MiniGrid-LavaGapS6-v0: *minigrid
MiniGrid-LavaGapS7-v0: *minigrid
MiniGrid-LockedRoom-v0: *minigrid
MiniGrid-MazeLavaS11-v0: *minigrid
MiniGrid-MazeLavaS15-v0: *minigrid
MiniGrid-MazeLavaS9-v0: *minigrid
MiniGrid-MazeS11-v0: *minigrid
MiniGrid-MazeS15-v0: *minigrid
MiniGrid-MazeS9-v0: *minigrid
MiniGrid-MemoryS11-v0: *minigrid
MiniGrid-MemoryS13Random-v0: *minigrid
MiniGrid-MemoryS17Random-v0: *minigrid
MiniGrid-MemoryS7-v0: *minigrid
MiniGrid-MemoryS9-v0: *minigrid
MiniGrid-MultiRoom-N2-S4-v0: *minigrid
MiniGrid-MultiRoom-N4-S5-v0: *minigrid
MiniGrid-MultiRoom-N6-v0: *minigrid
MiniGrid-ObstructedMaze-1Dlhb-v0: *minigrid
MiniGrid-ObstructedMaze-1Q-v0: *minigrid
MiniGrid-ObstructedMaze-1Q-v1: *minigrid
MiniGrid-ObstructedMaze-2Dl-v0: *minigrid
MiniGrid-ObstructedMaze-2Dlh-v0: *minigrid
MiniGrid-ObstructedMaze-2Dlhb-v0: *minigrid
MiniGrid-ObstructedMaze-2Dlhb-v1: *minigrid
MiniGrid-ObstructedMaze-2Q-v0: *minigrid
MiniGrid-ObstructedMaze-2Q-v1: *minigrid
MiniGrid-ObstructedMaze-2Q-v2: *minigrid
MiniGrid-ObstructedMaze-Full-v0: *minigrid
MiniGrid-ObstructedMaze-Full-v1: *minigrid
MiniGrid-Playground-v0: *minigrid
MiniGrid-PutNear-6x6-N2-v1: *minigrid
MiniGrid-PutNear-8x8-N3-v1: *minigrid
MiniGrid-RedBlueDoors-6x6-v0: *minigrid
MiniGrid-RedBlueDoors-8x8-v0: *minigrid
MiniGrid-Unlock-v0: *minigrid
MiniGrid-UnlockPickup-v0: *minigrid
MiniGrid-WFC-DungeonMazeScaled-v0: *minigrid
MiniGrid-WFC-MazeSimple-v0: *minigrid
MiniGrid-WFC-ObstaclesAngular-v0: *minigrid
MiniGrid-WFC-ObstaclesBlackdots-v0: *minigrid
MiniGrid-WFC-ObstaclesHogs3-v0: *minigrid
MiniGrid-WFC-RoomsFabric-v0: *minigrid

# The five small POMDPs, with the observations and networks of ais_ppo.yml and about the same training time.
# Each budget is a whole number of rollouts, so that a linear schedule ends at 0 and not below it.
sb3_ais/Tiger-v0: &finite
  policy: sb3_ais.zoo.baselines.EncoderLstmPolicy
  vec_env_wrapper: sb3_ais.envs.batch_finite
  callback: sb3_ais.schedules.EntropyDecay
  n_envs: 128
  n_timesteps: 552960
  n_steps: 16
  batch_size: 512
  n_epochs: 2
  learning_rate: lin_0.02
  gamma: 0.8
  gae_lambda: 0.5
  ent_coef: 0.2
  # RecurrentPPO's critic works in units of the reward, so its weight follows their size.
  vf_coef: 0.01
  policy_kwargs: "dict(lstm_hidden_size=16, net_arch=[16], shared_lstm=True, enable_critic_lstm=False,
    features_extractor_kwargs=dict(features_dim=16))"

sb3_ais/Voicemail-v0:
  <<: *finite
  n_timesteps: 348160
  gamma: 0.95
  vf_coef: 0.05

sb3_ais/CheeseMaze-v0:
  <<: *finite
  n_timesteps: 122880
  gamma: 0.7
  ent_coef: 0.05
  vf_coef: 3.0

sb3_ais/RockSample-v0:
  <<: *finite
  env_wrapper: sb3_ais.envs.PreviousReward
  n_timesteps: 1392640
  batch_size: 1024
  learning_rate: lin_0.01
  gamma: 0.99
  gae_lambda: 0.8
  normalize_advantage: false
  ent_coef: 0.5
  vf_coef: 0.05
  policy_kwargs: "dict(lstm_hidden_size=64, net_arch=[64], shared_lstm=True, enable_critic_lstm=False,
    features_extractor_kwargs=dict(features_dim=16))"

sb3_ais/DroneSurveillance-v0:
  <<: *finite
  n_timesteps: 409600
  n_steps: 32
  batch_size: 1024
  learning_rate: lin_0.008
  gamma: 0.99
  gae_lambda: 0.9
  ent_coef: 0.04
  vf_coef: 0.5
  policy_kwargs: "dict(lstm_hidden_size=32, net_arch=[32], shared_lstm=True, enable_critic_lstm=False,
    features_extractor_kwargs=dict(features_dim=32))"
