"""Each env has its own simulator and lists, and large tables are held once."""

import functools
import itertools
import os
import queue
import socket
import threading
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import gin
import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch
from gymnasium.vector import SyncVectorEnv
from tqdm import tqdm

from amago_like import train
from amago_like.envs.makers import build_env, with_arguments
from amago_like.envs.vector.group import EnvGroup
from amago_like.envs.vector.pool import EnvPool
from amago_like.errors import AmagoWarning, ConfigError
from tests.probes import Counter
from tests.support import TINY


class Tank:
    def __init__(self):
        self.levels, self.lock = np.zeros(2), threading.Lock()
        self.minutes = self.levels[:1]
        self.read = lambda: self.levels[0]

    def make_pump(self):
        return Pump(self)


@gin.configurable
class Pump(Counter):
    """Pays 1 for each of 8 steps, if nothing else steps its tank."""

    def __init__(self, tank=None):
        super().__init__(lengths=(50,))
        self.tank = tank

    def reset(self, *, seed=None, options=None):
        self.tank.minutes[:] = 0
        return super().reset(seed=seed)

    def step(self, action):
        self.tank.minutes += 1
        observation, _, too_long, *_ = super().step(action)
        return observation, 1.0, self.tank.read() >= 8, too_long, {}


@gin.configurable
class Holder(Counter):
    def __init__(self, held=None):
        super().__init__()
        self.held = held


TANK = Tank()


def pump_of_the_module():
    return Pump(TANK)


def bound(value):
    gin.bind_parameter("Pump.tank", value)
    return Pump


def singleton(_):
    gin.external_configurable(Tank, module=__name__)
    gin.parse_config("Pump.tank = @one/gin.singleton()\none/gin.singleton.constructor = @Tank")
    return Pump


MAKERS = {
    "arguments": lambda tank: with_arguments(Pump, {"tank": tank}),
    "partial": lambda tank: functools.partial(Pump, tank),
    "binding": bound,
}
SHARING_MAKERS = {
    "closure": lambda tank: lambda: gym.wrappers.TimeLimit(Pump(tank), 99),
    "default": lambda tank: lambda tank=tank: Pump(tank),
    "method": lambda tank: tank.make_pump,
    "global": lambda _: f"{__name__}:pump_of_the_module",
    "singleton": singleton,
    "vector env": lambda tank: lambda: SyncVectorEnv([lambda: Pump(tank)] * 2),
}


@pytest.mark.parametrize("form", MAKERS)
def test_each_env_steps_a_simulator_of_its_own(form):
    maker = MAKERS[form](Tank())
    envs = [build_env(maker) for _ in range(3)]
    for env in envs:
        env.reset()
    for steps, env in enumerate(envs):
        for _ in range(steps):
            env.step([0])
    assert [env.tank.read() for env in envs] == [0, 1, 2]


def step_twice(maker, count=2):
    with closing(EnvPool(EnvGroup([lambda: build_env(maker)] * count), 0)) as pool:
        pool.reset()
        return [pool.step(np.zeros(pool.num_envs))[1] for _ in range(2)]


@pytest.mark.parametrize("form", SHARING_MAKERS)
def test_a_simulator_that_is_shared_in_another_way_is_refused(form):
    with pytest.raises(ConfigError, match="hold one Tank.*env_kwargs"):
        step_twice(SHARING_MAKERS[form](Tank()), count=1 if form == "vector env" else 2)


class Clocked(Holder):
    def __init__(self, held, clock_in):
        super().__init__(held)
        self.clock_in = clock_in

    def step(self, action):
        self.clock_in(self.held)[0] += 1
        return super().step(action)


@pytest.mark.parametrize(
    ("simulator", "clock_in"),
    [
        ({0: 0}, lambda held: held),
        (SimpleNamespace(state={0: 0.0}), lambda held: held.state),
        (SimpleNamespace(zones=[[0, 0]]), lambda held: held.zones[0]),
    ],
)
def test_state_in_a_list_or_dict_is_copied_as_an_argument_and_refused_in_a_closure(
    simulator, clock_in
):
    step_twice(with_arguments(Clocked, {"held": simulator, "clock_in": clock_in}))
    step_twice(functools.partial(Clocked, simulator, clock_in))
    assert clock_in(simulator)[0] == 0
    with pytest.raises(ConfigError, match="Several copies of the env hold one"):
        step_twice(lambda: Clocked(simulator, clock_in))


def test_envs_may_append_to_one_log():
    class Logs(Holder):
        def step(self, action):
            self.held.append(len(self.held))
            return super().step(action)

    log = [0]
    step_twice(lambda: Logs(log))
    assert log == [0, 1, 2, 3, 4]


def test_a_shared_object_that_steps_only_read_is_one_object():
    class Paid(Holder):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, self.held.pay, *rest

    curriculum = Mode()
    with closing(EnvPool(EnvGroup([lambda: build_env(lambda: Paid(curriculum))] * 2), 0)) as pool:
        pool.reset()
        for curriculum.pay in (1, 2):
            assert pool.step(np.zeros(2))[1].tolist() == [curriculum.pay] * 2


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_training_and_evaluation_give_the_true_score(tmp_path, mode):
    settings = {"env_mode": mode, "epochs": 1, "verbose": False}
    tank = Tank()
    given = {"env": [functools.partial(Pump, tank), lambda: Pump(Tank())]}
    if mode == "async":
        given = {"env": Pump, "env_kwargs": {"tank": tank}}
    run = train(**given, config=TINY, settings=settings, run_dir=tmp_path)
    assert run.score == run.evaluate(4)["score"] == 8


def test_a_closure_still_counts_its_envs_and_deals_out_its_own_objects():
    ports, made, handles = itertools.count(), [], [iter([]), (x for x in "a"), (x for x in "b")]

    def make():
        made.append(Holder([next(ports), handles.pop()]))
        return made[-1]

    first, second = build_env(make), build_env(make)
    assert [first.held[0], next(first.held[1]), second.held[0], next(second.held[1])] == [
        *(0, "b", 1, "a")
    ]
    assert made == [first.unwrapped, second.unwrapped]


def test_parts_and_methods_of_one_object_stay_together():
    tank = Tank()
    tank.orders = []
    first, second = map(build_env, [functools.partial(Holder, (tank, tank.orders.append))] * 2)
    first.held[1]("one")
    assert (first.held[0].orders, second.held[0].orders, tank.orders) == (["one"], [], [])


def test_plain_data_is_copied_as_an_argument_and_shared_through_a_closure():
    curriculum, log = {"level": 1}, [np.zeros(2)]
    sharing = [build_env(lambda: Holder((curriculum, log))) for _ in range(2)]
    owning = [build_env(with_arguments(Holder, {"held": (curriculum, log)})) for _ in range(2)]
    owning += [build_env(functools.partial(Holder, (curriculum, log)))]
    curriculum["level"] = 2
    for env in (*sharing, *owning):
        env.held[1].append("step")
    assert [env.held[0]["level"] for env in (*sharing, *owning)] == [2, 2, 1, 1, 1]
    assert log[1:] == ["step"] * 2 and owning[0].held[1][1:] == ["step"]


def test_copies_of_a_random_generator_draw_different_numbers():
    maker = functools.partial(Holder, np.random.default_rng(0))
    assert len({build_env(maker).held.random() for _ in range(3)}) == 3


def test_what_cannot_be_copied_serves_one_env_at_a_time(experiment):
    near, far = socket.socketpair()
    with near, far:
        tank = Tank()
        tank.connection = near
        options = {"make_train_env": functools.partial(Pump, tank), "epochs": 1}
        for mode in ("sync", "async"):
            with pytest.raises(ConfigError, match="share one Tank.*parallel_actors = 1"):
                experiment(env_mode=mode, **options)
        with pytest.warns(AmagoWarning, match="scored in those that train"):
            run = experiment(parallel_actors=1, **options)
        run.learn()
        assert run.outcome["score"] == 8


def registered(table):
    gym.register("Holder-v0", Holder, max_episode_steps=9, kwargs={"held": table})
    return "Holder-v0"


def by_id(table):
    return with_arguments(registered(None), {"held": table})


def bound_inside(table):
    gin.bind_parameter("Holder.held", table)
    return lambda: gym.wrappers.TimeLimit(Holder(), 9)


TABLE_MAKERS = {
    "id": by_id,
    "registered": registered,
    "binding": bound_inside,
    "view": lambda table: functools.partial(Holder, table[::2]),
    "tensor": lambda table: functools.partial(Holder, torch.from_numpy(table)),
}


@pytest.mark.skipif(not Path("/proc/self/smaps").exists(), reason="needs Linux")
@pytest.mark.parametrize("form", TABLE_MAKERS)
def test_a_table_is_held_once_and_a_write_stays_in_its_env(form, monkeypatch):
    monkeypatch.setattr(gym.envs.registration, "registry", registry := dict(gym.registry))
    monkeypatch.setattr(gym, "registry", registry)
    table = np.ones(2_000_000)
    maker, before = TABLE_MAKERS[form](table), psutil.Process().memory_full_info().pss
    envs = [build_env(maker) for _ in range(8)]
    assert all(env.held.min() == 1 for env in envs)
    assert psutil.Process().memory_full_info().pss - before < 4 * table.nbytes
    envs[0].held[0] = 5
    assert (envs[0].held[0], envs[1].held[0], table[0]) == (5, 1, 1)
    table[0] = 7
    assert (build_env(maker).held[0], envs[1].held[0]) == (7, 1)


def test_equal_tables_stay_apart_and_a_mapped_file_is_not_written(tmp_path):
    mapped = np.lib.format.open_memmap(tmp_path / "prices.npy", "w+", shape=(9,))
    tables = [np.zeros((500, 500), order="F"), np.zeros((500, 500)), mapped[2:]]
    held = build_env(functools.partial(Holder, tables)).held
    held[0][0, 1] = held[2][0] = 1
    assert held[1].sum() == np.load(tmp_path / "prices.npy").sum() == 0


@pytest.mark.extras
def test_a_frame_is_held_once_and_a_write_stays_in_its_env():
    frame = pytest.importorskip("pandas").DataFrame({"price": np.ones(2_000_000)})
    before = psutil.Process().memory_info().rss
    envs = [build_env(functools.partial(Holder, frame)) for _ in range(8)]
    assert psutil.Process().memory_info().rss - before < 4 * frame["price"].nbytes
    envs[0].held.loc[0, "price"] = 5
    assert [one.loc[0, "price"] for one in (envs[0].held, envs[1].held, frame)] == [5, 1, 1]
    derived = build_env(
        functools.partial(Holder, (frame, frame.index, frame.groupby("price")))
    ).held
    assert derived[2].obj is derived[0] is not frame


def test_a_large_table_stays_out_of_the_runs_records(experiment):
    run = experiment(make_train_env=Holder, env_kwargs={"held": np.ones(200_000)})
    assert (run.folder.ckpts / "settings.json").stat().st_size < 100_000


class Mode:
    pass


def test_a_function_follows_the_copy_of_what_it_reads_and_keeps_its_other_variables():
    tank, readings = Tank(), []
    held = build_env(functools.partial(Holder, (tank, lambda: readings.append(tank.read())))).held
    held[0].minutes += 3
    held[1]()
    assert readings == [3] and tank.read() == 0


def test_the_keys_of_a_dict_follow_their_copies():
    products = [Mode(), Mode()]
    env = build_env(
        functools.partial(Holder, (products, dict.fromkeys(products, 5), {(products[0], 1)}))
    )
    held = env.held
    assert list(held[1]) == held[0] != products and (held[0][0], 1) in held[2]


class Listener(Holder):
    def __init__(self, held):
        super().__init__(held)
        held.listeners.append(self.reset)


def test_an_env_that_registers_itself_is_never_copied():
    simulator = Mode()
    simulator.listeners = []
    for env in [build_env(functools.partial(Listener, simulator)) for _ in range(3)]:
        assert env.held.listeners == [env.unwrapped.reset]


def test_what_is_shared_on_purpose_stays_shared(tmp_path):
    with open(tmp_path / "log", "w+") as log, tqdm(disable=True) as bar:
        shared = [queue.Queue(), queue.SimpleQueue(), threading.Event(), bar, log]
        for one in [*shared, torch.nn.Linear(2, 2), shared]:
            assert all(build_env(lambda one=one: Holder(one)).held is one for _ in range(2))
        assert build_env(functools.partial(Holder, shared)).held == shared


def test_a_simulators_queue_and_a_network_in_the_arguments_are_copied():
    simulator, network = Mode(), torch.nn.Linear(2, 2)
    simulator.events = queue.PriorityQueue()
    build_env(functools.partial(Holder, simulator)).held.events.put(1)
    assert simulator.events.empty()
    assert build_env(functools.partial(Holder, network)).held.weight is not network.weight


def test_an_object_that_frees_a_handle_is_not_copied():
    class Client:
        def __del__(self):
            os.close(self.handle)

    client = Client()
    client.handle = os.open(os.devnull, os.O_RDONLY)
    assert (first := build_env(functools.partial(Holder, client))).held is client
    with pytest.raises(ConfigError, match="share one Client"):
        build_env(functools.partial(Holder, client))
    first.close()


def test_an_env_may_hold_objects_whose_class_has_no_module():
    """SWIG makes such classes, for Box2D among others."""
    namespace = {}
    exec("made = type('Swig', (), {})", {"__builtins__": {"type": type}}, namespace)
    held = namespace["made"]()
    assert not hasattr(type(held), "__module__")
    assert type(build_env(functools.partial(Holder, held)).held) is type(held)
