"""What keeps AMAGO's scripts, released programs and stored files working."""
