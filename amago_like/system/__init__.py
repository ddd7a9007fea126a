"""What the operating system provides: cores, memory, random seeds, signals and child processes."""
