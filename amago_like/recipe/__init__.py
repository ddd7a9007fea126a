"""The recipe `auto`: `probe` measures an env, `choices` turns that into settings, and `selection`
decides whether a run starts from it at all."""

__all__: list[str] = []
