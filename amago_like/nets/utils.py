"""The names that AMAGO keeps in this module."""

from amago_like.nets.layers.activations import activation_switch, add_activation_log, symexp, symlog
from amago_like.nets.layers.statistics import InputNorm

__all__ = ["InputNorm", "activation_switch", "add_activation_log", "symexp", "symlog"]
