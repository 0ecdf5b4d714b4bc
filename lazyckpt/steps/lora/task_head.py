"""A head for classifying or answering that the adapter brings and the base lacks, and the config that loads it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lazyckpt.architectures.names import OUTPUT_HEAD
from lazyckpt.errors import RefusedError
from lazyckpt.graph.cast import cast
from lazyckpt.graph.dtypes import DENSE_FLOATS, DType
from lazyckpt.graph.regions import Shape
from lazyckpt.model import Component, Config, Dense
from lazyckpt.steps.lora.adapter import NOT_GATHERED, Adapter, AdapterTensor, Address
from lazyckpt.steps.lora.peft_config import PeftConfig

# What the name of a class has in it, for each of PEFT's task types.
_CLASS_NAMES = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}


@dataclass(frozen=True)
class TaskHead:
    """A head for classifying or answering that an adapter brings, and the model class that has such a head."""

    model_class: str
    modules: Sequence[str]
    """What the class has besides the usual base model, in the model's order."""
    tensors: Mapping[Address, AdapterTensor]
    """The adapter's tensors for those modules that the base lacks, or has for another number of labels."""
    is_guessed: bool
    """Whether other classes would fit too, and the adapter names none."""

    def taken_from(self, adapter: Adapter) -> Adapter:
        """The adapter without the tensors of this task head."""
        others = {address: tensor for address, tensor in adapter.replacements.items() if address not in self.tensors}
        return replace(adapter, replacements=others)

    def displaced(self, component: Component) -> list[str]:
        """The base model's weights that an adapter's classifier head replaces, such as `lm_head.weight`."""
        modules = component.modules
        facts = modules.facts
        other_heads = {
            module for names in facts.tasks.values() for module in names if not module.startswith(facts.base)
        }
        new = {modules.short_name(address.path) for address in self.tensors}
        names = []
        for stored, loaded in _outside_layers(component).items():
            module = loaded.rpartition(".")[0]
            is_head = (
                loaded.partition(".")[0] in facts.outside or module in other_heads or OUTPUT_HEAD.fullmatch(loaded)
            )
            if loaded in new or (is_head and module not in self.modules):
                names.append(stored)
        return names

    def added_to(self, component: Component, dtype: DType, saved_config: Config) -> Component:
        """Adds an adapter's classifier or QA head to a model, and sets `architectures` and labels in its config."""
        displaced = self.displaced(component)
        kept = [weight for name, weight in component.weights.items() if name not in displaced]
        added = [Dense(address.path, cast(node, dtype, address.path)) for address, (_, node) in self.tensors.items()]
        config = {**(component.config or {}), "architectures": [self.model_class], **self._labels(saved_config)}
        if "num_labels" in config and "id2label" in config:
            config["num_labels"] = len(config["id2label"])
        return component.with_config(config).with_weights([*kept, *added])

    def missing_from(self, component: Component) -> list[str]:
        """The modules that the task head's model class needs, and that the component has no tensor for."""
        short_name = component.modules.short_name
        loaded = _outside_layers(component).values()
        present = {*loaded, *(name.rpartition(".")[0] for name in loaded)}
        return [module for module in self.modules if "*" not in module and short_name(module) not in present]

    def _labels(self, saved_config: Config) -> dict[str, Any]:
        """The config's label settings, such as `id2label`, from which transformers sizes a classifier."""
        last = self.tensors.get(Address("", f"{self.modules[-1]}.weight"))
        if last is None or len(last.node.shape) != 2:
            return {}
        count = last.node.shape[0]
        labels = saved_config.get("id2label")
        if not isinstance(labels, dict) or labels.keys() != set(map(str, range(count))):
            labels = {str(number): f"LABEL_{number}" for number in range(count)}
        settings = {"id2label": labels, "label2id": {str(label): int(number) for number, label in labels.items()}}
        if problem_type := saved_config.get("problem_type"):
            settings["problem_type"] = problem_type
        return settings


def find_task_head(component: Component, adapter: Adapter, config: PeftConfig | None) -> TaskHead | None:
    """The task head that the adapter adds to the base. None if it has none, or if the base has that head already."""
    if not adapter.replacements:
        return None
    modules = component.modules
    shapes = {loaded: component.weights[name].shape for name, loaded in _outside_layers(component).items()}
    new = {
        address: tensor
        for address, tensor in adapter.replacements.items()
        if not address.scope and shapes.get(modules.short_name(address.path)) != tensor.node.shape
    }
    fitting = {}
    for model_class in _possible_classes(list(modules.facts.tasks), config):
        own = modules.facts.tasks[model_class]
        if tensors := {address: tensor for address, tensor in new.items() if address.path.rpartition(".")[0] in own}:
            fitting[model_class] = tensors
    if not fitting:
        return None
    model_class = max(fitting, key=lambda name: len(fitting[name]))
    head = TaskHead(model_class, modules.facts.tasks[model_class], fitting[model_class], len(fitting) > 1)
    _refuse_misfits(head, component, shapes)
    return head


def _possible_classes(classes: list[str], config: PeftConfig | None) -> list[str]:
    """The model classes that the adapter may have been trained with. PEFT records the task, or else the class."""
    if config and config.task_type:
        ending = _CLASS_NAMES.get(config.task_type)
        return [name for name in classes if ending and ending in name]
    if config and config.model_class:
        return [name for name in classes if name == config.model_class]
    return classes


def _refuse_misfits(head: TaskHead, component: Component, shapes: Mapping[str, Shape]) -> None:
    """Refuses a task head that does not fit the base's width. `shapes` are the base's, by loaded name."""
    widths = {extent for weight in component.weights.values() for extent in weight.shape}
    widths |= {2 * width for width in widths}  # Some heads join two pooled vectors.
    for address, (key, node) in head.tensors.items():
        if not node.nbytes:
            raise RefusedError(f"{key} was saved empty. {NOT_GATHERED}")
        if node.dtype not in DENSE_FLOATS:
            raise RefusedError(f"{key}: expected floats, found {node.dtype} of shape {list(node.shape)}.")
        replaced = shapes.get(component.modules.short_name(address.path))
        if replaced:
            fits = replaced[1:] == node.shape[1:]
        elif len(head.modules) == 1 and address.path.endswith(".weight"):
            fits = len(node.shape) > 1 and node.shape[1] in widths
        else:
            fits = True
        if not fits:
            raise RefusedError(
                f"{key} has shape {list(node.shape)}, which does not fit the base. Is the adapter for another base?"
            )


def _outside_layers(component: Component) -> dict[str, str]:
    """Maps each weight outside the numbered layers, such as a head, to its name in transformers, less `model.`."""
    modules = component.modules
    groups = modules.by_kind(component.weights)
    singles = [name for name, *others in groups if not others]
    return {name: modules.short_name(modules.loaded(name).names[0]) for name in singles}
