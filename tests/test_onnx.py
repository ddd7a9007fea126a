"""An exported graph acts as `load_policy` does."""

import functools

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from amago_like import export_policy, load_policy
from amago_like.errors import ConfigError
from amago_like.spaces import ObservationCodec
from tests.engine.graphs.cases import AUTO, Undeclared, encoder, shake
from tests.methods.presets import DREAMER, PPO
from tests.support import ACTION_SPACES, ROOT

pytestmark = pytest.mark.extras
VECTOR = spaces.Box(-1, 1, (3,))
MIXED = spaces.Dict(
    state=spaces.Box(1e6, 1e6 + 9, (2,), np.float64),
    day=spaces.Discrete(7, start=1),
    camera=spaces.Box(0, 255, (16, 16, 3), np.uint8),
)
BOX, CHOICE = spaces.Box(0, 200, (2,)), spaces.Discrete(4, start=-1)
EMPTY = spaces.Box(0, 1, (0,))
MANY_AND_NONE = spaces.Dict(item=spaces.Discrete(5000, start=9), none=EMPTY, x=VECTOR)
UNBOUNDED_AND_EMPTY = spaces.Dict(
    amounts=spaces.Box(np.float32([0, -np.inf, -np.inf, 0]), np.float32([np.inf, np.inf, 5, 1])),
    count=spaces.Box(0, np.inf, (1,), np.int64),
    none=EMPTY,
)
CASES = {
    "transformer": ((), MIXED, BOX),
    "auto, with a memory of actions": ((*AUTO, "AutoAgent.action_memory = 4"), VECTOR, CHOICE),
    "gru, repeating": (
        (*encoder("GRU"), "Experiment.action_repeat = 2"),
        VECTOR,
        ACTION_SPACES["dict"],
    ),
    "lstm": (encoder("LSTM"), VECTOR, spaces.MultiDiscrete([3, 2])),
    "mingru": (encoder("MinGRU"), VECTOR, spaces.MultiBinary(3)),
    "mamba": (encoder("Mamba"), VECTOR, BOX),
    "no memory": ((*AUTO, *encoder("Identity")), MANY_AND_NONE, UNBOUNDED_AND_EMPTY),
    "ppo": ((*PPO, "PPOAgent.kl_coeff = 0.1"), VECTOR, ACTION_SPACES["dict"]),
    "ppo, transformer": ((*PPO, *encoder("Tformer")), VECTOR, BOX),
    "dreamer": (DREAMER, MIXED, BOX),
}


class Uneven(gym.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        self.left = self.np_random.integers(1, 16)
        return self.observation_space.sample(), {}

    def step(self, action):
        self.left -= 1
        return self.observation_space.sample(), self.np_random.random(), not self.left, False, {}


@pytest.mark.parametrize("case", CASES)
def test_over_twenty_episodes_and_past_the_context(experiment, tmp_path, case):
    import onnxruntime

    bindings, *kinds = CASES[case]
    run = experiment(
        *bindings, make_train_env=functools.partial(Uneven, *kinds), max_seq_len=4, epochs=1
    )
    run.learn()
    shake(run.policy)
    run.write_latest_policy()
    export_policy(run.folder.path, tmp_path / "out", format="onnx")
    assert str(ROOT).encode() not in (tmp_path / "out/policy.onnx").read_bytes()
    session = onnxruntime.InferenceSession(tmp_path / "out/policy.onnx")
    policy, env, codec, seen = (
        load_policy(run.folder.path),
        Uneven(*kinds),
        ObservationCodec(kinds[0]),
        set(),
    )
    *sensors, _, memory = session.get_inputs()
    for episode in range(20):
        (observation, _), over = env.reset(seed=episode), False
        reward, state = 5.0, np.zeros(memory.shape, np.float32)  # the first reward is ignored
        policy.reset()
        while not over:
            parts = (array[0, ...] for array in codec.encode(observation).values())
            feed = dict(zip((one.name for one in sensors), parts, strict=True))
            *actions, state = session.run(
                None, feed | {"reward": np.array(reward, "f"), "state": state}
            )
            wanted = torch.utils._pytree.tree_leaves(policy.act(observation, reward))
            for action, one in zip(actions, wanted, strict=True):
                np.testing.assert_allclose(action, one, rtol=1e-3, atol=1e-3)
                assert action.shape == np.shape(one) and action.dtype == np.asarray(one).dtype
            seen.add(actions[0].tobytes())
            observation, reward, over, _, _ = env.step(None)
    assert len(seen) > 1


def test_the_example_needs_nothing_of_ours(experiment, launch, tmp_path):
    (run := experiment(*encoder("Identity"), make_train_env="CartPole-v1", epochs=1)).learn()
    arguments = ("export", run.folder.path, tmp_path / "out", "--format", "onnx")
    launch("-m", "amago_like", *arguments, fork=True).finish()
    example = ROOT / "examples" / "play_onnx.py"
    assert "amago" not in example.read_text() and len(example.read_text().splitlines()) <= 20
    assert "Return: " in launch(example, tmp_path / "out/policy.onnx", "CartPole-v1").finish()


def test_a_module_that_may_not_be_one_graph_is_named(experiment, tmp_path):
    (run := experiment(tstep_encoder_type=Undeclared, epochs=1)).learn()
    with pytest.raises(ConfigError, match="cannot be one graph, since Undeclared"):
        export_policy(run.folder.path, tmp_path / "out", format="onnx")
