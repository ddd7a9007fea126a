import json

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from amago_like.errors import ConfigError, EnvError
from amago_like.spaces import ObservationCodec, Tokens, action_codec
from amago_like.spaces.description import agent_interface, build_space, describe_space, same_space

ACTIONS = [
    spaces.Discrete(300, start=-5),
    spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[1, 0], [-2, 7]]),
    spaces.MultiBinary([2, 2]),
    spaces.Box(np.float32([-3, 0.1]), np.float32([0, 0.3])),
    spaces.Box(0, 9, (2, 2), np.int32),
    spaces.Box(-2, 5, (), np.float64),
]


@pytest.mark.parametrize("space", ACTIONS, ids=str)
def test_actions_survive_the_round_trip(space):
    space.seed(0)
    codec, actions = action_codec(space), np.array([space.sample() for _ in range(500)])
    back = codec.to_env_list(codec.from_stored(codec.to_stored(codec.from_env(actions))))
    np.testing.assert_allclose(back, actions, atol=1e-5)
    assert all(space.contains(action) for action in back)


def test_dict_and_tuple_actions_survive_it_too():
    space = spaces.Dict([("z", spaces.Tuple(ACTIONS[1:])), ("a", ACTIONS[0])], seed=0)
    codec, batch = action_codec(space), gym.vector.utils.batch_space(space, 50)
    actions = batch.sample()
    chosen = codec.from_stored(codec.to_stored(codec.from_env(actions)))
    assert (codec.width, codec.size) == (4 + 4 + 2 + 4 + 1 + 1, 14 + 4 + 2 + 4 + 1 + 300)
    back = codec.to_env(chosen)
    for ours, theirs in zip((*back["z"], back["a"]), (*actions["z"], actions["a"]), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    assert all(space.contains(action) for action in codec.to_env_list(chosen))
    assert action_codec(codec.space).size == codec.size


def test_a_large_discrete_action_does_not_wrap():
    assert action_codec(spaces.Discrete(400, start=2)).to_env_list(np.array([[300]])) == [302]


def test_box_actions_at_the_bounds_stay_inside():
    space = spaces.Box(np.float32([-3, 0.1]), np.float32([0, 0.3]))
    actions = action_codec(space).to_env(np.float32([[-1, -1], [1, 1], [0, 0], [7, -7]]))
    np.testing.assert_allclose(actions, [[-3, 0.1], [0, 0.3], [-1.5, 0.2], [0, 0.1]], rtol=1e-6)
    assert all(space.contains(action) for action in actions)


def test_nested_observations_become_flat_keys_with_their_own_dtypes():
    inner = spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 255, (2,), np.uint8)])
    codec = ObservationCodec(spaces.Dict(a=inner, b=spaces.MultiBinary(2)))
    arrays = codec.encode({"a": (2, [7, 8]), "b": [True, False]})
    assert {key: (v.tolist(), v.dtype.name) for key, v in arrays.items()} == {
        "a/0": ([2], "int64"),
        "a/1": ([[7, 8]], "uint8"),
        "b": ([[1, 0]], "int8"),
    }


def test_text_becomes_word_ids_that_never_change():
    ids = ObservationCodec(spaces.Text(40)).encode("Go to the door, go")["observation"][0]
    assert ids[0] == ids[5] == 1 + 3060306774 % 4095  # the CRC-32 of "go"
    assert len(set(ids[:5])) == 5 and not ids[6:].any()


@pytest.mark.parametrize("wrong", [1.0, np.zeros((3, 2)), {"x": 1}, "text"])
def test_an_observation_of_the_wrong_shape_is_never_broadcast(wrong):
    with pytest.raises(EnvError, match="does not fit"):
        ObservationCodec(spaces.Box(0, 1, (2, 3))).encode(wrong)


def test_unsupported_spaces_are_named():
    with pytest.raises(ConfigError, match="Sequence at 'a'"):
        ObservationCodec(spaces.Dict(a=spaces.Sequence(spaces.Discrete(2))))
    with pytest.raises(ConfigError, match="Sequence is not supported"):
        action_codec(spaces.Tuple([spaces.Sequence(spaces.Discrete(2))]))


def test_spaces_survive_strict_json():
    unbounded = spaces.Box(np.float32([-np.inf, 0]), np.inf, (2,))
    space = spaces.Dict(actions=spaces.Tuple(ACTIONS), unbounded=unbounded, words=Tokens())
    rebuilt = build_space(json.loads(json.dumps(describe_space(space), allow_nan=False)))
    assert rebuilt == space and isinstance(rebuilt["words"], Tokens)


def saved(space):
    return build_space(json.loads(json.dumps(describe_space(space))))


def narrow_discrete():
    space = spaces.Discrete(3)
    space.dtype = np.dtype(np.int32)  # older Gymnasiums have no argument for it
    return space


@pytest.mark.parametrize(
    "space",
    [
        *ACTIONS,
        spaces.MultiBinary(3),
        spaces.MultiBinary([3]),
        narrow_discrete(),
        spaces.MultiDiscrete([2, 3], np.uint8),
        spaces.Dict([("z", spaces.MultiBinary([1])), ("a", spaces.Tuple([narrow_discrete()]))]),
    ],
    ids=str,
)
def test_a_saved_space_fits_the_env_that_it_came_from(space):
    observed = spaces.Dict([("words", spaces.Text(9)), ("rest", space)])
    assert same_space(saved(space), space) and same_space(saved(observed), observed)
    assert agent_interface(saved(observed), saved(space)) == agent_interface(observed, space)


def test_only_differences_that_matter_to_an_agent_change_its_interface():
    two, unit, wide = spaces.Discrete(2), spaces.Box(0, 1, (2,)), spaces.Box(0, 9, (2,))
    forward, backward = (spaces.Dict([(key, two) for key in keys]) for keys in ("ab", "ba"))
    assert agent_interface(unit, unit) == agent_interface(wide, wide) and not same_space(unit, wide)
    assert agent_interface(forward, two) == agent_interface(backward, two)
    assert agent_interface(two, forward) != agent_interface(two, backward)
    for other in (spaces.Discrete(3), spaces.Discrete(2, start=1), spaces.MultiBinary(2), unit):
        assert agent_interface(two, two) != agent_interface(other, two)
        assert agent_interface(two, two) != agent_interface(two, other)
    assert agent_interface(unit, two) != agent_interface(spaces.Box(0, 1, (2,), np.uint8), two)
