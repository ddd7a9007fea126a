"""Clone a slow player from pixels, then improve on it with PPO under a KL term, on Ray.

    python examples/finetune_cloned.py          needs the ray extra

It is the scheme of VPT (Baker et al., 2022) and MineStudio (Cai et al., 2024), on a small stand-in
for Minecraft with the same kinds of spaces. To use your own env, change ENV and `demonstrate`.
"""

import argparse
from pathlib import Path

import gymnasium as gym
import numpy as np

import amago_like
from amago_like.loading import DemonstrationWriter

ENV = "finetune_cloned:Woodcutter"  # by name, so that Ray's workers can import it
NETWORK = {
    "tstep_encoder_type": "auto",
    "traj_encoder_type": "rnn",
    "FFTstepEncoder.hide_rl2s": True,  # or the clone learns to repeat its last action
    "sample_actions_val": True,
}
CLONING = {
    "Agent.fake_filter": True,
    "Agent.online_coeff": 0,
    "Agent.offline_coeff": 1,
    "Agent.entropy_coeff": 0,
    "Agent.use_multigamma": False,
    "train_timesteps_per_epoch": 0,
    "max_seq_len": 16,
    "val_interval": None,
}
FINE_TUNING = {
    "PPOAgent.kl_coeff": 0.05,
    "PPOAgent.kl_decay": 0.97,
    "PPOAgent.value_warmup_iterations": 4,
    "PPOAgent.gamma": 0.95,
    "learning_rate": 1e-3,
    "parallel_actors": 32,
    "val_interval": 10,
}


class Woodcutter(gym.Env):
    """A first-person view of a wood. Attacking a tree that is close ahead fells it, and pays 1."""

    SIDE, VIEW, REACH = 24, np.pi / 2, 1.2
    observation_space = gym.spaces.Box(0, 255, (SIDE, SIDE, 3), np.uint8)
    action_space = gym.spaces.Dict(
        camera=gym.spaces.Box(-30, 30, (1,)),  # degrees to the right
        buttons=gym.spaces.MultiBinary(2),  # forward, attack
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.trees, self.steps = self.plant(4), 0  # complex numbers: ahead, and to the right
        return self.draw(), {}

    def plant(self, count):
        distances, bearings = self.np_random.uniform([[2], [-np.pi]], [[5], [np.pi]], (2, count))
        return distances * np.exp(1j * bearings)

    def step(self, action):
        forward, attack = action["buttons"]
        felled = bool(attack) & (abs(self.trees) < self.REACH) & (abs(np.angle(self.trees)) < 0.5)
        self.trees *= np.exp(-1j * np.radians(action["camera"][0]))
        self.trees -= 0.5 * bool(forward and not attack)
        gone = felled | (abs(self.trees) > 6)
        self.trees[gone] = self.plant(gone.sum())
        self.steps += 1
        return self.draw(), float(felled.sum()), False, self.steps == 100, {}

    def draw(self):
        picture = np.full(self.observation_space.shape, (60, 140, 60), np.uint8)
        picture[: self.SIDE // 2] = 130, 190, 250
        places = np.linspace(-self.VIEW / 2, self.VIEW / 2, self.SIDE)
        for tree in sorted(self.trees, key=abs, reverse=True):
            size = 1 / max(abs(tree), 0.5)
            trunk = np.ix_(abs(places) < 0.7 * size, abs(places - np.angle(tree)) < 0.25 * size)
            picture[trunk] = 100, 60, 20
        return picture


def slow_player(env, rng):
    """Turns gently, never walks while turning, and often hesitates."""
    seen = [tree for tree in env.trees if abs(np.angle(tree)) < env.VIEW / 2]
    tree = min(seen, key=abs, default=9j)
    bearing, alert = np.degrees(np.angle(tree)), rng.random() < 0.7
    facing, close = abs(bearing) < 15, abs(tree) < env.REACH
    return {
        "camera": np.float32([np.clip(bearing, -10, 10) + rng.normal(0, 4)]).clip(-30, 30),
        "buttons": [alert and facing and not close, alert and facing and close],
    }


def demonstrate(folder, episodes):
    """Returns the demonstrations' mean return."""
    env, rng, total = Woodcutter(), np.random.default_rng(0), 0.0
    with DemonstrationWriter(folder, env.observation_space, env.action_space) as writer:
        for episode in range(episodes):
            frames, actions, rewards, over = [env.reset(seed=episode)[0]], [], [], False
            while not over:
                actions.append(slow_player(env, rng))
                frame, reward, _, over, _ = env.step(actions[-1])
                frames.append(frame)
                rewards.append(reward)
            writer.add(frames, actions, rewards, terminated=False)
            total += sum(rewards)
    return total / episodes


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--folder", type=Path, default=Path("runs/woodcutter"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ray", default="local", help="or a cluster's address")
    parser.add_argument("--updates", type=int, default=400, help="of cloning")
    parser.add_argument("--frames", type=int, default=60_000, help="of PPO")
    parser.add_argument("--control", action="store_true", help="also train PPO from scratch")
    flags = parser.parse_args()

    def train(name, settings, **options):
        options |= {"run_dir": flags.folder / name, "seed": flags.seed}
        return amago_like.train(ENV, settings=NETWORK | settings, **options)

    data, budget = flags.folder / "demonstrations", {"budget": f"{flags.frames} frames"}
    scores = {"demonstrations": demonstrate(data, episodes=100)}
    cloning = CLONING | {"budget": f"{flags.updates} updates"}
    scores["cloned"] = (cloned := train("cloned", cloning, config="popgym", data=data)).score
    on_ray = {"config": "ppo", "ray": flags.ray}
    scores["fine-tuned"] = train("tuned", FINE_TUNING | budget, init_from=cloned, **on_ray).score
    if flags.control:
        scratch = FINE_TUNING | budget | {"PPOAgent.kl_coeff": 0}
        scores["PPO from scratch"] = train("scratch", scratch, **on_ray).score
    print("Trees felled: " + ", ".join(f"{name} {score:.2f}" for name, score in scores.items()))


if __name__ == "__main__":
    main()
