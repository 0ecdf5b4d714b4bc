"""All that is known of models: a record for each model type, and the names that models give to their parts.

No model code is run, so a tensor is told by its name and shape. No other package names a model type.
"""

from lazyckpt.architectures.record import Architecture, ExpertLayout
from lazyckpt.architectures.roles import Role, Roles
from lazyckpt.architectures.table import KNOWN, architecture_of

__all__ = ["KNOWN", "Architecture", "ExpertLayout", "Role", "Roles", "architecture_of"]
