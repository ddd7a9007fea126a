"""Honours or refuses each setting that `accelerate launch` was given."""

import argparse
import os
import sys
from contextlib import suppress

import psutil

from amago_like.errors import ConfigError, warn

_WHOLE_COPIES = "Each rank keeps a whole copy of the agent to act with: use --multi_gpu"
_OFF = ("", "no", "false", "0", "none")
_REFUSED = {
    "USE_FSDP": ("--use_fsdp", _WHOLE_COPIES),
    "USE_DEEPSPEED": ("--use_deepspeed", _WHOLE_COPIES),
    "USE_MEGATRON_LM": ("--use_megatron_lm", _WHOLE_COPIES),
    "USE_PARALLELISM_CONFIG": ("--use_parallelism_config", _WHOLE_COPIES),
    "USE_SAGEMAKER": ("compute_environment AMAZON_SAGEMAKER", "Launch it on the machines instead"),
    "DYNAMO_BACKEND": (
        "--dynamo_backend",
        "It would compile anew for each shape of batch: give `no`, and set Speedups.compile = True",
    ),
}


def _given(name: str) -> str | None:
    value = os.environ.get(f"ACCELERATE_{name}", "").lower()
    return None if value in _OFF else value


def follow_launcher(options: object, defaults: type) -> None:
    """Set the options that the launcher was given, unless they differ from their defaults."""
    for name, (flag, value) in _launcher_options().items():
        own = getattr(options, name)
        if own in (getattr(defaults, name), "auto"):
            setattr(options, name, value)
        elif own != value:
            warn(f"Experiment.{name} is {own!r}, so the launcher's {flag} {value} is not used.")


def _launcher_options() -> dict[str, tuple[str, object]]:
    """Return the launcher's flag and value for each option of `Experiment` that it sets."""
    for name, (flag, advice) in _REFUSED.items():
        if _given(name):
            raise ConfigError(
                f"{flag}, from `accelerate launch` or its config, is not supported. {advice}."
            )
    options: dict[str, tuple[str, object]] = {}
    precision = _given("MIXED_PRECISION")
    if precision:
        if precision not in ("bf16", "fp16"):
            raise ConfigError(f"--mixed_precision {precision} is not supported. Use bf16 or fp16.")
        options["mixed_precision"] = "--mixed_precision", precision
    typed = _flags_of_deepspeed()
    steps = _given("GRADIENT_ACCUMULATION_STEPS") or typed.steps
    if steps not in (None, "1", "auto"):
        if not steps.isdecimal():
            raise ConfigError(f"--gradient_accumulation_steps {steps} is not a whole number.")
        options["batches_per_update"] = "--gradient_accumulation_steps", int(steps)
    if typed.clip is not None:
        options["grad_clip"] = "--gradient_clipping", typed.clip
    return options


def _flags_of_deepspeed() -> argparse.Namespace:
    """Read two flags from the launcher's command line, since it silently drops them otherwise."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(
        "--gradient_accumulation_steps", "--gradient-accumulation-steps", dest="steps"
    )
    parser.add_argument("--gradient_clipping", "--gradient-clipping", dest="clip", type=float)
    words = []
    if "ACCELERATE_MIXED_PRECISION" in os.environ:  # which it always sets
        with suppress(psutil.Error):
            words = psutil.Process(os.getppid()).cmdline()
    is_launcher = any("accelerate" in os.path.basename(word) for word in words[:3])
    return parser.parse_known_args(words[: -len(sys.argv)] if is_launcher else [])[0]
