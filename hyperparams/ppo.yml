# PPO as the memoryless baseline: on MiniGrid it has our observations, encoder and bonus.
default:
  policy: MlpPolicy
  n_envs: 8
  n_timesteps: !!float 5e5
  normalize: true

# In place of the default where observations are categories, images or several arrays, which that cannot normalise.
structured:
  policy: sb3_ais.zoo.baselines.EncoderPolicy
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
  gae_lambda: 0.75
  gamma: 0.98
  ent_coef: 0.03
  vf_coef: 0.5
  normalize: {norm_obs: false, norm_reward: true}
  policy: sb3_ais.zoo.baselines.EncoderPolicy
  policy_kwargs: {net_arch: [128, 64]}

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
