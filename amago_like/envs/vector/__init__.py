"""Stepping and recording many envs at once."""
