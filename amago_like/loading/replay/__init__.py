"""The replay buffer: what it holds, its log on disk, and sampling windows from it."""
