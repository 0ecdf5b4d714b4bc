"""Assigns one scheme to the weights that it and the loaders can take, and says why the others are left alone."""

from collections.abc import Iterable, Mapping, Sequence

from lazyckpt.architectures import Role
from lazyckpt.errors import RefusedError, some
from lazyckpt.formats.companions import unscaled_fp8
from lazyckpt.formats.scheme import GENERAL_ADVICE, LINEAR_ROLES, Candidate, Scheme
from lazyckpt.graph.dtypes import DENSE_FLOATS, KERNEL_FLOATS
from lazyckpt.hazards import Hazard, Risk
from lazyckpt.loaders import Loader, loaders_for, vllm_gpus
from lazyckpt.loaders.vllm import Vllm
from lazyckpt.model import ROOT, Component, Dense, Format, Model, key_of
from lazyckpt.namings import expert_stacks
from lazyckpt.steps.patterns import Selection, match, matcher, names_of
from lazyckpt.steps.quantize.assignment import Assignment, Chosen
from lazyckpt.steps.quantize.request import Request

# Whoever includes one of these by name knows it to be a linear layer.
_LINEAR_IF_NAMED = (Role.HEAD, Role.TOWER, Role.OUTSIDE, Role.DRAFT, Role.DELICATE)
_LARGE_MODEL_BYTES = 20 * 10**9  # Ten billion weights of 16 bits.


def assign_scheme(model: Model, scheme: Scheme, request: Request) -> Assignment:
    """Gives every selected matrix one quantization scheme, such as fp8 or int4. Refuses if no matrix fits."""
    loaders = [] if request.fake else loaders_for(scheme.own_loader if request.target is None else request.target)
    choices = _choose(model, scheme, request.include, request.exclude, loaders)
    scheme = next(iter(choices.values())).scheme
    action = f"rounded through {scheme.name}" if request.fake else f"quantized to {scheme.name}"
    actions: dict[str, str] = {}
    left_alone: dict[str, str] = {}
    for folder, choice in choices.items():
        actions |= {key_of(folder, weight.name): action for weight in choice.weights}
        actions |= {key_of(folder, stack.name): f"{action}, expert by expert" for stack in choice.stacks}
        left_alone |= {key_of(folder, name): why for name, why in choice.left_alone.items()}
    nbytes = _chosen_bytes(choices)
    return Assignment(
        name=scheme.name,
        options=scheme.options,
        usual_format=scheme.format,
        chosen={folder: one.hand_over() for folder, one in choices.items() if one.weights or one.stacks},
        nbytes=nbytes,
        actions=actions,
        left_alone=left_alone,
        notes=_guessed_roles_notes(model, choices),
        warnings=_unfit_warnings(scheme.name, choices),
        mostly_dense=_mostly_dense_hazards(scheme.name, choices, nbytes),
        loaders=loaders,
        target=None if request.target is None else loaders[0].target,
    )


class _SchemeChoice:
    """Chooses which of a component's weights to quantize: those that the scheme and the `loaders` support."""

    def __init__(self, component: Component, scheme: Scheme, selection: Selection, loaders: Sequence[Loader]) -> None:
        self.scheme = scheme.for_component(component)
        self.weights: list[Candidate] = []
        self.stacks: list[expert_stacks.Stack] = []
        """The fused expert tensors that are encoded one matrix at a time."""
        self.unfit: list[Candidate] = []
        """The weights that were asked for, but that the format or its loaders cannot take."""
        self.left_alone: dict[str, str] = {}
        self._target_advice: str | None = None
        self._component = component
        self._selection = selection
        self._fake = not loaders
        self._loaders = _likely_loaders(component, self.scheme.format, loaders)
        self._target = loaders[0] if len(loaders) == 1 else None
        if self._target and self._target.reads_partial_blocks:
            self.scheme = self.scheme.with_partial_blocks()
        _refuse_quantized(component, selection)
        for weight in component.dense.values():
            if len(weight.node.shape) >= 2 and weight.node.dtype in DENSE_FLOATS:
                self._consider(weight)
        if self.unfit:
            self._keep_joined_sets_whole()

    @property
    def chosen_bytes(self) -> int:
        stacked = (matrix for stack in self.stacks for matrix in stack.matrices.values())
        return sum(node.nbytes for node in (*(weight.node for weight in self.weights), *stacked))

    @property
    def advice(self) -> str | None:
        """Suggests another format or option for the weights that this scheme cannot quantize."""
        if self._target_advice:
            return self._target_advice
        first = self.unfit[0]
        holds_stacks = self._component.architecture.packs_whole_stacks and self.scheme.name != "mxfp4"
        if holds_stacks and first.role is Role.FUSED_EXPERTS:
            return "Use mxfp4, which holds this model's experts."
        if first.role is Role.CONV1D and not self._fake and self.scheme.loader_obstacle(first):
            return "Use nf4, whose loader reads Conv1D layers, or fake_quantize."
        matrices = [matrix for weight in self.unfit for matrix in self._matrices_of(weight)]
        misshapen = [matrix for matrix in matrices if self.scheme.obstacle(matrix)]
        return self.scheme.advice(misshapen) if misshapen else None

    def hand_over(self) -> Chosen:
        """Returns the matrices chosen for quantizing, and drops its own references to them to save memory."""
        matrices = self.weights + [matrix for stack in self.stacks for matrix in _candidates_of(stack)]
        self.weights = []
        return Chosen(matrices, self.scheme.format_for, self.stacks)

    def _matrices_of(self, weight: Candidate) -> list[Candidate]:
        if len(weight.shape) == 2:
            return [weight]
        stack = self._component.expert_stack(weight.name)
        return _candidates_of(stack)[:1] if stack else []

    def _consider(self, weight: Dense) -> None:
        role = self._component.role(weight)
        reason = self._selection.reason_to_skip([weight.name]) or self._reason_by_role(weight, role)
        if reason is None:
            is_linear = role in _LINEAR_IF_NAMED and self._could_be_linear(weight, role)
            candidate = Candidate(weight.name, weight.node, Role.LINEAR if is_linear else role)
            reason = self._add_if_encodable(candidate)
            if reason:
                self.unfit.append(candidate)
        if reason:
            self.left_alone[weight.name] = reason

    def _reason_by_role(self, weight: Dense, role: Role) -> str | None:
        if self._selection.included is not None:
            return "it is a bias" if role is Role.OTHER and weight.name.endswith("bias") else None
        if role in self.scheme.default_roles:
            return None
        if role in LINEAR_ROLES:
            return f"on this model, {self.scheme.name} is not for {role.value}"
        return f"it is {role.value}"

    def _could_be_linear(self, weight: Dense, role: Role) -> bool:
        is_tied_head = role is Role.HEAD and self._component.ties.is_tied
        return len(weight.shape) == 2 and not is_tied_head and "embed" not in weight.name

    def _add_if_encodable(self, weight: Candidate) -> str | None:
        """Marks a weight for quantizing, whole or expert by expert, or returns why it cannot be."""
        reason = self._obstacle(weight)
        if reason is None:
            self.weights.append(weight)
            return None
        takes_only_stacks = self.scheme.default_roles == (Role.FUSED_EXPERTS,)
        if weight.role is not Role.FUSED_EXPERTS or takes_only_stacks:
            return reason
        return self._add_by_experts(weight)

    def _add_by_experts(self, weight: Candidate) -> str | None:
        stack = self._component.expert_stack(weight.name)
        if stack is None:
            return "it is a stack of fused experts, in a layout that cannot be told from its name and shape"
        if reason := self._obstacle_to_splitting(stack):
            return reason
        if reason := self._obstacle(Candidate(*next(iter(stack.matrices.items())))):
            return f"for each of its experts, {reason}"
        self.stacks.append(stack)
        return None

    def _obstacle_to_splitting(self, stack: expert_stacks.Stack) -> str | None:
        component = self._component
        format = self.scheme.format
        readers = [loader for loader in self._loaders if loader.reads_single_experts(component, stack.layout, format)]
        objector = next((loader for loader in self._loaders if loader not in readers), None)
        if objector is None:
            return None
        if objector is self._target and (refusal := objector.refusal_of_dense_experts(component, format)):
            raise RefusedError(refusal)
        if readers and component.served.expert_layout:
            target = readers[0].target
            self._target_advice = f"For {readers[0].name} alone, target='{target}' (--target {target}) quantizes them."
        return (
            f"it is a stack of fused experts, and for this model {objector.name} cannot read those in "
            f"{self.scheme.name}"
        )

    def _obstacle(self, weight: Candidate) -> str | None:
        if weight.node.dtype not in KERNEL_FLOATS:
            return f"it is {weight.dtype} (cast it to float32 first)"
        if 0 in weight.node.shape:
            return "it is empty"
        if not self._fake and (reason := self.scheme.loader_obstacle(weight)):
            return reason
        for loader in self._loaders:
            if reason := loader.obstacle(self._component, weight, self.scheme.format_for(weight)):
                return reason
        return self.scheme.obstacle(weight)

    def _keep_joined_sets_whole(self) -> None:
        unfit = {weight.name for weight in self.unfit}
        chosen = {weight.name: weight for weight in self.weights}
        for loader in self._loaders:
            for names in loader.joined_sets(self._component, [*sorted(unfit), *chosen]):
                partner = next((name for name in names if name in unfit), None)
                if partner is None:
                    continue
                leaf = partner.removesuffix(".weight").rpartition(".")[2]
                for name in filter(chosen.__contains__, names):
                    self.unfit.append(chosen.pop(name))
                    self.left_alone[name] = f"{loader.name} joins it to {leaf}, which stays dense"
        self.weights = list(chosen.values())


def _likely_loaders(component: Component, format: Format, loaders: Sequence[Loader]) -> list[Loader]:
    """Narrows `loaders`, such as vLLM, to those that read this model and quantization format, if any does."""
    given = [loader for loader in loaders if loader.reads(component, ROOT)] or list(loaders)
    return [loader for loader in given if loader.reads_format(format)] or given


def _candidates_of(stack: expert_stacks.Stack) -> list[Candidate]:
    return [Candidate(name, node) for name, node in stack.matrices.items()]


def _choose(
    model: Model, scheme: Scheme, include: list[str] | None, exclude: list[str] | None, loaders: Sequence[Loader]
) -> dict[str, _SchemeChoice]:
    """Chooses each folder's weights to quantize, with the scheme's variant, such as a group size, that fits most."""
    selections = _selections(model, include, exclude)
    attempts = []
    for alternative in scheme.alternatives():
        choices = {
            folder: _SchemeChoice(model.components[folder], alternative, selection, loaders)
            for folder, selection in selections.items()
        }
        attempts.append(choices)
        if not any(choice.unfit for choice in choices.values()):
            break
    best = attempts[0] if len(attempts) == 1 else max(attempts, key=_chosen_bytes)
    if not any(choice.weights or choice.stacks for choice in best.values()):
        raise _nothing_chosen(model, best)
    if ROOT in best and len(scheme.alternatives()) > 1 and may_span_gpus(model, loaders):
        finer = scheme.alternatives()[attempts.index(best) :]  # Their groups divide the best one's.
        splittable = _most_splittable(model.root, best[ROOT], finer)
        for choice in best.values():
            choice.scheme = splittable
    return best


def may_span_gpus(model: Model, loaders: Sequence[Loader]) -> bool:
    """Whether to spend space on smaller groups for tensor parallelism: for vLLM as the target, or a large model."""
    if len(loaders) == 1:
        return isinstance(loaders[0], Vllm)
    return model.root.served.name is not None and model.nbytes >= _LARGE_MODEL_BYTES


def _most_splittable(component: Component, choice: _SchemeChoice, schemes: Sequence[Scheme]) -> Scheme:
    """The first of the schemes whose groups let vLLM split the chosen weights over the most GPUs."""
    matrices = [matrix for stack in choice.stacks for matrix in _candidates_of(stack)[:1]]
    split = vllm_gpus.split_by_inputs([*choice.weights, *matrices])
    return max(schemes, key=lambda scheme: vllm_gpus.most_gpus(component, ((w, scheme.format.codec) for w in split)))


def _mostly_dense_hazards(format: str, choices: Mapping[str, _SchemeChoice], chosen_bytes: int) -> list[Hazard]:
    """Returns a hazard if more of what was asked for stays dense than is quantized."""
    unfit_bytes = sum(weight.node.nbytes for choice in choices.values() for weight in choice.unfit)
    if unfit_bytes <= chosen_bytes:
        return []
    choice = next(choice for choice in choices.values() if choice.unfit)
    largest = max(choice.unfit, key=lambda weight: weight.node.nbytes)
    cause = (
        f"{format} would leave {unfit_bytes / (unfit_bytes + chosen_bytes):.0%} of the linear weights dense, such as "
        f"{largest.name}: {choice.left_alone[largest.name]}."
    )
    accept = "To keep them dense, exclude them (--exclude), or name the loader that this is for (--target)."
    return [Hazard(Risk.MOSTLY_DENSE, cause, f"{choice.advice or ''} {accept}".lstrip())]


def _guessed_roles_notes(model: Model, choices: Mapping[str, _SchemeChoice]) -> tuple[str, ...]:
    unknown = [name for folder in choices for name in model.components[folder].modules.unknown_types if name]
    if not unknown:
        return ()
    return (f"The model type {some(unknown)} is not known, so each weight's role was guessed from its name.",)


def _unfit_warnings(format: str, choices: Mapping[str, _SchemeChoice]) -> list[str]:
    unfit = [key_of(folder, weight.name) for folder, choice in choices.items() for weight in choice.unfit]
    if not unfit:
        return []
    warning = f"{format} cannot hold {some(unfit)}, left dense. The plan gives each reason."
    advice = next(choice.advice for choice in choices.values() if choice.unfit)
    return [f"{warning} {advice}" if advice else warning]


def _chosen_bytes(choices: Mapping[str, _SchemeChoice]) -> int:
    return sum(choice.chosen_bytes for choice in choices.values())


def _selections(model: Model, include: list[str] | None, exclude: list[str] | None) -> dict[str, Selection]:
    """Matches `include` and `exclude` to tensor names, by subfolder. Without `include`, only the top-level model's."""
    names = {}
    for folder, component in model.components.items():
        if include is None and folder != ROOT:  # Its weights need not be readable.
            names[folder] = list(component.tensors)
        else:
            names[folder] = [*names_of(component), *component.architecture.tied_heads]
    included: dict[str, set[str]] = {}
    for pattern in include or ():
        for folder, hits in match([pattern], names, "include").items():
            if hits:
                reached = _without_unnamed_parts(model.components[folder], pattern, folder, hits)
                included.setdefault(folder, set()).update(reached)
    excluded = match(exclude or (), names, "exclude")
    if include is None:
        return {ROOT: Selection(None, excluded[ROOT])}
    return {folder: Selection(included[folder], excluded[folder]) for folder in names if folder in included}


def _without_unnamed_parts(component: Component, pattern: str, folder: str, hits: set[str]) -> Iterable[str]:
    """Drops vision, audio and draft-head weights that an `include` pattern such as `q_proj` matches only by chance."""
    roles = {name: component.role(component.weights[name]) for name in hits if name in component.weights}
    apart = {name for name, role in roles.items() if role in (Role.TOWER, Role.DRAFT)}
    if not apart or all(role is Role.OTHER or name in apart for name, role in roles.items()):
        return hits
    matches = matcher(pattern, folder)
    unnamed = [component.weights[name] for name in apart if matches(component.roles.disguised(name))]
    return hits.difference(*((weight.name, *weight.tensors()) for weight in unnamed))


def _nothing_chosen(model: Model, choices: dict[str, _SchemeChoice]) -> RefusedError:
    for folder, choice in choices.items():
        if choice.unfit:
            first = choice.unfit[0]
            return RefusedError(
                f"{choice.scheme.name} can hold none of the chosen weights. For {key_of(folder, first.name)}, of shape "
                f"{list(first.shape)}: {choice.left_alone[first.name]}. {choice.advice or GENERAL_ADVICE}"
            )
    subfolders = [folder for folder in model.components if folder != ROOT]
    hint = "Check include and exclude."
    if subfolders and not model.root.tensors:
        hint = f"Name a component, as in include='{subfolders[0]}/*'."
    return RefusedError(f"There is no linear weight to quantize. {hint}")


def _refuse_quantized(component: Component, selection: Selection) -> None:
    again = {
        name: weight.format.name
        for name, weight in component.quantized.items()
        if not selection.reason_to_skip([name, *weight.stored_names()])
    }
    if again:
        raise RefusedError(
            f"The checkpoint is already quantized ({some(dict.fromkeys(again.values()))}: {some(again, 2)}). "
            "Call dequantize (--dequantize) first, or include only weights that are still dense."
        )
    if unscaled := unscaled_fp8(component):
        raise RefusedError(f"{some(unscaled)} is already FP8, without a scale. Call cast (--cast bfloat16) first.")
