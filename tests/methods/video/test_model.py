import numpy as np
import pytest
import torch

from amago_like import load_policy
from amago_like.errors import AmagoWarning, ConfigError
from amago_like.methods.video import CEM, MPC, DinoEncoder, FramePredictor, GradientDescent
from amago_like.methods.video.clip_data import as_batch
from tests.probes import Slider
from tests.support import metric_rows, same_weights

LEARN = (
    *("RecordedClips.episodes = 60", "VideoWorldModel.num_hist = 1", "MPC.execute = 1"),
    *("MPC.frames = 'all'", "CEM.samples = 24", "CEM.elites = 4", "CEM.iterations = 2"),
    *("Evaluator.final_episodes = 10", "Slider.lengths = (6,)", "recording/Slider.lengths = (12,)"),
)
QUICK = {"train_batches_per_epoch": 100, "batch_size": 24, "learning_rate": 8e-3, "epochs": 2}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("patches", [4, 30])  # few tokens and many take different kernels
def test_a_frame_sees_its_own_action_and_the_past_but_not_the_future(patches):
    predictor = FramePredictor(3, patches, 5, 2, d_model=16, residual=False)
    features, actions = torch.randn(1, 3, patches, 5), torch.randn(1, 3, 2)
    before = predictor(features, actions)
    other_frame, other_action = features.clone(), actions.clone()
    other_frame[0, 1, -1] += 1
    other_action[0, 1] += 1
    for after in (predictor(other_frame, actions), predictor(features, other_action)):
        moved = (after - before).abs().amax(-1)[0] > 1e-6
        assert not moved[0].any() and moved[1:].all()


def test_a_rollout_slides_its_window_and_takes_the_given_actions():
    predictor = FramePredictor(2, 4, 5, 2, d_model=16, residual=False)
    first, actions = torch.randn(1, 1, 4, 5), torch.randn(1, 3, 2)
    second = predictor(first, actions[:, :1])
    third = predictor(torch.cat([first, second], 1), actions[:, :2])[:, 1:]
    fourth = predictor(torch.cat([second, third], 1), actions[:, 1:])[:, 1:]
    wanted = torch.cat([second, third, fourth], 1)
    torch.testing.assert_close(predictor.rollout(first, actions), wanted)
    torch.testing.assert_close(predictor.rollout(wanted[:, :2], actions[:, 1:]), fourth)


def test_it_starts_by_copying_and_the_decoder_never_trains_the_predictor(video):
    agent = video("VideoWorldModel.decoder = True").policy
    steps = torch.tensor([0.0, 1, 4]).view(1, 3, 1, 1) * agent.feature_std + agent.feature_mean
    pictures = torch.zeros(1, 3, 8, 8, 3, dtype=torch.uint8)
    loss = agent(as_batch({"features": steps, "pictures": pictures}, np.zeros((1, 2, 1))), True)
    info = agent.update_info
    assert info["Prediction Loss"].item() == info["Copy Loss"].item() == pytest.approx(5, rel=1e-4)
    assert loss == info["Prediction Loss"] + info["Decoder Loss"]
    info["Decoder Loss"].backward()
    assert all(parameter.grad is None for parameter in agent.predictor.parameters())


@pytest.mark.parametrize(
    "search",
    [
        CEM(100, 10, 20, 0.01),
        CEM(100, 10, 20, 0.01, 0.5, keep_best=True),
        GradientDescent(100, 0.1),
    ],
)
def test_a_search_finds_the_least_cost_and_never_leaves_the_bounds(search):
    low, high, target = torch.tensor([-1.0, -1]), torch.tensor([1.0, 0.5]), torch.tensor([0.3, 2])

    def cost(plans):
        assert (plans >= low).all() and (plans <= high).all()
        return (plans - target).square().sum((1, 2))

    with torch.inference_mode():
        found = search(cost, torch.zeros(2, 2), low, high)
    torch.testing.assert_close(found, torch.tensor([[0.3, 0.5]] * 2), atol=0.05, rtol=0)


@pytest.mark.parametrize(("frames", "cost"), [("last", 4), ("all", 2.5), ("doubling", 3)])
def test_the_cost_by_hand(frames, cost):
    predicted = torch.tensor([1.0, 2]).view(1, 2, 1, 1).expand(1, 2, 3, 5)
    assert MPC(frames=frames).cost(predicted, torch.zeros(3, 5)).item() == pytest.approx(cost)


def test_the_nearest_frame_counts_and_sooner_is_better():
    predicted = torch.tensor([[3.0, 1, 2], [1, 3, 3]]).view(2, 3, 1, 1)
    costs = MPC(frames="nearest", impatience=0.5).cost(predicted, torch.zeros(1, 1))
    assert costs.tolist() == [1.5, 1]


def test_the_best_candidate_is_not_the_mean_of_two_ways():
    def cost(plans):
        return (plans.abs() - 1).square().sum((1, 2))

    bound = torch.tensor([3.0])
    found = [CEM(400, 100, 1, keep_best=b)(cost, torch.zeros(1, 1), -bound, bound) for b in (0, 1)]
    assert abs(found[0].item()) < 0.5 and abs(found[1].item()) == pytest.approx(1, abs=0.05)


def test_mpc_keeps_real_history_warm_starts_and_undoes_the_scaling(video):
    settings = ("VideoWorldModel.frame_skip = 2", "MPC.execute = 2", "MPC.max_rounds = 2")
    run = video(*settings, epochs=1, val_interval=None)
    run.learn()
    policy, starts, rollouts = load_policy(run.folder.path), [], []
    agent, plan = policy.agent, torch.linspace(-0.5, 0.5, 6)[:, None]
    agent.predictor.rollout = lambda *inputs: rollouts.append(inputs) or inputs[0]

    def search(cost, start, low, high):
        cost(plan[None])
        starts.append(start)
        return plan

    agent.planner.search = search
    frames = [Slider.picture(x) for x in range(10)]
    actions = [policy.act({"image": frame, "goal": frames[0]})[0] for frame in frames]
    mean, std = agent.action_scales[:2, 0].tolist()
    standardised = [*plan[:4, 0].tolist() * 2, 0, 0]
    assert actions == pytest.approx([2 * (mean + std * a) for a in standardised], abs=1e-5)
    assert not starts[0].any() and starts[1][:, 0].tolist() == pytest.approx([0.3, 0.5, 0, 0, 0, 0])
    seen, given = rollouts[1]
    wanted = agent._scaled(agent.encoder(torch.tensor(np.stack(frames[2:5:2]))))
    torch.testing.assert_close(seen[0], wanted)
    torch.testing.assert_close(given[0], torch.cat([plan[2:4], plan]).view(4, 2))


@pytest.mark.probe
def test_it_learns_a_model_and_reaches_goals_with_either_search(video):
    settings = ("VideoWorldModel.decoder = True", "Experiment.callbacks = [@PredictionVideos()]")
    run = video(*LEARN, *settings, **QUICK, log_interval=100)
    assert run.evaluator.final_score(run.evaluate_final()) <= 0.4
    history = run.learn()
    final = run.outcome["final_evaluation"]
    assert final["Skill"] > 0.8 and final["Action Reliance"] > 0.8 and run.outcome["score"] >= 0.9
    assert final["1-Step Error"] < final["4-Step Error"] < final["Copy Loss"]
    assert [row["val/Skill"] for row in history if "val/Skill" in row][0] == 0
    assert metric_rows(run.folder.path, "train-update/Learning Rate of decoder")
    assert (run.folder.path / history[-1]["video/prediction frames"]).read_bytes()[1:4] == b"PNG"
    run.policy.planner = MPC(lambda: GradientDescent(8, 0.4, 2), 3, 2, frames="all")
    assert run.evaluator.final_score(run.evaluate_final()) >= 0.9


@pytest.mark.probe
def test_actions_that_do_nothing_earn_no_skill_or_reliance(video):
    run = video(*LEARN, "Slider.steerable = False", **QUICK, log_interval=100)
    run.learn()
    final = run.outcome["final_evaluation"]
    assert final["Skill"] < 0.25 and abs(final["Action Reliance"]) < 0.15


def test_two_runs_of_n_updates_equal_one_of_2n(video):
    settings = ("VideoWorldModel.decoder = True", "FramePredictor.dropout = 0.1")
    options = {"budget": "14 updates", "epochs": 99, "lr_cosine_until": 14, "lr_warmup_steps": 2}
    options |= {"batches_per_update": 2, "optimizer_type": "muon", "val_interval": "5 updates"}
    whole = video(*settings, **options)
    whole.learn()
    for updates, reason in [(7, "steps_per_run"), (14, "budget")]:
        part = video(*settings, **options, run_name="parts", resume=True, steps_per_run=7)
        part.learn()
        assert (part.outcome["gradient_steps"], part.outcome["stopped_by"]) == (updates, reason)
    assert same_weights(whole.policy.state_dict(), part.policy.state_dict())
    assert whole.outcome["final_evaluation"]["Loss"] == part.outcome["final_evaluation"]["Loss"]


@pytest.mark.extras
def test_dino_features_are_the_patch_tokens_of_the_real_model(tmp_path):
    from transformers import AutoModel

    frames = torch.randint(256, (2, 56, 56, 3), dtype=torch.uint8)
    mean, std = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
    model = AutoModel.from_pretrained("facebook/dinov2-small")
    tokens = model(((frames / 255 - mean) / std).permute(0, 3, 1, 2)).last_hidden_state.detach()
    plain, pooled = DinoEncoder(side=56), DinoEncoder(side=56, pool=2)
    torch.testing.assert_close(plain(frames).float(), tokens[:, 1:], atol=0.02, rtol=2e-3)
    corner = tokens[:, [1, 2, 5, 6]].mean(1)
    torch.testing.assert_close(pooled(frames)[:, 0].float(), corner, atol=0.02, rtol=2e-3)
    model.layernorm.bias.data += 1
    model.save_pretrained(tmp_path)
    assert pooled.signature != plain.signature != DinoEncoder(str(tmp_path), 56).signature
    with pytest.raises(ConfigError, match="multiple of 14"):
        DinoEncoder(side=60)


@pytest.mark.parametrize("search", ["CEM", "GradientDescent"])
def test_it_plans_in_half_precision_from_batches_of_one_window(video, search):
    settings = (f"MPC.search_type = @{search}", "GradientDescent.iterations = 1")
    run = video(*settings, "Evaluator.metric = 'Sucess'", mixed_precision="bf16", batch_size=1)
    with pytest.warns(AmagoWarning, match="'Sucess', which the env does not log"):
        run.learn()
    assert run.outcome["score"] is not None and run.outcome["final_evaluation"]["Action Reliance"]


def test_an_average_starts_from_the_weights_that_the_data_set(video):
    run = video("VideoWorldModel.decoder = True", "Experiment.callbacks = [@EMA()]", epochs=1)
    run.learn()
    assert run.policy.decoder.background.mean() > 0.2
