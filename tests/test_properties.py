"""What must hold for any space, length or order of writes. The examples are the same each time."""

import tempfile
from pathlib import Path

import numpy as np
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from amago_like.loading import DiskTrajDataset, TrajectoryWriter, read_trajectories
from amago_like.loading.batch import window_bounds
from amago_like.spaces import ObservationCodec, action_codec
from amago_like.spaces.description import build_space, describe_space
from amago_like.trajectory import Trajectory
from tests.support import fingerprint, random_trajectory

quick = settings(max_examples=50, derandomize=True, deadline=None, database=None)
seeds, counts, starts = st.integers(0, 2**31), st.integers(1, 6), st.integers(-5, 5)
shapes = arrays.array_shapes(min_dims=1, max_dims=2, max_side=3)


@st.composite
def boxes(draw):
    low = draw(st.integers(-100, 100))
    dtype = draw(st.sampled_from([np.float32, np.float64, np.int32]))
    return spaces.Box(low, low + draw(st.integers(1, 100)), draw(shapes), dtype)


@st.composite
def multi_discretes(draw):
    sizes, firsts = zip(
        *draw(st.lists(st.tuples(counts, starts), min_size=1, max_size=3)), strict=True
    )
    return spaces.MultiDiscrete(sizes, start=firsts)


any_space = st.recursive(
    st.one_of(
        st.builds(spaces.Discrete, counts, start=starts),
        st.builds(spaces.MultiBinary, counts),
        multi_discretes(),
        boxes(),
    ),
    lambda parts: st.one_of(
        st.lists(parts, min_size=1, max_size=3).map(spaces.Tuple),
        st.dictionaries(st.sampled_from("abc"), parts, min_size=1).map(spaces.Dict),
    ),
    max_leaves=4,
)


@quick
@given(any_space, seeds)
def test_an_action_survives_each_of_its_forms(space, seed):
    codec, rng = action_codec(space), np.random.default_rng(seed)
    chosen = codec.perturb(np.zeros((5, codec.width), codec.dtype), np.ones(5), rng)
    assert all(map(space.contains, codec.to_env_list(chosen)))
    stored = codec.to_stored(chosen)
    assert stored.shape == (5, codec.size) and stored.dtype == np.float32
    np.testing.assert_array_equal(codec.from_stored(stored), chosen)
    played = codec.from_env(codec.to_env(chosen))  # an integer Box rounds, but only once
    np.testing.assert_allclose(codec.from_env(codec.to_env(played)), played, atol=1e-4)
    for first, again in zip(*map(codec.to_env_list, (chosen, played)), strict=True):
        flat = [spaces.flatten(space, action) for action in (first, again)]
        np.testing.assert_allclose(*flat, atol=1e-3)


@quick
@given(multi_discretes(), seeds)
def test_masking_gives_a_legal_action_and_keeps_one_that_was(space, seed):
    codec, rng = action_codec(space), np.random.default_rng(seed)
    chosen, allowed = (rng.integers(space.nvec, size=(8, len(space.nvec))) for _ in range(2))
    mask = codec.to_stored(allowed) + (rng.random((8, codec.size)) < 0.3) > 0
    legal = codec.make_legal(chosen, mask, rng)
    assert (codec.to_stored(legal) <= mask).all()
    was_legal = (codec.to_stored(chosen) <= mask).all(1)
    np.testing.assert_array_equal(legal[was_legal], chosen[was_legal])


@quick
@given(any_space, seeds)
def test_an_observation_survives_flattening_and_its_space_survives_json(space, seed):
    space.seed(seed)
    codec, observation = ObservationCodec(space), space.sample()
    flat = codec.encode(observation)
    assert codec.find_invalid(flat) is None
    row = {key: array[0] for key, array in flat.items()}
    assert codec.space.contains(row) and data_equivalence(codec.nest(row), observation, exact=True)
    assert build_space(describe_space(space)) == space


@quick
@given(
    st.integers(1, 40),
    st.integers(1, 12),
    st.sampled_from(["none", "left", "right", "both", "clamped"]),
)
def test_windows_lie_inside_their_trajectory_and_cover_it(length, window, mode):
    draws = [*np.arange(0, 1, 1 / 200), np.nextafter(1, 0)]
    bounds = {tuple(map(int, window_bounds(length, window, mode, draw))) for draw in draws}
    assert all(0 <= start < stop <= min(length, start + window) for start, stop in bounds)
    assert {step for start, stop in bounds for step in range(start, stop)} == set(range(length))
    if mode in ("none", "clamped"):
        assert {stop - start for start, stop in bounds} == {min(length, window)}


@quick
@given(
    st.lists(st.lists(counts, max_size=8), min_size=1, max_size=6),
    st.integers(1, 40),
    st.booleans(),
)
def test_a_buffer_samples_exactly_its_newest_trajectories(epochs, limit, sole_reader):
    """Each is told by its start time. The folder may hold one file's worth more."""
    with tempfile.TemporaryDirectory() as root:
        data, written = DiskTrajDataset(root, "run", dset_max_size=limit), 0
        data.configure(1, 8, "none", has_edit_rights=True)
        writer = data.open_writer("traj", sole_reader)
        for lengths in epochs:
            writer.write(
                [random_trajectory(n, start_time=written + i) for i, n in enumerate(lengths)]
            )
            writer.flush()
            written += len(lengths)
            data.on_end_of_collection()
            newest = list(range(max(0, written - limit), written))
            places = map(data.store.locate, range(len(data.store)))
            assert [shard.entries[index].start_time for shard, index in places] == newest
            on_disk = [one.start_time for one in read_trajectories(data.fifo_path)]
            assert on_disk[len(on_disk) - len(newest) :] == newest
            assert len(on_disk) <= limit + limit // 16


@st.composite
def trajectories_of_one_env(draw):
    kinds = st.tuples(st.sampled_from(["uint8", "int64", "float32", "float64", "bool"]), shapes)
    layout = draw(st.dictionaries(st.sampled_from(["a", "b/c", "größe"]), kinds, min_size=1))
    rng, width = np.random.default_rng(draw(seeds)), 1 + draw(counts)
    found = []
    for length in draw(st.lists(counts, min_size=1, max_size=4)):
        obs = {
            key: (9 * rng.random((length + 1, *shape))).astype(dtype)
            for key, (dtype, shape) in layout.items()
        }
        ends = draw(st.tuples(st.booleans(), st.booleans()))
        facts = draw(st.tuples(st.integers(0, 10**9), st.text("aZ 9,/é_", min_size=1), starts))
        rl2s = rng.normal(size=(length + 1, width)).astype(np.float32)
        found.append(Trajectory(obs, rl2s, *ends, *facts, extras={"x": rng.random(length)}))
    return found


@quick
@given(trajectories_of_one_env(), st.sampled_from(["traj", "npz", "npz-compressed"]))
def test_trajectories_come_back_from_a_file_as_they_went_in(trajectories, form):
    def whole(one):
        kinds = {key: (array.dtype, array.shape) for key, array in one.obs.items()}
        return fingerprint(one), kinds, one.env_name, one.weights_version, one.extras["x"].tolist()

    with tempfile.TemporaryDirectory() as folder:
        with TrajectoryWriter(Path(folder), form) as writer:
            writer.write(trajectories)
        assert list(map(whole, read_trajectories(folder))) == list(map(whole, trajectories))
