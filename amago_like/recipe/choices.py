"""The rules of the recipe `auto`, from what the probe found to settings and their reasons."""

import functools
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import gin
import torch

from amago_like.agent.filters import relative_filter
from amago_like.experiment import Experiment
from amago_like.nets.traj_encoders import IdentityTrajEncoder
from amago_like.recipe.probe import Findings, probe
from amago_like.settings import gin_state
from amago_like.settings.config_files import is_users

__all__: list[str] = []

_SHORT_CONTEXT, _LONG_CONTEXT, _LONGEST_CONTEXT = 32, 256, 2048
_BRIEF_EPISODE = 128  # steps: a batch still holds several whole ones
_MOST_NUMBERS_IN_A_WINDOW = 1 << 21
_FEWEST_ACTIONS_TO_REMEMBER, _MOST_ACTIONS_TO_REMEMBER = 8, 1024
_LARGE_STEP, _MOST_BYTES_IN_A_BATCH, _MOST_BYTES_BEING_RECORDED = 128 << 10, 64 << 20, 256 << 20
_BYTES_FOR_AN_ACTION = 32  # of its values and probabilities, at each timestep of a batch
_OF_THE_ACTORS_LOSS = ("entropy_coeff", "online_coeff", "offline_coeff", "fbc_filter_func")
_SLOW_FRAME, _UPDATE_SECONDS = 1e-3, 0.01
_TIMESTEPS_FOR_A_MULTIPROCESSOR = 32
_WIDTHS = (
    *("FFTstepEncoder.d_hidden", "FFTstepEncoder.d_output", "TformerTrajEncoder.d_model"),
    *("Actor.d_hidden", "NCritics.d_hidden"),
)


class Choice(NamedTuple):
    reason: str
    settings: dict[str, object]


def choose(plan: Experiment) -> list[Choice]:
    """Those that follow from the env. A run makes them once, and each setting is in only one."""
    if plan.make_train_env is None:
        return []
    even = list(_for_lists_of_envs(plan))
    if not plan.collects:  # such a run steps its env only to be scored
        return even
    found = probe(plan)
    choices = [*_memory(found, plan), *_actions(found), *_speed(found, plan), *even]
    if (score := found.random_score) is not None and not is_users("Evaluator.metric"):
        choices.append(Choice("random play was scored", {"Evaluator.random_score": score}))
    if plan.DEVICE.type == "cuda" and plan.speedups.cuda_graphs:
        card = torch.cuda.get_device_properties(plan.DEVICE)
        choices.append(for_gpu(card.multi_processor_count, plan, choices))
    choices += _for_large_steps(found, plan, choices)
    final = {key: choice for choice in choices for key in choice.settings}
    return [
        Choice(one.reason, {k: v for k, v in one.settings.items() if final[k] is one})
        for one in choices
    ]


def _for_lists_of_envs(plan: Experiment) -> Iterator[Choice]:
    """It also changes `plan`, which the probe could not build otherwise."""
    makers = (plan.make_train_env, plan.make_val_env)
    tasks = math.lcm(*(len(one) for one in makers if isinstance(one, list | tuple)))
    if tasks > 1 and not is_users("Experiment.parallel_actors"):
        plan.parallel_actors = tasks * math.ceil(32 / tasks)
        reason = f"each of {tasks} tasks gets as many envs"
        yield Choice(reason, {"Experiment.parallel_actors": plan.parallel_actors})


def _memory(found: Findings, plan: Experiment) -> Iterator[Choice]:
    observation, reward, history_gain = found.predictable
    if plan.traj_encoder_type is IdentityTrajEncoder:
        yield Choice("the encoder has no memory", _NO_MEMORY)
    elif found.cue_fades:
        reason = "episodes begin with a cue that fades"
        yield from _whole_episodes(reason, found, int(min(_LONGEST_CONTEXT, plan.traj_save_len)))
        return
    elif reward is not None and reward < 0.5 and found.actions:
        reason = f"an observation explains {reward:.0%} of the reward"
        yield from _whole_episodes(reason, found, int(min(_LONG_CONTEXT, plan.traj_save_len)))
        yield Choice("so later rewards are mostly noise, and targets look one step ahead", _NOISY)
        return
    elif history_gain >= 0.3:
        yield Choice("recent steps tell what happens next, so memory is short", _SHORT_MEMORY)
    elif (reward is None and observation < 0.95) or (reward is not None and reward < 0.5):
        context = (
            _BRIEF_EPISODE
            if found.longest <= _BRIEF_EPISODE <= plan.traj_save_len
            else _SHORT_CONTEXT
        )
        reason = f"an observation may not tell all, in episodes of up to {found.longest} steps"
        yield Choice(reason, {"Experiment.max_seq_len": context})
    elif observation < 0.5 and history_gain >= 0.1:
        yield Choice("observations are noisy, and a few together tell more", _SHORT_MEMORY)
    elif _user_wants_memory():
        yield Choice("a memory is asked for, though none seems needed", _SHORT_MEMORY)
    else:
        reason = "the observation and action tell what happens next, so no memory is needed"
        yield Choice(reason, _NO_MEMORY)
    if found.recurs and found.reward_density < 0.5:
        counted = {"HeldEpsilonGreedy.count_visits": True, "AutoAgent.cut_traces": True}
        reason = "observations recur, so each action is tried at each, and no try is forgotten"
        yield Choice(reason, {**counted, "DiskTrajDataset.recent_share": 1})
    if found.survival_pays and found.actions:
        reason = "a policy that stops failing is made softer, so that it stays in practice"
        yield Choice(reason, {"AutoAgent.soften_above": 0.55})
    if found.time_limit and not found.terminates and found.reward_density > 0.5:
        gamma = round(min(0.995, max(0.95, 1 - 5 / found.time_limit)), 4)
        reason = f"rewards are dense for {found.time_limit} steps, so a fifth of that is in view"
        yield Choice(reason, {"Agent.gamma": gamma})


def _user_wants_memory() -> bool:
    bound = gin_state.current_sources().items()
    return any(map(is_users, ["Experiment.traj_encoder_type", "Experiment.max_seq_len"])) or any(
        owner.endswith("TrajEncoder") and not source.startswith("recipe ")
        for (_, owner), sources in bound
        for source in sources.values()
    )


def _whole_episodes(why: str, found: Findings, limit: int) -> Iterator[Choice]:
    limit = min(limit, max(_SHORT_CONTEXT, _MOST_NUMBERS_IN_A_WINDOW // found.observation_size))
    # With room to spare, since episodes may grow as the policy learns.
    room = found.longest if found.shortest == found.longest else 2 * found.longest
    context = min(limit, max(_SHORT_CONTEXT, found.time_limit or room))
    yield Choice(f"{why}, so memory is long", _LONG_MEMORY | {"Experiment.max_seq_len": context})
    if context > 2 * _LONG_CONTEXT:
        lean = {
            "Experiment.train_timesteps_per_epoch": context // 2,
            "TformerTrajEncoder.n_layers": 1,
        }
        yield Choice("windows that long are dear, so each frame gets fewer of them", dict(lean))
    if found.time_limit:
        reason = f"episodes are cut at {found.time_limit} steps, which a long memory can count"
        yield Choice(reason, {"AutoAgent.horizon": found.time_limit})
    worth_remembering = _FEWEST_ACTIONS_TO_REMEMBER <= found.actions <= _MOST_ACTIONS_TO_REMEMBER
    if worth_remembering and found.actions_echo and not is_users("Agent.store_states"):
        reason = f"each of {found.actions} actions gets a memory of what it last led to"
        yield Choice(reason, {"AutoAgent.action_memory": 8})


def _actions(found: Findings) -> Iterator[Choice]:
    if not found.actions:
        sampled = {"Agent.use_multigamma": False, "NCritics.n_layers": 2, "Agent.offline_coeff": 0}
        yield Choice("actions are too many to list, so critics judge samples", dict(sampled))
        if found.terminates:
            reason = (
                "episodes can end early, and more entropy keeps a policy from settling for that"
            )
            yield Choice(reason, {"AutoAgent.target_entropy": 0.2})


def _speed(found: Findings, plan: Experiment) -> Iterator[Choice]:
    if found.step_seconds >= _SLOW_FRAME:
        # About as long learning as collecting, in powers of two, which timing noise rarely moves.
        updates = 2 ** round(math.log2(512 * found.step_seconds / _UPDATE_SECONDS))
        settings: dict[str, object] = {
            "Experiment.train_batches_per_epoch": min(128, max(16, updates))
        }
        if (os.cpu_count() or 1) > 1:
            settings["Experiment.env_mode"] = "async"
        yield Choice(f"a frame takes {1e3 * found.step_seconds:.1f} ms, which is slow", settings)
    if not found.all_ended:
        reason = f"episodes outlast {found.longest} steps, so they are saved in pieces"
        yield Choice(
            reason, {"Experiment.traj_save_len": 2 * max(_LONGEST_CONTEXT, plan.max_seq_len)}
        )


def _so_far(earlier: Sequence[Choice], setting: str) -> int:
    chosen: dict[str, Any] = {key: v for one in earlier for key, v in one.settings.items()}
    return chosen.get(setting) or gin_state.resolve(gin.query_parameter(setting)) or 0


def _for_large_steps(found: Findings, plan: Experiment, earlier: Sequence[Choice]) -> list[Choice]:
    """Shrink the batch, the envs and their unfinished episodes until each fits its allowance."""
    in_a_batch = found.step_bytes + _BYTES_FOR_AN_ACTION * found.actions
    if in_a_batch <= _LARGE_STEP:
        return []
    settings: dict[str, object] = {}

    def at_most(name: str, limit: int) -> int:
        setting = f"Experiment.{name}"
        if is_users(setting):
            return getattr(plan, name)
        usual = _so_far(earlier, setting)
        if limit < usual:
            settings[setting] = limit
        return min(limit, usual)

    timesteps = max(16, _MOST_BYTES_IN_A_BATCH // in_a_batch)
    at_most("batch_timesteps", timesteps)
    context = at_most("max_seq_len", timesteps // 4)  # a batch has at least four windows
    recorded, envs = _MOST_BYTES_BEING_RECORDED // found.step_bytes, plan.parallel_actors
    has_list = any(isinstance(m, list | tuple) for m in (plan.make_train_env, plan.make_val_env))
    if plan.env_mode != "already_vectorized" and not has_list:
        envs = at_most("parallel_actors", max(2, recorded // 64))
    at_most("train_timesteps_per_epoch", max(8, recorded // envs))
    settings["Experiment.traj_save_len"] = max(16, 2 * context, recorded // envs)
    reason = f"a timestep takes {found.step_bytes >> 10:,} KiB, so fewer are held at once"
    return [Choice(reason, settings)]


def for_gpu(multiprocessors: int, plan: Experiment, earlier: Sequence[Choice]) -> Choice:
    """A graphed update takes as long as its launches until the batch fills the card."""
    so_far = functools.partial(_so_far, earlier)
    timesteps = 2 ** round(math.log2(_TIMESTEPS_FOR_A_MULTIPROCESSOR * multiprocessors))
    width = 2 * so_far("Actor.d_hidden")
    settings: dict[str, object] = {
        "Experiment.batch_timesteps": max(so_far("Experiment.batch_timesteps"), timesteps),
        **dict.fromkeys(_WIDTHS, width),
        "TformerTrajEncoder.d_ff": 2 * width,
    }
    counts = ("Experiment.parallel_actors", "Experiment.train_timesteps_per_epoch")
    if plan.env_mode != "already_vectorized" and not any(map(is_users, counts)):
        # The same frames for each update, in half as many acting steps.
        settings[counts[0]] = 2 * so_far(counts[0])
        settings[counts[1]] = so_far(counts[1]) // 2
        settings["EpsilonGreedy.steps_anneal"] = so_far("EpsilonGreedy.steps_anneal") // 2
    return Choice(f"a GPU of {multiprocessors} multiprocessors has room for more", settings)


def adjust(plan: Experiment) -> Iterator[Choice]:
    """Those that follow from the user's settings. They come last, and are made at every start."""
    given = {name for name in _OF_THE_ACTORS_LOSS if is_set_on_agent(name)}
    if given:
        loss: dict[str, object] = {"AutoAgent.greedy_temperature": None}
        if "entropy_coeff" in given:
            loss["AutoAgent.target_entropy"] = None
        if given & {"online_coeff", "fbc_filter_func"}:
            loss["Agent.offline_coeff"] = 0.3
        yield Choice(_USERS_LOSS, loss)
    if is_users("DiskTrajDataset.weight_by_length"):
        yield Choice(_USERS_REPLAY, _UNIFORM_REPLAY)
    if not plan.collects:
        yield _OFFLINE


def is_set_on_agent(name: str) -> bool:
    """By the user. `AutoAgent` takes the settings of `Agent` under either name."""
    return any(is_users(f"{owner}.{name}") for owner in ("Agent", "AutoAgent"))


_NO_MEMORY: dict[str, object] = {
    "Experiment.traj_encoder_type": IdentityTrajEncoder,
    "Experiment.max_seq_len": 3,
    "Experiment.batch_timesteps": 384,
    "Experiment.train_timesteps_per_epoch": 32,
    "Experiment.learning_rate": 2e-3,
    "Experiment.lr_decay_after": 1000,
    "Agent.use_multigamma": False,
    "EpsilonGreedy.steps_anneal": 2000,
    "FFTstepEncoder.hide_rl2s": True,
    "FFTstepEncoder.out_norm": "layer",
    **dict.fromkeys(["FFTstepEncoder.d_hidden", "FFTstepEncoder.d_output"], 128),
    **dict.fromkeys(["Actor.d_hidden", "NCritics.d_hidden"], 128),
}
_SHORT_MEMORY: dict[str, object] = {"Experiment.max_seq_len": _SHORT_CONTEXT}
_LONG_MEMORY: dict[str, object] = {
    "Experiment.parallel_actors": 32,
    "HeldEpsilonGreedy.longest_hold": 1,
    "EpsilonGreedy.steps_anneal": 1500,
    "AutoAgent.greedy_temperature": None,
}
_UNIFORM_REPLAY: dict[str, object] = {
    "DiskTrajDataset.best_share": 0,
    "DiskTrajDataset.recent_share": 1,
}
_NOISY = _UNIFORM_REPLAY | {"AutoAgent.td_lambda": 0}
_OFFLINE = Choice(
    "nothing is collected, so the policy keeps to the best of the logged actions",
    {
        **dict.fromkeys(["AutoAgent.greedy_temperature", "AutoAgent.target_entropy"], None),
        **dict.fromkeys(["Agent.online_coeff", "Agent.entropy_coeff"], 0),
        "Agent.offline_coeff": 1,
        "Agent.fbc_filter_func": relative_filter,
        # More would compound a critic's bias, in a policy that sees its own past actions.
        "relative_filter.beta": 0.2,
        "DiskTrajDataset.recent_share": 1,
        "DiskTrajDataset.best_share": 0.9,
        "DiskTrajDataset.best_above": 0.7,
    },
)
_USERS_LOSS = "the actor's loss has settings of yours, so it is the one that uses them"
_USERS_REPLAY = "DiskTrajDataset.weight_by_length is yours, so nothing else weighs the replay"
ADJUSTED = (_USERS_LOSS, _USERS_REPLAY, _OFFLINE.reason)
"""The reasons that `adjust` gives."""
