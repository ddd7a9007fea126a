"""What keeps AMAGO's scripts working."""
