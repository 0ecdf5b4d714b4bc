"""Computes one node into memory."""

import warnings

import numpy as np

from lazyckpt.engine.budget import Limits, make_budget
from lazyckpt.engine.chunking import Survey
from lazyckpt.engine.cpu import CpuExecutor
from lazyckpt.engine.schedule import Task, collect_into
from lazyckpt.errors import LazyCkptWarning
from lazyckpt.graph.device import HostArray
from lazyckpt.graph.node import Node
from lazyckpt.graph.regions import whole
from lazyckpt.graph.stored import Stored
from lazyckpt.storage.sizes import MIB

_ONE_READ = 4 * MIB


def materialize(node: Node) -> HostArray:
    """The node's values, in its carrier type."""
    out = np.empty(node.shape, node.dtype.carrier)
    if not out.size:
        return out
    if isinstance(node, Stored) and node.nbytes <= _ONE_READ:
        node.read_into(whole(node.shape), out)
        return out
    survey = Survey()
    survey.add(node)
    task = Task(node, collect_into(out))
    limits = Limits(threads=1 if node.nbytes <= _ONE_READ else None)
    CpuExecutor(survey, make_budget(survey, limits), "").run([task])
    for message in sorted(task.findings.warnings):
        warnings.warn(message, LazyCkptWarning, stacklevel=3)
    return out
