"""Games of several agents: who plays the other seats, and self-play against past versions."""
