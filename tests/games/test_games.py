"""PettingZoo envs: each seat's episodes, the other players, and the commands."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from pettingzoo.test import api_test, parallel_api_test
from PIL import Image

import amago_like
from amago_like.agent import Agent
from amago_like.cli import main
from amago_like.engine import EpisodeVideos
from amago_like.engine.games.players import NetworkPlayer
from amago_like.engine.games.self_play import rating_lead
from amago_like.engine.games.versions import PastVersions
from amago_like.envs.games import Seats, Turn, open_table
from amago_like.errors import ConfigError, EnvError
from amago_like.experiment import Experiment
from amago_like.loading import DiskTrajDataset
from amago_like.nets.traj_encoders import GRUTrajEncoder, TformerTrajEncoder
from amago_like.report.findings import findings
from amago_like.report.runs import read_run
from amago_like.runs.launch import TrainRequest, configure
from amago_like.runs.sizing import fit_auto_to_env
from amago_like.settings import gin_state
from tests.games.counter_games import (
    Doubles,
    Dropouts,
    Duel,
    Race,
    RockPaperScissors,
    Script,
    Shift,
    Uneven,
    highest,
    lowest,
)
from tests.methods.presets import METHODS
from tests.support import ROOT, TINY, metric_rows, same_weights, stored, summary, two_ranks

DUEL = "tests.games.counter_games:Duel"
# 48 updates an epoch, so that a version is stored at every third
VERSIONS = {"train_batches_per_epoch": 48, "log_interval": 1000, "val_interval": None}


def tiny(env, folder, settings=None, **flags):
    settings = {"verbose": False} | (settings or {})
    return amago_like.train(env, config=TINY, run_dir=folder, seed=0, settings=settings, **flags)


def by_seat(run):
    """The different (turns seen, rewards, terminated) of each seat's stored episodes."""
    run.collect_new_training_data()
    found = {}
    for one in stored(run.folder.path):
        seen = one.obs["observation"]
        assert set(seen[:, 0]) == set(one.obs["seat"]) and len(set(seen[:, 0])) == 1
        episode = tuple(seen[:, 1].tolist()), tuple(one.rews[:, 0].tolist()), one.terminated
        found.setdefault(int(seen[0, 0]), set()).add(episode)
    return found


@pytest.mark.filterwarnings("ignore")
def test_the_counter_games_follow_pettingzoos_api():
    for game in (Script(), Duel(), Doubles(), Uneven()):
        api_test(game, num_cycles=10)
    parallel_api_test(Dropouts(), num_cycles=10)


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_seat_is_paid_all_that_arrives_between_its_turns_until_it_leaves(experiment, mode):
    run = experiment(make_train_env=Script, env_mode=mode)
    assert by_seat(run) == {  # the order is abcaabcb
        0: {((0, 3, 4, 5), (201, 4, 5), True)},
        1: {((1, 5, 7, 8), (100 + 302, 106, 8), True)},  # with what came before its first turn
        2: {((2, 6, 7), (200 + 303, 7), False)},
    }
    for one in stored(run.folder.path):
        assert one.obs["observation"][1:, 2].tolist() == one.actions.argmax(1).tolist()


def test_a_seat_whose_game_ends_before_its_turn_still_gets_its_reward(experiment):
    run = experiment(make_train_env=Script, env_kwargs={"script": "aa"})
    assert by_seat(run)[1] == {((1, 1), (100,), True)}


@pytest.mark.parametrize("competitive", [False, True])
def test_agents_of_a_parallel_env_may_leave_at_different_times(experiment, competitive):
    run = experiment(f"Game.competitive = {competitive}", make_train_env=Dropouts)
    assert run.train_envs.num_envs == (4 if competitive else 6)  # or two games of three seats
    assert by_seat(run) == {
        seat: {(tuple(range(2 * seat + 2)), (seat + 1,) * (2 * seat + 1), True)}
        for seat in range(3)
    }


@pytest.mark.parametrize("encoder", [TformerTrajEncoder, GRUTrajEncoder])
def test_a_networks_memory_of_a_game_waits_while_it_moves_in_others(experiment, encoder):
    run = experiment(make_train_env=Dropouts, traj_encoder_type=encoder, max_seq_len=3)
    features = []
    run.policy.traj_encoder.register_forward_hook(lambda _, __, out: features.append(out[0]))

    def last_features(rows_of_each_step):
        player = NetworkPlayer(run.policy, run.train_envs.shape, ["0", "1", "2"], 2, lambda: False)
        moves = [0, 0]
        for rows in rows_of_each_step:
            seen = {row: np.float32([row, moves[row], 0]) for row in rows}
            player.act([Turn(row, 1, seen[row], 1.0, {}, not moves[row]) for row in rows])
            for row in rows:
                moves[row] += 1
        return features[-1]

    together = last_features([[0, 1]] * 7)
    apart = last_features([[0], [1], [1], [0, 1], [0], [0], [1], [1], [0], [1], [0], [0, 1]])
    torch.testing.assert_close(apart, together)
    assert not torch.allclose(last_features([[0, 1]] * 2), together)


def test_games_are_told_apart_by_their_returns():
    assert Seats(open_table(Duel), None).compete
    assert not Seats(open_table(Dropouts), None).compete
    assert Seats(open_table(Race), None).compete
    assert not Seats(open_table(lambda: Race(together=True)), None).compete


class OpenDuel(Duel):
    def observe(self, agent):
        return np.float32([agent == "right", self.named if self.turn else 0, 0])


class Dealt(OpenDuel):
    def reset(self, seed=None, options=None):
        self.begin()
        self.card = np.random.default_rng(seed).integers(3)

    def observe(self, agent):
        return super().observe(agent) + [0, 0, self.card]


@pytest.mark.parametrize(("game", "hides"), [(Duel, True), (Dealt, True), (OpenDuel, False)])
def test_self_play_samples_its_actions_where_a_game_hides_something(experiment, game, hides):
    run = experiment(make_train_env=game, sample_actions_val=None)
    assert run.evaluator.samples_actions == hides


@pytest.mark.parametrize(
    ("game", "flags", "gamma", "td_lambda", "temperature", "replay"),
    [
        (OpenDuel, {}, 0.99, 0.8, 0.2, 6000),
        (Duel, {}, 0.99, 0.8, 0.2, 1000),
        (Duel, {"opponent": "random"}, 0.99, 0.8, None, 20_000),
        (Shift, {}, 0.9, 0, None, 20_000),
        (Shift, {"settings": {"Agent.gamma": 0.5}}, 0.5, 0, None, 20_000),
        (Shift, {"env_kwargs": {"every": 3}}, 0.99, 0.8, None, 20_000),
        (Shift, {"opponent": "random"}, 0.99, 0.8, None, 20_000),
        (Dropouts, {}, 0.99, 0.8, None, 20_000),
    ],
)
def test_the_recipe_fits_the_kind_of_game(game, flags, gamma, td_lambda, temperature, replay):
    configure(TrainRequest(env=game, **flags))
    fit_auto_to_env(Experiment())
    agent = {"gamma": None, "td_lambda": 0.8, "soft_temperature": None} | gin_state.bound(Agent)
    assert (agent["gamma"] or 0.99, agent["td_lambda"]) == (gamma, td_lambda)
    assert agent["soft_temperature"] == temperature
    assert gin_state.bound(DiskTrajDataset).get("dset_max_size", 20_000) == replay


def test_a_fixed_opponent_is_played_from_each_seat_in_turn():
    outcomes = ("score", "wins", "draws", "losses")
    for ours, theirs, expected in [
        (highest, lowest, (1, 1, 0, 0)),
        (lowest, lowest, (0, 0, 1, 0)),
        (lambda seen: 2 * int(seen[0]), lambda seen: 1, (0, 0.5, 0, 0.5)),
    ]:
        result = amago_like.evaluate(ours, Duel, opponent=theirs, episodes=30)
        assert tuple(result[name] for name in outcomes) == expected
    result = amago_like.evaluate(highest, Duel, episodes=300, against=lowest)
    assert result["losses"] == 0 and 0.55 < result["wins"] < 0.78  # against random play
    assert 1.2 < result["difference"] < 1.45


@pytest.mark.parametrize("opponent", [None, lowest])
def test_a_seat_has_the_same_policy_for_its_partner(opponent):
    """Two random numbers sum to 4 once in 9 times, and never to more."""
    result = amago_like.evaluate(highest, Doubles, opponent=opponent, episodes=200)
    assert result["losses"] == 0 and result["wins"] > 0.8


class Paid(Doubles):
    def __init__(self, pay):
        self.pay = pay

    def move(self, mover, action):
        super().move(mover, action)
        if self.turn == 4:
            self.rewards = dict(zip(self.agents, self.pay(self.lead), strict=True))


def test_teams_are_found_by_their_names_or_their_returns():
    class Named(Paid):
        possible_agents = ["red_0", "red_1", "blue_0", "blue_1"]

    def teams(maker):
        return Seats(open_table(maker), None).teams

    assert teams(Doubles) == [["north", "south"], ["east", "west"]]
    assert teams(lambda: Named(lambda _: [0] * 4)) == [["red_0", "red_1"], ["blue_0", "blue_1"]]
    assert len(teams(lambda: Paid(lambda lead: np.eye(4)[lead % 2]))) == 4  # two never win


def test_the_user_may_name_the_teams():
    def play(teams):
        flags = {"opponent": lowest, "episodes": 8, "settings": {"Game.teams": teams}}
        return amago_like.evaluate(highest, Doubles, **flags)

    assert play([["north", "east"], ["south", "west"]])["draws"] == 1
    with pytest.raises(ConfigError, match="each seat once: north, east, south, west"):
        play([["north", "east"], ["south"]])


@pytest.mark.parametrize(("pay", "wins"), [([3, -1, -1, -1], 0.25), ([1, 1, -1, -1], 0.5)])
def test_equals_get_half_of_the_points_however_many_win(pay, wins):
    result = amago_like.evaluate("random", lambda: Paid(lambda _: pay), episodes=16)
    assert (result["wins"], result["draws"], result["losses"]) == (wins, 0, 1 - wins)
    assert result["metrics"]["Average Points in counter"] == pytest.approx(0.5)
    for seat, paid in zip(Paid.possible_agents, pay, strict=True):
        assert result["metrics"][f"Average Return as {seat} in counter"] == paid


def test_unrelated_returns_are_not_taken_for_a_contest():
    class Apart(Race):
        def move(self, mover, action):
            super().move(mover, action)
            self.rewards = dict(zip(self.agents, rng.normal(size=2), strict=True))

    rng = np.random.default_rng(0)
    assert sum(Seats(open_table(Apart), None).compete for _ in range(20)) <= 1


def test_a_seat_keeps_what_it_is_paid_as_it_joins(experiment):
    class Late(Dropouts):
        def reset(self, seed=None, options=None):
            self.agents, self.turn = [0], 0
            return self.observe(), {0: {}}

        def step(self, actions):
            self.agents = self.agents if self.turn else list(self.possible_agents)
            return super().step(dict.fromkeys(self.agents))

    assert by_seat(experiment(make_train_env=Late))[1] == {((1, 2, 3), (2 + 2, 2), True)}


def test_a_video_shows_every_move_of_one_game(experiment):
    run = experiment(make_train_env=Script, env_kwargs={"script": "abcbcba"})
    frames = EpisodeVideos().film(run, training=False).frames
    assert frames[:, 0, 0, 0].tolist() == list(range(8))


@pytest.mark.extras
def test_a_game_that_prepares_to_draw_as_it_is_built_is_filmed(tmp_path):
    env, video = "pettingzoo.classic.rps_v2:env", tmp_path / "game.gif"
    amago_like.evaluate("random", env, env_kwargs={"max_cycles": 2}, episodes=2, video=video)
    assert 2 < Image.open(video).n_frames <= 5


def test_seats_with_other_spaces_need_a_policy_of_their_own(tmp_path):
    with pytest.raises(ConfigError, match="different spaces.*--seats left --opponent random"):
        tiny(Uneven, tmp_path / "all")
    with pytest.raises(ConfigError, match="Nobody plays right. Give --opponent"):
        tiny(Uneven, tmp_path / "alone", seats=["left"])
    with pytest.raises(ConfigError, match="no seat 'middle'. It has left, right"):
        tiny(Uneven, tmp_path / "wrong", seats=["middle"])
    with pytest.raises(ConfigError, match="need a PettingZoo env"):
        tiny("CartPole-v1", tmp_path / "pole", opponent="random")
    left = tiny(Uneven, tmp_path / "left", seats=["left"], opponent=lowest)
    assert left.summary["final_evaluation"]["Average Loss in counter"] == 0
    right = tiny(Uneven, tmp_path / "right", seats=["right"], opponent=left)
    assert right.policy().act([1, 0, 0]) in (0, 1)
    exported = right.export(tmp_path / "export")
    assert amago_like.evaluate(exported, Uneven, opponent=highest, episodes=8)["losses"] == 1
    with pytest.raises(ConfigError, match="not trained to play left"):
        right.evaluate(opponent=right)
    with pytest.raises(ConfigError, match=r"plays \['left'\], and not \['right'\]"):
        right.evaluate(against=left)
    paired = amago_like.evaluate(exported, Uneven, opponent=highest, against="random", episodes=8)
    assert paired["against"]["score"] == -1
    assert amago_like.evaluate(highest, Uneven, seats=["left"], opponent="random")["wins"] == 1


def test_an_opponent_that_a_run_cannot_name_is_asked_for_again(tmp_path):
    run = tiny(DUEL, tmp_path, {"epochs": 1}, opponent=lambda seen: 2)
    assert run.evaluate(20)["wins"] == 0
    with pytest.raises(ConfigError, match="could not record its opponent"):
        amago_like.Run(run.path).evaluate(20)


@pytest.mark.parametrize("name", ["stranger:move", "stranger:", "stranger:move\n", "stranger.move"])
def test_someone_elses_run_does_not_import_its_opponent(tmp_path, monkeypatch, name):
    run = tiny(DUEL, tmp_path / "run", {"epochs": 0})
    (tmp_path / "stranger.py").write_text("raise AssertionError('it was imported')")
    monkeypatch.syspath_prepend(tmp_path)
    with open(run.path / "ckpts" / "settings.gin", "a") as settings:
        settings.write(f"\nGame.opponent = {name!r}\n")
    with pytest.raises(ConfigError, match="stranger"):
        amago_like.evaluate(run.path, DUEL)


def test_a_seat_that_is_not_dealt_in_is_passed_over():
    class Short(Duel):
        possible_agents = ["left", "right", "absent", "missing"]

        def reset(self, seed=None, options=None):
            self.begin(["left", "right"])

    assert amago_like.evaluate(highest, Short, opponent=lowest, episodes=16)["wins"] == 1


def test_a_game_is_never_scored_against_its_training_opponents(experiment):
    run = experiment(make_train_env=Duel, val_in_train_envs=True)
    assert "Average Win in counter" in run.evaluate_val()


def test_a_policy_is_told_its_seat(tmp_path, capsys):
    run = tiny(Script, tmp_path / "run")
    policy = amago_like.load_policy(run.export(tmp_path / "export"))
    assert policy.seats == ["a", "b", "c"]
    assert policy.act(np.zeros(3), action_mask=[0, 1, 0], seat="b") == 1
    with pytest.raises(EnvError, match="remembers one seat"):
        policy.act(np.zeros(3), action_mask=[0, 1, 0], seat="a")
    with pytest.raises(EnvError, match="Pass it seat=, one of"):
        policy.act(np.zeros(3), action_mask=[0, 1, 0])
    flags = ["--opponent", str(run.path), "--episodes", "6", "--json"]
    assert main(["evaluate", str(run.path), *flags, "--video", str(tmp_path / "game.gif")]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["score"] == pytest.approx((210 + 516 + 510) / 3)
    assert result["losses"] == pytest.approx(2 / 3) and (tmp_path / "game.gif").exists()


def test_a_slow_game_is_not_told_to_use_workers(tmp_path):
    run = tiny(DUEL, tmp_path, {"epochs": 1})
    slow = run.summary | {"seconds": 100, "seconds_by_activity": {"env": 90}}
    (tmp_path / "summary.json").write_text(json.dumps(slow))
    (said,) = [one for one in findings(read_run(tmp_path, "run")) if "bottleneck" in one]
    assert "more cores" in said


def test_the_pool_stays_bounded_and_spread_over_the_run(tmp_path):
    versions = PastVersions(tmp_path, 4)
    for version in range(10, 410, 10):
        pool = versions.as_of(version)
        for dropped in set(versions.stored()) - set(pool):
            versions.path_of(dropped).unlink()
        versions.path_of(version).touch()
        assert versions.as_of(version - 1) == pool and len(versions.stored()) <= 5
    assert versions.as_of(400)[-1] == 400 and np.diff([0, *versions.as_of(400)]).max() <= 200


def test_ratings_by_hand():
    assert rating_lead(0.5, 64) == 0
    assert rating_lead(1.0, 4) == pytest.approx(400 * np.log10(9))
    assert rating_lead(0.0, 4) == pytest.approx(-400 * np.log10(9))


def test_versions_are_rated_by_their_sampled_play(tmp_path):
    """An untrained policy samples as random play does. Its greedy move never wins, for -280."""
    frozen = {"learning_rate": 1e-9, "Actor.zero_output": True, "sample_actions_val": False}
    run = tiny(OpenDuel, tmp_path, VERSIONS | frozen | {"epochs": 3, "Agent.offline_coeff": 0})
    (row,) = metric_rows(run.path, "self-play/Rating")
    assert abs(row["self-play/Rating"]) < 120
    assert not run.summary["sampled_actions"]


def test_self_play_meets_its_past_versions_and_resumes_with_them(tmp_path):
    run = tiny(DUEL, tmp_path / "run", VERSIONS | {"epochs": 4})
    versions = PastVersions(run.path / "ckpts" / "past_versions", 16)
    assert versions.stored() == [144] and len(metric_rows(run.path, "self-play/Rating")) == 1
    shutil.copy(versions.path_of(144), versions.path_of(200))  # as if from before a kill
    amago_like.train(run_dir=run.path, resume=True, settings={"epochs": 6})
    assert versions.stored() == [144, 288]
    assert 'id="self-play"' in run.report().read_text()

    versions.path_of(144).write_bytes(b"damaged")
    versions.path_of(288).write_bytes(b"damaged")
    with pytest.raises(ConfigError, match="version_"):
        amago_like.train(run_dir=run.path, resume=True, settings={"epochs": 7})


@pytest.mark.extras
def test_a_seed_repeats_a_game_with_or_without_a_second_core(tmp_path, monkeypatch):
    settings = VERSIONS | {"epochs": 5, "Speedups.second_core": True}
    policies = []
    for spare in (True, False):
        target = "amago_like.engine.acting.second_core.has_spare_core"
        monkeypatch.setattr(target, lambda spare=spare: spare)
        policies.append(tiny(DUEL, tmp_path / str(spare), settings).policy().agent)
    assert same_weights(*(agent.state_dict() for agent in policies))


@pytest.mark.parametrize(("game", "mean"), [(Script, 412), (Dropouts, 22 / 3)])
def test_ppo_trains_in_a_game(experiment, game, mean):
    run = experiment(
        *METHODS["ppo"], "Evaluator.final_episodes = 12", make_train_env=game, epochs=2
    )
    run.learn()
    assert run.progress.updates and run.outcome["score"] == pytest.approx(mean)


@pytest.mark.extras
@pytest.mark.parametrize("how", ["actors", "ranks"])
def test_several_processes_play_themselves(launch, tmp_path, how):
    binds = [f"--bind=Experiment.{k} = {v}" for k, v in (VERSIONS | {"epochs": 7}).items()]
    flags = ["--config", TINY, "--env", DUEL, "--run-dir", tmp_path / "run", *binds]
    flags += ["--actors", 1] if how == "actors" else []
    ranks = two_ranks() if how == "ranks" else [{}]
    for child in [launch("-m", "amago_like", "train", *flags, **rank) for rank in ranks]:
        child.finish()
    assert len(metric_rows(tmp_path / "run", "self-play/Rating")) == 2
    assert summary(tmp_path / "run")["episodes"] == 8


@pytest.mark.extras
def test_onnx_takes_the_seat_and_knows_the_names(tmp_path):
    import onnxruntime

    run = tiny(Script, tmp_path / "run", {"sample_actions_val": False})
    session = onnxruntime.InferenceSession(run.export(tmp_path / "onnx", "onnx") / "policy.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["seats"]) == ["a", "b", "c"]
    seen, mask = np.float32([1, 1, 0]), np.int8([1, 0, 1])
    inputs = {"observation": seen, "action_mask": mask, "seat": np.array(1)}
    state = np.zeros(session.get_inputs()[-1].shape, np.float32)
    action, _ = session.run(None, inputs | {"reward": np.array(0, "f"), "state": state})
    assert action == run.policy().act(seen, action_mask=mask, seat="b")


@pytest.mark.extras
@pytest.mark.probe
@pytest.mark.parametrize("plays_itself", [True, False])
def test_self_play_finds_a_mix_that_is_hard_to_exploit(tmp_path, probe_seed, plays_itself):
    """Against random play alone, it learns rock, which paper beats."""
    settings = {"budget": "800 updates", "verbose": False, "batch_timesteps": 128}
    run = amago_like.train(
        RockPaperScissors,
        opponent=None if plays_itself else "random",
        seed=probe_seed,
        run_dir=tmp_path,
        settings=settings,
    )
    actions = run.policy(num_envs=1000).act(np.zeros((1000, 3)), seat=["left"] * 1000)
    best_response = (RockPaperScissors.beats @ np.bincount(actions, minlength=3) / 1000).max()
    assert best_response < 0.4 if plays_itself else best_response > 0.7


@pytest.mark.extras
def test_a_person_plays_the_example(tmp_path):
    run = tiny("pettingzoo.classic.tictactoe_v3:env", tmp_path / "run", {"epochs": 1})
    command = [sys.executable, ROOT / "examples/play_tictactoe.py", run.path, "--second"]
    typed = "\n".join(["x", *"123456789"])
    done = subprocess.run(command, input=typed, text=True, capture_output=True, check=True)
    assert "Choose one of" in done.stdout
    assert done.stdout.endswith(("You win.\n", "You lose.\n", "It is a draw.\n"))
