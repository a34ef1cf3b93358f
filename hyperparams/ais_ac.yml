default:
  policy: MlpLstmPolicy
  n_envs: 8
  n_timesteps: !!float 2e5
