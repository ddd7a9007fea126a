"""From a rule's logs to a policy: `record`, `--against`, estimates without an env, `--collect`."""

import json

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import amago_like
from amago_like.cli import main
from amago_like.envs.oracle import make_oracle
from amago_like.errors import ConfigError, EnvError
from amago_like.loading import read_trajectories
from amago_like.loading.origin import Origin
from amago_like.methods.fitted_q.agent import POLICY_ACTION
from amago_like.methods.fitted_q.least_squares import Fit, solve
from amago_like.methods.fitted_q.verdict import why_unreliable
from amago_like.trajectory import Trajectory
from tests.probes import Counter, MaskedRecall, Noise
from tests.support import ACTION_SPACES, TINY, metric_rows, summary, two_ranks

HERE = "tests.test_logs_to_policy"
BRIEF = {"budget": "2 updates", "val_interval": None, "Evaluator.final_episodes": 1}
QUICK = {"Experiment.budget": "40 updates", "Experiment.batch_timesteps": 256}


class Invest(gym.Env):
    """Action 1 costs 1 now, and pays 3 two steps later if the price was high. Levels add luck."""

    observation_space = spaces.Dict(price=spaces.Box(0, 1, (1,)))
    action_space = spaces.Discrete(2)

    def observe(self):
        self.price = self.np_random.random()
        return {"price": np.float32([self.price])}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.luck, self.due, self.t = self.np_random.normal(0, 0.3), [0, 0], 0
        return self.observe(), {}

    def step(self, action):
        self.due.append(3 * action * (self.price > 0.5))
        self.t += 1
        return self.observe(), self.due.pop(0) - action + self.luck, False, self.t == 10, {}


class Walk(gym.Env):
    """Two steps, right or wrong. Only right twice pays, and then 1."""

    observation_space, action_space = spaces.Discrete(4), spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self.place = 0
        return 0, {}

    def step(self, action):
        start, is_right = self.place, bool(action[0] > 0)
        self.place = 3 if start else 2 - is_right
        return self.place, float(start == 1 and is_right), bool(start), False, {}


def never(seen):
    return 0


def when_high(seen):
    return int(seen["price"][0] > 0.5)


def when_very_high(seen):
    return int(seen["price"][0] > 0.8)


class Alternating:
    def reset(self):
        self.count = 0

    def act(self, seen):
        self.count += 1
        return self.count % 3


def episodes_in(folder):
    return [
        one for path in sorted(folder.rglob("*.safetensors")) for one in read_trajectories(path)
    ]


@pytest.fixture(scope="module")
def noisy(tmp_path_factory):
    return amago_like.record(
        never, tmp_path_factory.mktemp("noisy"), Invest, episodes=300, noise=0.6
    )


def test_record_writes_whole_episodes_and_gives_each_its_own_copy_of_a_rule(tmp_path, capsys):
    flags = ["--env", "tests.probes:Counter", "--episodes", "30", "--out", str(tmp_path / "logs")]
    assert main(["record", f"{HERE}:Alternating", *flags, "--action-labels", "a", "b"]) == 2
    assert main(["record", f"{HERE}:Alternating", *flags, "--action-labels", "a", "b", "c"]) == 0
    assert Origin.of(tmp_path / "logs").labels.action_labels == ["a", "b", "c"]
    episodes = episodes_in(tmp_path / "logs")
    assert len(episodes) == 30 and {len(one) for one in episodes} == {3, 5, 8}
    for one in episodes:
        assert one.actions.argmax(1).tolist() == [(t + 1) % 3 for t in range(len(one))]
        assert one.rews[:, 0].tolist() == list(range(1, len(one) + 1)) and one.terminated
    mean = np.mean([one.rews.sum() for one in episodes])
    assert f"Mean return: {mean:.4g}" in capsys.readouterr().out
    assert main(["record", "random", *flags]) == 2
    assert "not empty" in capsys.readouterr().err


class Dice:
    def __init__(self):
        self.rng = np.random.default_rng()

    def act(self, seen):
        return self.rng.random(1) > 0.5


def test_copies_of_a_rule_draw_their_own_random_numbers(tmp_path):
    logs = amago_like.record(Dice, tmp_path, Invest, episodes=24)
    assert len({one.actions.tobytes() for one in episodes_in(logs)}) > 16


def test_noise_is_the_share_of_random_actions_and_levels_are_not_the_evaluations(noisy):
    episodes = episodes_in(noisy)
    assert np.mean([one.actions[:, 1] for one in episodes]) == pytest.approx(0.3, abs=0.03)
    firsts = {float(one.obs["price"][0, 0]) for one in episodes}
    levels = {float(Invest().reset(seed=level)[0]["price"][0]) for level in range(300)}
    assert len(firsts) == 300 and not firsts & levels


@pytest.mark.parametrize("name", ACTION_SPACES)
def test_any_action_space_is_recorded_learned_and_estimated(tmp_path, name):
    kwargs = {"action_space": ACTION_SPACES[name]}
    logs = amago_like.record("random", tmp_path / "logs", Noise, env_kwargs=kwargs, episodes=12)
    run = amago_like.train(data=logs, run_dir=tmp_path / "run", settings={"budget": "2 updates"})
    for policy in (run, "random"):
        found = amago_like.evaluate(policy, data=logs, settings={"budget": "2 updates"})
        assert found["episodes"] == 12 and np.isfinite(found["score"])


def test_a_rule_sees_the_envs_own_observation_and_random_play_keeps_to_masks(tmp_path):
    seen = []
    taxi = max(name for name in gym.registry if name.startswith("Taxi-"))
    logs = amago_like.record(lambda state: seen.append(state) or 0, tmp_path, taxi, episodes=2)
    amago_like.evaluate(lambda state: seen.append(state) or 0, data=logs, settings=QUICK)
    assert len(seen) > 800 and all(isinstance(one, np.integer) for one in seen)
    masked = amago_like.evaluate("random", MaskedRecall, env_kwargs={"in_observation": True})
    assert 0.3 < masked["score"] < 0.7


def test_against_pairs_the_levels(capsys):
    flags = ["--env", f"{HERE}:Invest", "--against", f"{HERE}:never", "--episodes", "50", "--json"]
    assert main(["evaluate", f"{HERE}:when_high", *flags]) == 0
    result = json.loads(capsys.readouterr().out)
    differences = []
    for level in range(50):
        env, high = Invest(), []
        seen, _ = env.reset(seed=level)
        for _ in range(10):
            high.append(when_high(seen))
            seen = env.step(0)[0]
        differences.append(3 * sum(high[:8]) - sum(high))
    margin = 2.009575 * np.std(differences, ddof=1) / 50**0.5
    assert result["difference"] == pytest.approx(np.mean(differences), abs=1e-4)
    assert np.diff(result["difference_interval"]) == pytest.approx(2 * margin, abs=1e-4)
    assert result["score"] - result["against"]["score"] == pytest.approx(result["difference"])


def test_a_run_lends_its_env_and_settings_to_the_other_policy(tmp_path):
    settings = {"Counter.lengths": (4,), "epochs": 1}
    run = amago_like.train(Counter, config=TINY, run_dir=tmp_path, settings=settings)
    for result in (run.evaluate(against="random"), amago_like.evaluate(never, against=run)):
        assert result["score"] == result["against"]["score"] == 10
        assert result["difference_interval"] == (0, 0)


def test_mistakes_are_named(noisy, tmp_path):
    with pytest.raises(ConfigError, match="Cannot find the policy 'tests.probes:nothing'"):
        amago_like.evaluate("tests.probes:nothing", Invest)
    with pytest.raises(ConfigError, match="names no env"):
        amago_like.evaluate(never)
    with pytest.raises(EnvError, match="gave 5, which is not in Discrete"):
        amago_like.evaluate(lambda seen: 5, Invest)
    with pytest.raises(ConfigError, match="--against cannot go with --data"):
        amago_like.evaluate(never, data=noisy, against=never)
    with pytest.raises(ConfigError, match="Some episodes did not end"):
        amago_like.record(never, tmp_path / "c", Invest, bind="Evaluator.max_episode_steps = 5")
    with pytest.raises(ConfigError, match="cannot go with --actors"):
        amago_like.train(Invest, data=noisy, collect=True, actors=1)
    with pytest.raises(ConfigError, match="--collect goes with --data"):
        amago_like.train(Invest, collect=True, run_dir=tmp_path / "a")
    with pytest.raises(ConfigError, match="No env is set"):
        amago_like.train(data=noisy, collect=True, run_dir=tmp_path / "b")


def test_daggers_expert_may_be_named():
    assert make_oracle(f"{HERE}:when_high", Invest()).act({"price": [0.7]}) == 1


def test_least_squares_by_hand():
    """Two steps, each with two actions. The log has every pair, and the policy takes 1 twice."""
    pairs = [(0, 0), (0, 1), (1, 0), (1, 1)]
    table = np.eye(6, dtype=np.float32) * 100  # first action; then the state it led to, and action
    of_logged = table[[index for a, b in pairs for index in (a, 2 + 2 * a + b)]]
    of_policy = table[[index for a, _ in pairs for index in (1, 3 + 2 * a)]]
    rewards = np.float32([[-a, 5 * a * b] for a, b in pairs]).ravel()
    gains, weights = solve(of_logged, of_policy, rewards, np.full(4, 2), 1.0, 0.5)
    assert gains + rewards.reshape(4, 2).sum(1) == pytest.approx(4, abs=1e-3)
    assert weights == pytest.approx([0, 0, 0, 0, 2, 0, 2, 4], abs=1e-3)


@pytest.mark.extras
@pytest.mark.probe
def test_an_estimate_sees_delayed_effects(tmp_path, probe_seed):
    logs = amago_like.record(never, tmp_path, Invest, episodes=2000, noise=0.6)
    found = amago_like.evaluate(when_high, data=logs, settings={"seed": probe_seed})
    luck = found["logged_score"] - 0.6  # the logs invest in 30% of the steps
    assert found["reliable"] and found["interval"][0] < 7 + luck < found["interval"][1]
    assert found["score"] == pytest.approx(7 + luck, abs=1.5)
    everywhere, most, *_ = found["departures"]
    assert everywhere["share"] == pytest.approx(0.5, abs=0.03)
    assert most["where"].startswith("price is 0.") and (most["logged"], most["policy"]) == (
        "0",
        "1",
    )


@pytest.mark.extras
def test_a_log_with_no_chance_in_it_tells_only_of_its_own_rule(tmp_path, capsys):
    logs = amago_like.record(when_high, tmp_path / "logs", Invest, episodes=100)
    own = amago_like.evaluate(when_high, data=logs, settings=QUICK)
    assert own["reliable"] and own["score"] == pytest.approx(own["logged_score"], abs=1e-3)
    for other in (when_very_high, "random", lambda seen: int(seen["price"][0] > 0.52)):
        assert not amago_like.evaluate(other, data=logs, settings=QUICK)["reliable"]
    binds = [f"--bind={key} = {value!r}" for key, value in QUICK.items()]
    assert main(["evaluate", f"{HERE}:never", "--data", str(logs), *binds]) == 0
    said = capsys.readouterr().out
    assert said.startswith("The log cannot tell") and "interval" not in said


@pytest.mark.extras
def test_an_import_gives_a_rule_its_columns_and_does_not_cover_amounts_beyond_it(tmp_path):
    rng = np.random.default_rng(0)
    rows = [f"{step // 5},{rng.random()},{(a := rng.random())},{a}" for step in range(500)]
    (tmp_path / "log.csv").write_text("\n".join(["day,price,order,profit", *rows]))
    command = ["import", str(tmp_path / "log.csv"), "--out", str(tmp_path / "data")]
    columns = ["--observations=price", "--actions=order", "--reward=profit", "--episode=day"]
    assert main([*command, *columns]) == 0
    within = amago_like.evaluate(lambda seen: [0.7 + 0 * seen["price"][0]], data=tmp_path / "data")
    assert within["reliable"] and within["score"] == pytest.approx(3.5, abs=0.2)
    beyond = amago_like.evaluate(lambda seen: [2.0], data=tmp_path / "data", settings=QUICK)
    assert not beyond["reliable"] and "beyond the range" in beyond["reason"]

    settings = {"budget": "2 updates", "held_out_share": 0}
    run = amago_like.train(data=tmp_path / "data", run_dir=tmp_path / "run", settings=settings)
    wider = {"observation_space": Invest.observation_space, "action_space": spaces.Box(0, 9, (1,))}
    with pytest.raises(ConfigError, match="learned the spaces of its logs"):
        amago_like.train(Noise, env_kwargs=wider, run_dir=run.path, resume=True, collect=True)


@pytest.mark.extras
def test_a_rule_needs_the_order_of_a_logs_words_and_may_return_them(tmp_path):
    rows = [f"{step // 5},{step % 7},wait,1" for step in range(59)] + ["11,0,invest,0"]
    (tmp_path / "log.csv").write_text("\n".join(["day,price,order,profit", *rows]))
    command = ["import", str(tmp_path / "log.csv"), "--observations=price", "--actions=order"]
    command += ["--reward=profit", "--episode=day", "--ending=terminated"]
    assert main([*command, f"--out={tmp_path}/guessed"]) == 0
    with pytest.raises(ConfigError, match="--action-labels invest wait"):
        amago_like.evaluate(never, data=tmp_path / "guessed")
    assert main([*command, f"--out={tmp_path}/given", "--action-labels", "wait", "invest"]) == 0
    found = amago_like.evaluate(lambda _: "wait", data=tmp_path / "given", settings=QUICK)
    assert found["departures"][0]["share"] == pytest.approx(1 / 60)


@pytest.mark.parametrize(
    ("shared", "own", "trusted"), [(2, 1, True), (1, 2, False), (0, 0.3, True)]
)
def test_critics_must_agree_on_where_a_departing_policy_goes(shared, own, trusted):
    """Their weights correlate by 0.8 or 0.2, or else all stay near those of the log itself."""
    rng, stays = np.random.default_rng(0), {POLICY_ACTION: np.zeros((51, 1), np.float32)}
    episodes = [Trajectory(stays, rng.uniform(-1, 1, (51, 2)).astype("f")) for _ in range(20)]
    weights = 1 + shared * rng.normal(size=1000) + own * rng.normal(size=(4, 1000))
    logits, actions, held_out = rng.normal(size=(1000, 2)), np.zeros((1000, 1)), np.ones(1000, bool)
    fits = [Fit(np.zeros(20), 0.0, one, logits, actions, held_out) for one in weights]
    reason = why_unreliable(episodes, fits, 0.0, (-0.1, 0.1))
    assert reason is None if trusted else "in doubt which situations" in reason


def test_a_run_on_logs_keeps_to_them_whatever_weights_it_starts_from(noisy, tmp_path):
    online = amago_like.train(Invest, run_dir=tmp_path / "online", settings=BRIEF)
    flags = {"data": noisy, "init_from": online.path, "run_dir": tmp_path / "offline"}
    assert amago_like.train(Invest, settings=BRIEF, **flags).policy().agent.support.strength == 1


@pytest.mark.extras
def test_training_without_an_env_holds_episodes_out_and_ends_with_an_estimate(noisy, tmp_path):
    run = amago_like.train(
        data=noisy, run_dir=tmp_path / "run", seed=0, settings={"budget": "30 updates"}
    )
    kept, held_out = (episodes_in(run.path / "buffer" / name) for name in ("protected", "held_out"))
    assert (len(kept), len(held_out)) == (240, 60)
    assert len({one.rl2s.tobytes() for one in kept + held_out}) == 300
    places = {one.rl2s.tobytes(): place for place, one in enumerate(episodes_in(noisy))}
    assert len({places[one.rl2s.tobytes()] % 5 for one in held_out}) == 5
    estimate = run.summary["estimate"]
    assert estimate["logged_score"] == pytest.approx(np.mean([one.rews.sum() for one in held_out]))
    assert estimate["reliable"] and run.score == estimate["score"]
    assert "Departures from the log" in run.report().read_text()
    further = amago_like.train(Invest, data=run.path, run_dir=tmp_path / "next", settings=BRIEF)
    assert len(episodes_in(further.path / "buffer" / "protected")) == 300

    amago_like.train(
        Invest, run_dir=run.path, resume=True, collect=True, settings={"budget": "70 updates"}
    )
    assert len(episodes_in(run.path / "buffer" / "protected")) == 300
    assert run.summary["total_frames"] and "estimate" not in run.summary


@pytest.mark.extras
def test_two_ranks_end_with_an_estimate(noisy, launch, tmp_path):
    flags = ["--data", noisy, "--run-dir", tmp_path / "run", "--bind=Experiment.epochs = 1"]
    for child in [launch("-m", "amago_like", "train", *flags, **rank) for rank in two_ranks()]:
        child.finish()
    assert summary(tmp_path / "run")["estimate"]["episodes"] == 60


def test_collect_learns_from_the_logs_first_and_then_lets_go_of_them(noisy, tmp_path):
    settings = {"train_batches_per_epoch": 1, "epochs": 66, "val_interval": None}
    run = amago_like.train(Invest, data=noisy, collect=True, run_dir=tmp_path, settings=settings)
    first, _ = metric_rows(run.path, "train-steps/Exploration")
    assert first["gradient_steps"] == 64 and first["train-steps/Exploration"] < 0.05
    assert run.policy().agent.support.strength == pytest.approx(0.998)


@pytest.mark.extras
@pytest.mark.probe
@pytest.mark.parametrize("noise", [0.5, 0.0])
def test_offline_learning_improves_on_noisy_logs_and_keeps_to_narrow_ones(
    tmp_path, probe_seed, noise
):
    logs = amago_like.record(when_very_high, tmp_path / "logs", Invest, episodes=2000, noise=noise)
    settings = {"budget": "1000 updates", "batch_timesteps": 200, "val_interval": None}
    run = amago_like.train(
        Invest, data=logs, seed=probe_seed, run_dir=tmp_path / "run", settings=settings
    )
    gain = run.evaluate(200, against=when_very_high)["difference"]
    assert gain > 2.5 if noise else abs(gain) < 0.5  # the best policy gains 5.2


@pytest.mark.extras
@pytest.mark.probe
@pytest.mark.parametrize("keep_to_logs", [2, 1000])
def test_offline_learning_joins_good_steps_of_poor_episodes(tmp_path, probe_seed, keep_to_logs):
    """The logs lean to the wrong side at both steps, so a clone is never paid."""
    rng = np.random.default_rng(0)
    logs = amago_like.record(
        lambda _: [rng.normal(-0.08, 0.3)], tmp_path / "logs", Walk, episodes=500
    )
    settings = {"budget": "1200 updates", "batch_timesteps": 100, "val_interval": None}
    settings |= {"Agent.keep_to_logs": keep_to_logs, "sample_actions_val": False}
    run = amago_like.train(
        Walk, data=logs, seed=probe_seed, run_dir=tmp_path / "run", settings=settings
    )
    assert run.score == (keep_to_logs == 2)
