"""Many runs from one command."""

__all__: list[str] = []
