# The same as ppo_lstm.yml, with the AIS loss off.
CartPoleNoVel-v1:
  policy: MlpLstmPolicy
  normalize: true
  n_envs: 8
  n_timesteps: 102400
  n_steps: 32
  batch_size: 256
  n_epochs: 5
  gae_lambda: 0.8
  gamma: 0.98
  ent_coef: 0.0
  learning_rate: lin_0.001
  clip_range: lin_0.2
  policy_kwargs: "dict(ortho_init=False, activation_fn=nn.ReLU, lstm_hidden_size=64, enable_critic_lstm=True, net_arch=[64])"
  kl_coef: 0
  ais_coef: 0
