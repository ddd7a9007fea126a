"""Building blocks that the encoders and heads share."""
