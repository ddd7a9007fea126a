"""Turns run folders into one HTML page, and a PNG for each chart on it."""
