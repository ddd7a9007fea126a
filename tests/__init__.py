"""A regular package, so that no installed one named `tests` is found in its place."""
