"""Gymnasium spaces to and from the arrays that networks read and files hold."""

from amago_like.spaces.actions import ACTION_MASK, ActionCodec, action_codec
from amago_like.spaces.observations import Arrays, ObservationCodec
from amago_like.spaces.ranges import ActionRange
from amago_like.spaces.text import Tokens

__all__ = [
    "ACTION_MASK",
    "ActionCodec",
    "ActionRange",
    "Arrays",
    "ObservationCodec",
    "Tokens",
    "action_codec",
]
