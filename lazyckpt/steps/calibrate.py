"""`calibrate`, and `runnable`, which prepares any model for transformers to run."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from lazyckpt.architectures.experts import is_expert
from lazyckpt.errors import some
from lazyckpt.formats.importance import FEW_TOKENS, TOKENS, InputStatistics
from lazyckpt.formats.scheme import LINEAR_ROLES
from lazyckpt.graph.device import Findings
from lazyckpt.graph.peek import peek
from lazyckpt.graph.stored import Stored
from lazyckpt.inference import Data, require_libraries
from lazyckpt.model import ROOT, Component, Dense, Model, Step
from lazyckpt.steps.dequantize import dequantize

if TYPE_CHECKING:
    from lazyckpt.inference.calibration import CalibrationWork
    from lazyckpt.inference.network import Network


def runnable(model: Model, purpose: str, *, unscales: bool = False) -> tuple[Model, "Network"]:
    """Prepares a model for forward passes: returns it dequantized, and the `Network` that runs it.

    Channels that GPTQ has scaled stay so, as in an engine, unless it `unscales` them.
    """
    require_libraries(purpose)
    from lazyckpt.inference.network import Network

    dense = dequantize(model, None, None, None, unscales=unscales)
    return dense, Network(dense.root)


def calibration_work(model: Model, data: Data, samples: int | None, length: int | None) -> "CalibrationWork":
    """The forward pass that measures each matrix's inputs. It runs when they are first needed."""
    dense, network = runnable(model, "Calibrating", unscales=True)  # So that it serves the original too.
    from lazyckpt.inference.calibration import CalibrationWork
    from lazyckpt.inference.data import tokens_of

    return CalibrationWork(dense, network, tokens_of(data, dense, network, samples, length))


def with_backward_pass(work: "CalibrationWork") -> "CalibrationWork":
    """The same calibration with each matrix's sensitivity too, if the model has a head and so a KL divergence."""
    from lazyckpt.inference.sensitivity import SensitivityWork

    return SensitivityWork(work.model, work.network, work.tokens) if work.network.has_head else work


def as_model(model: Model, work: "CalibrationWork") -> Model:
    """Wraps a calibration's statistics as the tensors of a `Model`, so that they can be saved like one."""
    statistics = work.statistics
    tensors = Component.of(Dense(name, node) for name, node in statistics.tensors.items())
    roles = model.root.roles
    linear = [name for name in statistics.names if roles.of(name, (0, 0)) in LINEAR_ROLES]
    step = Step(
        "calibrate",
        {"data": work.tokens.digest, "sequences": len(work.tokens.sequences), "tokens": work.tokens.count},
        dict.fromkeys((key for key, _ in model.items()), "read, and not saved"),
        gives_weights=False,
        conclude=partial(conclude, statistics, linear),
    )
    # The earlier steps' findings are those of a save of their weights, which this is not.
    earlier = tuple(replace(each, conclude=None) for each in model.steps)
    return replace(
        model,
        components={ROOT: replace(tensors, metadata=statistics.metadata)},
        files={},
        left_behind={},
        sources=(*model.sources, work),
        steps=(*earlier, step),
    )


def conclude(
    statistics: InputStatistics, names: Iterable[str], findings: Findings
) -> tuple[Mapping[str, Any], tuple[str, ...]]:
    """Figures and warnings about the named matrices that saw few calibration tokens, such as rare experts."""
    tokens = statistics.tensors[TOKENS]
    if isinstance(tokens, Stored) and not tokens.source.is_available:  # An earlier run wrote the output.
        return {}, ()
    counts = dict(zip(statistics.names, peek(tokens).tolist(), strict=True))
    experts = {name.rsplit(".", 2)[0]: counts[name] for name in names if is_expert(name)}
    scarce = {name: count for name, count in experts.items() if count < FEW_TOKENS}
    unseen = [name for name in names if not counts[name] and not is_expert(name)]
    warnings = []
    if scarce:
        none = sum(not count for count in scarce.values())
        listed = some(f"{name} ({count})" for name, count in scarce.items())
        warnings.append(
            f"{len(scarce)} of {len(experts)} experts saw fewer than {FEW_TOKENS} tokens, and {none} saw none: "
            f"{listed}. Their layer's statistics stand in. More data, and more varied, would reach them."
        )
    if unseen:
        warnings.append(f"The calibration text never reached {some(unseen)}, whose inputs all count alike.")
    return {"tokens_of_scarce_experts": scarce} if experts else {}, tuple(warnings)
