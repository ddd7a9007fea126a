import subprocess
import sys

import pytest

from tests.support import CHILD_ENVIRONMENT, TINY, stored

NOTEBOOK = """
import sys, threading
import gin, gymnasium, amago_like
from tests.probes import Counter

lock = threading.Lock()

@gin.configurable
def unsendable():
    return lock

@gin.configurable
def pay(amount=0.0):
    return amount

@gin.configurable
class Paying(Counter):
    def __init__(self, factor=0.0):
        super().__init__(lengths=(1,))
        self.factor = factor

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.factor * pay(), *rest

@amago_like.register_traj_encoder("mine")
class Mine(amago_like.nets.traj_encoders.FFTrajEncoder):
    pass

gymnasium.register("Paying-v0", "__main__:Paying")
amago_like.load_config(bindings=["Paying.factor = 5", "pay.amount = 7"])
maker = lambda: amago_like.envs.AMAGOEnv(gymnasium.make("Paying-v0"))
pool = amago_like.envs.EnvPool(amago_like.envs.WorkerProcesses([maker], 0, "spawn"), 0)
pool.reset()
print("a worker paid", pool.step([0])[1])
pool.close()

settings = {"Paying.factor": 2, "pay.amount": 3, "traj_encoder_type": "mine", "epochs": 1}
settings |= {"agent_type": "agent", "val_interval": None}
amago_like.train("Paying-v0", config=sys.argv[1], run_dir=sys.argv[2], settings=settings, actors=1)
"""


@pytest.mark.extras
def test_what_a_notebook_defines_reaches_spawned_workers_and_actors(tmp_path):
    command = [sys.executable, "-c", NOTEBOOK, TINY, tmp_path / "run"]
    done = subprocess.run(
        command, env=CHILD_ENVIRONMENT, capture_output=True, text=True, timeout=180
    )
    assert done.returncode == 0, done.stderr
    assert "a worker paid [35.]" in done.stdout
    assert {float(reward) for one in stored(tmp_path / "run") for reward in one.rews[:, 0]} == {6}


SCRIPT = """
import sys
import gin, amago_like
from tests.probes import Counter

@gin.configurable
def pay(amount=0.0):
    return amount

class Paying(Counter):
    def __init__(self, factor=0.0):
        super().__init__(lengths=(1,))
        self.factor = factor

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.factor * pay(), *rest

if __name__ == "__main__":
    settings = {"Paying.factor": 2, "pay.amount": 3, "epochs": 1, "val_interval": None}
    amago_like.train(Paying, config=sys.argv[1], run_dir="run", settings=settings)
    amago_like.train(run_dir="run", resume=True, actors=1, max_frames=300)
"""


@pytest.mark.extras
def test_the_actors_of_a_resumed_script_get_the_settings_of_its_record(launch, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    launch(tmp_path / "script.py", TINY).finish()
    assert list((tmp_path / "run/actors").iterdir())
    assert {float(reward) for one in stored(tmp_path / "run") for reward in one.rews[:, 0]} == {6}
