# MiniGrid's view as a 56 x 56 picture, with most of the settings that ais_ppo.yml gives its ids.
default:
  policy: CnnLstmPolicy
  env_wrapper: [minigrid.wrappers.RGBImgPartialObsWrapper, minigrid.wrappers.ImgObsWrapper]
  callback: sb3_ais.NoveltyBonus
  n_timesteps: 204800
  n_envs: 16
  n_steps: 32
  batch_size: 128
  n_epochs: 3
  learning_rate: lin_0.0012
  gamma: 0.98
  gae_lambda: 0.75
  ent_coef: 0.01
  barrier_coef: 0.04
  kl_coef: 0
  ais_coef: 10
  ais_lambda: 0.9
  policy_kwargs: {features_extractor_kwargs: {features_dim: 128}}
