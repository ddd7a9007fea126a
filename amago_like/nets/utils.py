"""The names that AMAGO keeps in this module."""

from amago_like.nets.activations import activation_switch, add_activation_log, symexp, symlog
from amago_like.nets.statistics import InputNorm

__all__ = ["InputNorm", "activation_switch", "add_activation_log", "symexp", "symlog"]
