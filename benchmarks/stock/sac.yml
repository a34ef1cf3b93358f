# SAC("MlpPolicy", VecFrameStack(env, 4))
default:
  policy: MlpPolicy
  frame_stack: 4
  n_timesteps: 50000
