"""Building blocks that the encoders and heads share."""

__all__: list[str] = []
