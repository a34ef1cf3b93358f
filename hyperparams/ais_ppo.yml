# AISPPO. Ids that have no entry get the class's defaults.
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
  n_envs: 32
  n_steps: 32
  batch_size: 256
  n_epochs: 3
  learning_rate: lin_0.002
  gae_lambda: 0.75
  bptt_steps: 32
  gamma: 0.98
  ent_coef: 0.01
  barrier_coef: 0.04
  kl_coef: 0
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
  n_timesteps: !!float 5e4
MiniGrid-SimpleCrossingS9N1-v0:
  <<: *minigrid
  n_timesteps: !!float 2e5
MiniGrid-SimpleCrossingS9N2-v0:
  <<: *minigrid
  n_timesteps: !!float 2e5
MiniGrid-SimpleCrossingS9N3-v0:
  <<: *minigrid
  n_timesteps: !!float 2e5
MiniGrid-SimpleCrossingS11N5-v0:
  <<: *minigrid
  n_timesteps: !!float 2e5
MiniGrid-LavaCrossingS9N1-v0:
  <<: *minigrid
  n_timesteps: !!float 2.5e5
MiniGrid-LavaCrossingS9N2-v0:
  <<: *minigrid
  n_timesteps: !!float 3e5
MiniGrid-DoorKey-8x8-v0:
  <<: *minigrid
  n_timesteps: !!float 1.5e5
MiniGrid-KeyCorridorS3R1-v0:
  <<: *minigrid
  n_timesteps: !!float 1e5
MiniGrid-KeyCorridorS3R2-v0:
  <<: *minigrid
  n_timesteps: !!float 3e5
MiniGrid-KeyCorridorS3R3-v0:
  <<: *minigrid
  n_timesteps: !!float 5e5
MiniGrid-ObstructedMaze-1Dl-v0:
  <<: *minigrid
  n_timesteps: !!float 3.5e5
MiniGrid-ObstructedMaze-1Dlh-v0:
  <<: *minigrid
  n_timesteps: !!float 5e5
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
  barrier_coef: 0.005
  ais_coef: 4
  ais_lambda: 0.5
MiniGrid-MemoryS13-v0:
  <<: *minigrid
  n_timesteps: !!float 1.2e6
  # A large bonus makes it worth walking back to see the cue. Large batches bring out the faint signal that it matters.
  # Without the penalty an agent can fall into never choosing at all.
  callback:
    - sb3_ais.NoveltyBonus: {bonus: 0.04, repeat_penalty: 0.001}
  gamma: 0.99
  gae_lambda: 0.9
  learning_rate: 0.001
  batch_size: 512
  n_epochs: 4
  barrier_coef: 0.01
  ais_lambda: 0.5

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

# The five small POMDPs. A low gae_lambda leans on the critic, which the AIS loss gives a good state early.
# Each budget is a whole number of rollouts, so that a linear schedule ends at 0 and not below it.
sb3_ais/Tiger-v0: &finite
  policy: MlpLstmPolicy
  # With none, two runs in five settle for listening for ever, or worse.
  barrier_coef: 0.003
  kl_coef: 0
  vec_env_wrapper: sb3_ais.envs.batch_finite
  n_envs: 128
  n_timesteps: 1208320
  n_steps: 16
  bptt_steps: 16
  batch_size: 1024
  n_epochs: 2
  learning_rate: lin_0.02
  # Below the task's 0.95, so that listening once too often costs more than the noise.
  gamma: 0.8
  gae_lambda: 0.0
  ent_coef: 0.025
  vf_coef: 3.0
  ais_coef: 10.0
  transition_share: 1.0
  policy_kwargs: "dict(memory='lstm', lstm_hidden_size=16, net_arch=[16], ais_hidden_size=16,
    features_extractor_kwargs=dict(features_dim=16))"

sb3_ais/Voicemail-v0:
  <<: *finite
  barrier_coef: 0
  callback: sb3_ais.schedules.EntropyDecay
  n_timesteps: 593920
  batch_size: 512
  gamma: 0.95
  gae_lambda: 0.1
  ent_coef: 0.1

sb3_ais/CheeseMaze-v0:
  <<: *finite
  barrier_coef: 0
  n_timesteps: 204800
  gamma: 0.7
  gae_lambda: 0.5

sb3_ais/RockSample-v0:
  <<: *finite
  barrier_coef: 0
  policy: MultiInputLstmPolicy
  env_wrapper: sb3_ais.envs.PreviousReward
  callback: sb3_ais.schedules.EntropyDecay
  n_timesteps: 3993600
  learning_rate: lin_0.01
  gamma: 0.99
  gae_lambda: 0.75
  # In units of the reward, so that exploration goes on once the agent has found the exit.
  normalize_advantage: false
  ent_coef: 0.5
  ais_coef: 8.0
  transition_share: 0.25
  policy_kwargs: "dict(memory='lstm', lstm_hidden_size=64, net_arch=[64], ais_hidden_size=64,
    features_extractor_kwargs=dict(features_dim=16))"

sb3_ais/DroneSurveillance-v0:
  <<: *finite
  barrier_coef: 0
  n_timesteps: 1392640
  n_steps: 32
  bptt_steps: 32
  learning_rate: lin_0.008
  gamma: 0.99
  gae_lambda: 0.9
  ent_coef: 0.02
  vf_coef: 0.5
  ais_coef: 2.0
  transition_share: 0.25
  policy_kwargs: "dict(memory='lstm', lstm_hidden_size=32, net_arch=[32], ais_hidden_size=32,
    features_extractor_kwargs=dict(features_dim=32))"

# Control without velocities: mostly the class's defaults. Each budget is a whole number of rollouts.
PendulumNoVel-v1: &control
  policy: MlpLstmPolicy
  n_envs: 8
  n_timesteps: 76800
  learning_rate: lin_0.001
  gamma: 0.95
  gae_lambda: 0.9
  policy_kwargs: {memory: lstm, lstm_hidden_size: 64}

CartPoleNoVel-v1:
  <<: *control
  gamma: 0.99
  # A slight lean takes the cart off the track a hundred steps later, and the advantages must reach that far.
  gae_lambda: 0.98
  barrier_coef: 0.015

MountainCarContinuousNoVel-v0:
  <<: *control
  n_timesteps: 249856
  n_steps: 256
  batch_size: 512
  n_epochs: 4
  gamma: 0.997
  clip_range: 0.2
  kl_coef: 0
  # Noise that lasts is what first swings the car up the hill.
  use_sde: true
  sde_sample_freq: 16
  policy_kwargs: {memory: lstm, lstm_hidden_size: 32, log_std_init: -1.5}

# POPGym. Here each action is paid at once and changes nothing, and the cards to come cannot be predicted.
popgym-RepeatPreviousHard-v0: &cards
  policy: MlpLstmPolicy
  n_envs: 32
  n_timesteps: 614400
  n_steps: 128
  bptt_steps: 128
  batch_size: 512
  n_epochs: 2
  learning_rate: lin_0.002
  gamma: 0.5
  gae_lambda: 0.5
  ent_coef: 0.0
  barrier_coef: 0.002
  kl_coef: 0
  ais_coef: 2
  ais_lambda: 1.0
  policy_kwargs:
    memory: lookup
    lstm_hidden_size: 16
    lstm_kwargs: {keys: 128}
    features_extractor_kwargs: {features_dim: 32}
popgym-RepeatPreviousMedium-v0:
  <<: *cards
  n_timesteps: 307200
popgym-AutoencodeEasy-v0: *cards

popgym-ConcentrationEasy-v0:
  <<: *cards
  # As numbers, the cards that have just been turned show among the observation's changes.
  env_wrapper: gymnasium.wrappers.FlattenObservation
  callback: sb3_ais.schedules.EntropyDecay
  n_timesteps: 5120000
  n_envs: 64
  n_steps: 32
  bptt_steps: 16
  gamma: 0.7
  ent_coef: 0.03
  barrier_coef: 0
  ais_coef: 5
  policy_kwargs:
    memory: lstm
    lstm_hidden_size: 64
    features_extractor_kwargs: {features_dim: 192}
    net_arch: {pi: [192], vf: [32]}

popgym-RepeatPreviousEasy-v0:
  <<: *control
  n_timesteps: 51200
  barrier_coef: 0.015

sb3_ais/BlindCatch-v0:
  policy: CnnLstmPolicy
  n_envs: 32
  n_timesteps: 153600
  n_steps: 32
  batch_size: 128
  n_epochs: 3
  learning_rate: lin_0.001
  gamma: 0.95
  gae_lambda: 0.8
  # With less, the paddle settles on a wrong way for some balls, and never tries another.
  barrier_coef: 0.05
  kl_coef: 0
  ais_coef: 5
  ais_lambda: 0.9
  policy_kwargs: {memory: lstm, features_extractor_kwargs: {features_dim: 128}}
