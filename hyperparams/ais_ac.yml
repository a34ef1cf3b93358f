# AISActorCritic. Ids that have no entry get the class's defaults.
default:
  policy: MlpLstmPolicy
  n_envs: 8
  n_timesteps: !!float 5e5
  policy_kwargs: {memory: lstm, lstm_hidden_size: 128}
  env_wrapper: sb3_ais.envs.adapt

# Every Atari game: the class's defaults, on the frames and budget that the zoo gives RecurrentPPO.
atari:
  policy: CnnLstmPolicy
  n_envs: 8
  n_timesteps: !!float 1e7
  policy_kwargs: {memory: lstm, lstm_hidden_size: 128}
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper: {terminal_on_life_loss: false}
  frame_stack: 4

# The fallback, which every MiniGrid id uses or starts from.
MiniGrid-MultiRoom-N4-S5-v1: &minigrid
  env_wrapper: sb3_ais.envs.MiniGridWrapper
  vec_env_wrapper: sb3_ais.envs.batch_minigrid
  callback:
    - sb3_ais.NoveltyBonus: {bonus: 0.005, repeat_penalty: 0.003}
  n_timesteps: !!float 2e6
  n_envs: 16
  n_steps: 16
  batch_size: 128
  bptt_steps: 16
  ais_learning_rate: !!float 2e-3
  critic_learning_rate: !!float 1.5e-3
  learning_rate: lin_0.001
  gae_lambda: 0.9
  gamma: 0.98
  ent_coef: 0.01
  barrier_coef: 0.04
  vf_coef: 0.5
  ais_coef: 10
  ais_lambda: 0.9
  ipm: kl
  transition_share: 0.25
  policy: MlpLstmPolicy
  policy_kwargs: {memory: lstm, lstm_hidden_size: 128}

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
  barrier_coef: 0.005
  ais_coef: 4
  ais_lambda: 0.5
MiniGrid-MemoryS13-v0:
  <<: *minigrid
  n_timesteps: !!float 4e6
  # A large bonus makes it worth walking back to see the cue. Large batches bring out the faint signal that it matters.
  callback:
    - sb3_ais.NoveltyBonus: {bonus: 0.05, repeat_penalty: 0}
  gamma: 0.99
  gae_lambda: 0.9
  barrier_coef: 0.01
  ais_lambda: 0.5
  n_envs: 32
  n_steps: 32
  bptt_steps: 32
  batch_size: 256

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

# The five small POMDPs, with the networks of ais_ppo.yml and about the same training time.
# Each budget is a whole number of rollouts, so that a linear schedule ends at 0 and not below it.
sb3_ais/Tiger-v0: &finite
  policy: MlpLstmPolicy
  # With none, a run in five settles for listening for ever.
  barrier_coef: 0.004
  vec_env_wrapper: sb3_ais.envs.batch_finite
  callback: sb3_ais.schedules.EntropyDecay
  n_envs: 128
  n_timesteps: 1495040
  n_steps: 16
  bptt_steps: 16
  batch_size: 512
  learning_rate: lin_0.005
  critic_learning_rate: 0.008
  ais_learning_rate: 0.01
  gamma: 0.8
  gae_lambda: 0.3
  ent_coef: 0.6
  vf_coef: 3.0
  ais_coef: 10.0
  policy_kwargs: "dict(memory='lstm', lstm_hidden_size=16, net_arch=[16], ais_hidden_size=16,
    features_extractor_kwargs=dict(features_dim=16))"

sb3_ais/Voicemail-v0:
  <<: *finite
  n_timesteps: 1003520
  barrier_coef: 0
  gamma: 0.95
  ent_coef: 0.25

sb3_ais/CheeseMaze-v0:
  <<: *finite
  n_timesteps: 307200
  barrier_coef: 0
  gamma: 0.7
  gae_lambda: 0.5
  ent_coef: 0.1

sb3_ais/RockSample-v0:
  <<: *finite
  policy: MultiInputLstmPolicy
  env_wrapper: sb3_ais.envs.PreviousReward
  n_timesteps: 4997120
  barrier_coef: 0
  learning_rate: lin_0.004
  critic_learning_rate: 0.004
  ais_learning_rate: 0.005
  gamma: 0.99
  gae_lambda: 0.85
  normalize_advantage: false
  ent_coef: 0.4
  ais_coef: 8.0
  transition_share: 0.25
  policy_kwargs: "dict(memory='lstm', lstm_hidden_size=64, net_arch=[64], ais_hidden_size=64,
    features_extractor_kwargs=dict(features_dim=16))"

sb3_ais/DroneSurveillance-v0:
  <<: *finite
  n_timesteps: 1802240
  barrier_coef: 0
  n_steps: 32
  bptt_steps: 32
  learning_rate: lin_0.004
  critic_learning_rate: 0.004
  ais_learning_rate: 0.005
  gamma: 0.99
  gae_lambda: 0.95
  ent_coef: 0.05
  vf_coef: 0.5
  ais_coef: 2.0
  transition_share: 0.25
  policy_kwargs: "dict(memory='lstm', lstm_hidden_size=32, net_arch=[32], ais_hidden_size=32,
    features_extractor_kwargs=dict(features_dim=32))"

# Control without velocities: mostly the class's defaults.
PendulumNoVel-v1: &control
  policy: MlpLstmPolicy
  n_envs: 4
  n_timesteps: 307200
  n_steps: 32
  batch_size: 128
  learning_rate: lin_0.001
  gamma: 0.95
  gae_lambda: 0.9
  ent_coef: 0.01
  policy_kwargs: {memory: lstm, lstm_hidden_size: 64}

CartPoleNoVel-v1:
  <<: *control
  n_timesteps: 153600
  n_steps: 64
  batch_size: 64
  gamma: 0.99
  gae_lambda: 0.98
  ent_coef: 0.002

MountainCarContinuousNoVel-v0:
  <<: *control
  n_timesteps: 256000
  n_steps: 128
  gamma: 0.997
  ent_coef: 0.0
  # Noise that lasts is what first swings the car up the hill.
  use_sde: true
  sde_sample_freq: 16
  policy_kwargs: {memory: lstm, lstm_hidden_size: 32, log_std_init: -1.5}
