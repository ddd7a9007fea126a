"""Running a policy in envs: to collect training data, and to score it."""
