"""Each method at its smallest, as bindings that follow tests/tiny.gin."""

PPO = (
    "Experiment.agent_type = @PPOAgent",
    "Experiment.traj_encoder_type = @GRUTrajEncoder",
    "Experiment.exploration_wrapper_type = None",
    "Experiment.train_timesteps_per_epoch = 7",
    "Experiment.l2_coeff = 0",
    "FragmentDataset.minibatches = 2",
    "FragmentDataset.context_length = 3",
)
DREAMER = (
    "Experiment.agent_type = @DreamerAgent",
    "Experiment.exploration_wrapper_type = None",
    "Experiment.optimizer_type = 'laprop'",
    "Experiment.grad_clip = None",
    "Experiment.l2_coeff = 0",
    "Experiment.max_seq_len = 4",
    "Experiment.train_batches_per_epoch = 2",
    "DreamerSize.preset = 'cpu'",
    "DreamerSize.memory = 32",
    "DreamerSize.units = 32",
    "DreamerSize.variables = 4",
    "DreamerSize.classes = 4",
    "DreamerSize.layers = 1",
    "DreamerAgent.horizon = 3",
    "DreamerAgent.bins = 41",
)
DAGGER = (
    "Experiment.agent_type = @DiffusionPlanner",
    "Experiment.make_train_env = @Corridor",
    "Experiment.exploration_wrapper_type = None",
    "DAgger.oracle_type = @GoRight",
    "DiffusionPlanner.plan_length = 4",
    "DiffusionPlanner.replan_every = 2",
    "DiffusionPlanner.d_model = 32",
    "DiffusionPlanner.n_layers = 1",
    "MaskedDiffusion.steps = 2",
    "MaskedDiffusion.greedy_steps = 1",
)
VIDEO = (
    "Experiment.agent_type = @VideoWorldModel",
    "Experiment.make_train_env = @Slider",
    "Experiment.train_timesteps_per_epoch = 0",
    "Experiment.parallel_actors = 1",
    "Experiment.dataset = @ClipDataset()",
    "ClipDataset.source = @RecordedClips()",
    "RecordedClips.make_env = @recording/Slider",
    "RecordedClips.episodes = 10",
    "recording/Slider.goals = False",
    "VideoWorldModel.encoder_type = @PixelEncoder",
    "VideoWorldModel.num_hist = 2",
    "PixelEncoder.side = 8",
    "FramePredictor.d_model = 32",
    "FramePredictor.d_ff = 32",
    "FramePredictor.n_layers = 1",
    "FrameDecoder.width = 8",
    "Evaluator.final_episodes = 2",
    "MPC.horizon = 3",
    "MPC.execute = 3",
    "CEM.samples = 8",
    "CEM.elites = 2",
    "CEM.iterations = 1",
)
METHODS = {"actor-critic": (), "ppo": PPO, "dreamer": DREAMER, "dagger": DAGGER, "video": VIDEO}


def as_flags(bindings):
    """The methods other than the default build on the recipe `popgym`."""
    base = ["--config=popgym"] if any("agent_type" in binding for binding in bindings) else []
    return [*base, *(f"--bind={binding}" for binding in bindings)]
