"""The package imports its modules at their first use. Each test needs a process without them."""

import pkgutil
import textwrap

import pytest

import amago_like
from tests.methods.presets import METHODS

DOCUMENTED = ("Experiment", "AutoAgent", "PPOAgent", "DreamerAgent", "DAgger", "RayCluster", "EMA")
PACKAGES = [one.name for one in pkgutil.iter_modules(amago_like.__path__) if one.name[0] != "_"]


@pytest.fixture
def run(launch, tmp_path):
    def run_program(program):
        (tmp_path / "program.py").write_text(textwrap.dedent(program))
        launch(tmp_path / "program.py", fork=True).finish()

    return run_program


@pytest.mark.parametrize(
    "program",
    [
        """
        import amago_like
        assert amago_like.settings.config_files and amago_like.agent.MultiTaskAgent
        assert amago_like.methods.dagger.collector and amago_like.cluster.connection
        assert not hasattr(amago_like.agent, "blueprnt")
        """,
        """
        import gin, amago_like
        gin.bind_parameter("Agent.gamma", 0.5)
        assert gin.query_parameter("amago.agent.Agent.gamma") == 0.5
        """,
        """
        import gin
        from amago_like.loading import Batch
        gin.bind_parameter("amago.agent.Agent.gamma", 0.5)
        gin.bind_parameter("DreamerSize.preset", "cpu")
        """,
        """
        import gin, pathlib
        pathlib.Path("a.gin").write_text("import amago_like\\nExperiment.agent_type = @PPOAgent")
        gin.parse_config_file("a.gin", skip_unknown=True)
        assert repr(gin.query_parameter("Experiment.agent_type")) == "@PPOAgent"
        """,
        """
        import gin, amago_like
        gin.finalize()
        assert amago_like.Experiment().epochs == 1000 and gin.config_is_locked()
        assert gin.get_configurable("RayCluster")().learners == 1
        """,
        """
        from amago_like.registry import get_agent_cls, list_registered_agents
        assert {"agent", "multitask", "dreamer", "ppo"} <= {*list_registered_agents()}
        assert get_agent_cls("ppo").__name__ == "PPOAgent"
        """,
        """
        import pytest
        from amago_like.registry import register_agent
        with pytest.raises(ValueError, match="already registered"):
            register_agent("ppo")(type("Mine", (), {}))
        """,
        """
        import sys, amago_like
        assert not hasattr(amago_like, "Experimnet") and "Experiment" in dir(amago_like)
        assert amago_like.errors.ConfigError and "amago_like.nets" not in sys.modules
        assert amago_like.nets.cnn.NatureishCNN and amago_like.envs.attempts.KAttempts
        from amago_like import *
        assert Agent is amago_like.agent.Agent and load_config and register_agent
        """,
    ],
    ids=[
        "submodules",
        "bind",
        "submodule",
        "gin file",
        "finalize",
        "registry",
        "clash",
        "attributes",
    ],
)
def test_importing_the_package_is_enough(run, program):
    run(program)


def test_a_dreamer_policy_loads_with_nothing_else_imported(run, experiment):
    (trained := experiment(*METHODS["dreamer"], epochs=1)).learn()
    run(f"""
        from amago_like.policy import load_policy
        policy = load_policy({str(trained.folder.path)!r})
        assert policy.action_space.contains(policy.act(policy.observation_space.sample()))
    """)


def test_spawned_env_workers_get_the_bindings(run):
    run("""
        import gin, amago_like
        if __name__ == "__main__":
            gin.parse_config("Experiment.make_train_env = @PointGoal\\nPointGoal.pixels = True")
            options = {"parallel_actors": 1, "async_env_mp_context": "spawn", "verbose": False}
            with amago_like.Experiment(**options, val_interval=None) as run:
                run.start()
                assert list(run.train_envs.shape.observation_space) == ["image"]
    """)


@pytest.mark.extras
def test_any_module_may_be_imported_first_and_the_rest_is_then_found(run):
    """It forks for each, so that other packages are imported once."""
    run(f"""
        import functools, importlib, os, traceback
        import gin, einops, tqdm, safetensors.torch

        def check(first):
            importlib.import_module(f"amago_like.{{first}}")
            import amago_like
            for name in {DOCUMENTED}:
                gin.get_configurable(name)
            for name in {PACKAGES}:
                functools.reduce(getattr, name.split("."), amago_like)

        for first in {PACKAGES}:
            if not (child := os.fork()):
                try:
                    check(first)
                except Exception:
                    traceback.print_exc()
                    os._exit(1)
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0, first
    """)
