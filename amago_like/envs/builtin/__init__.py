"""Envs that ship with the library, and adapters for other packages."""
