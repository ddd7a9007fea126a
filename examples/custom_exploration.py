"""A T-Maze, with a lower epsilon in the corridor. In AMAGO's `cli_utils` style.

python examples/custom_exploration.py --run_name maze --buffer_dir runs --no_log
"""

from argparse import ArgumentParser

import gin

from amago_like import cli_utils
from amago_like.envs import AMAGOEnv
from amago_like.envs.builtin.tmaze import TMazeAltPassive
from amago_like.envs.exploration import EpsilonGreedy


@gin.configurable
class CorridorExploration(EpsilonGreedy):
    """One wrong step loses the episode, so the corridor gets 0.5 random actions on average."""

    def __init__(self, env, corridor_length=gin.REQUIRED):
        self.corridor_length = corridor_length
        super().__init__(env, eps_end=0.01, steps_anneal=100_000)

    def current_eps(self, local_step):
        eps = super().current_eps(local_step)
        if 0 < local_step < self.corridor_length - 3:
            eps[:] = 0.5 / self.corridor_length
        return eps


if __name__ == "__main__":
    parser = cli_utils.add_common_cli(ArgumentParser())
    parser.add_argument("--corridor", type=int, default=20)
    args = parser.parse_args()

    config = {"CorridorExploration.corridor_length": args.corridor}
    types = {
        "tstep_encoder_type": cli_utils.switch_tstep_encoder(
            config, "ff", d_hidden=128, d_output=128, normalize_inputs=False
        ),
        "traj_encoder_type": cli_utils.switch_traj_encoder(
            config, args.traj_encoder, args.memory_size, args.memory_layers
        ),
        "agent_type": cli_utils.switch_agent(config, args.agent_type, reward_multiplier=100),
    }
    cli_utils.use_config(config, args.configs)

    def make_env():
        return AMAGOEnv(TMazeAltPassive(args.corridor, penalty=-1 / args.corridor), "T-Maze")

    for trial in range(args.trials):
        experiment = cli_utils.create_experiment_from_cli(
            args,
            make_train_env=make_env,
            make_val_env=make_env,
            max_seq_len=args.corridor + 1,
            group_name=args.run_name,
            run_name=f"{args.run_name}_trial_{trial}",
            exploration_wrapper_type=CorridorExploration,
            sample_actions=False,
            **types,
        )
        with cli_utils.switch_async_mode(experiment, args.mode):
            experiment.start()
            if args.ckpt is not None:
                experiment.load_checkpoint(args.ckpt)
            experiment.learn()
