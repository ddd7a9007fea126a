"""Wrappers around one env."""
