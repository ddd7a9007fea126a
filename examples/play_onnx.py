"""Plays an exported policy with onnxruntime and NumPy alone: play_onnx.py policy.onnx ENV_ID"""

import sys

import gymnasium as gym
import numpy as np
import onnxruntime

session, env = onnxruntime.InferenceSession(sys.argv[1]), gym.make(sys.argv[2])
*sensors, _, memory = session.get_inputs()
dtypes = {"tensor(float)": np.float32, "tensor(double)": np.float64}
(observation, _), reward, state = env.reset(seed=0), 0.0, np.zeros(memory.shape, np.float32)
total, over = 0.0, False
while not over:
    parts = observation if isinstance(observation, dict) else {"observation": observation}
    feed = {x.name: np.asarray(parts[x.name], dtypes.get(x.type, x.type[7:-1])) for x in sensors}
    action, state = session.run(None, feed | {"reward": np.array(reward, "f"), "state": state})
    observation, reward, terminated, truncated, _ = env.step(action[()])
    total, over = total + reward, terminated or truncated
print(f"Return: {total:g}")
