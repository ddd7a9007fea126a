"""Run folders whose every figure is known."""

import json


def row(frames, updates=None, **metrics):
    updates = frames // 10 if updates is None else updates
    return {"seconds": updates / 2, "total_frames": frames, "gradient_steps": updates} | metrics


def scores(*values, every=100):
    return [row(every * index, **{"val/Score": value}) for index, value in enumerate(values)]


def write_run(path, rows, seed=0, score=None, config=""):
    """It has finished if it has a `score`."""
    (path / "ckpts").mkdir(parents=True)
    settings = f"Experiment.run_name = {path.name!r}\nExperiment.seed = {seed}\n{config}\n"
    (path / "ckpts/config.txt").write_text(settings)
    (path / "metrics.jsonl").write_text("".join(json.dumps(one) + "\n" for one in rows))
    if score is not None:
        outcome = {"format_version": 1, "score": score, "seed": seed, "stopped_by": "budget"}
        (path / "summary.json").write_text(json.dumps(rows[-1] | outcome))
    return path


def readable_files_with(text, folder):
    """Those that hold the text, and that someone other than their owner may read."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.stat().st_mode & 0o077)
    return [str(path.relative_to(folder)) for path in files if text.encode() in path.read_bytes()]
