"""Learns how vLLM serves a model class, from its registry and by loading tiny models. For vLLM's process only."""

import json
import re
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import torch
from transformers.utils.quantization_config import QuantizationMethod

from lazyckpt.architectures.names import kind_of, numbered_as
from lazyckpt.architectures.served import EXPERTS, LINEAR, served_from
from lazyckpt.formats.conventions.vllm_layers import source_module
from tests.loaders.vllm import on_cpu
from tests.support import read_config, read_tensors
from tools.vllm_experts import learn_experts, stack_endings

# isort: split
# Only after `on_cpu` can vLLM be imported.
import vllm
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS, get_quantization_config
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from vllm.model_executor.layers.quantization.dequant_linear import DequantLinearMethod
from vllm.model_executor.models import registry

# With this config vLLM asks about each layer that it can quantize, and is told that the layer is dense.
_NOTHING_QUANTIZED = {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {}}
_FIRST_MARK = 0x4300  # The bits of 128 in bfloat16, which is more than any weight holds.
_OF_NO_MATRIX = re.compile(r"LayerNorm|weight_[gv]\b|_scale(?!_inv)|_zero_point")


class _Question(NamedTuple):
    """What vLLM looks for in the quantization config as it builds a layer."""

    name: str
    parts: list[str]
    only_fp8: bool = False


def _leaf(name):
    return name.rpartition(".")[2]


def facts():
    taken_over = [method.value for method in QuantizationMethod if _is_taken_over(method.value)]
    return {"version": vllm.__version__, "quantization methods": sorted({*QUANTIZATION_METHODS, *taken_over})}


def _is_taken_over(method):
    """Whether one of vLLM's methods also reads configs that name this one."""
    readers = {get_quantization_config(name) for name in QUANTIZATION_METHODS}
    return any(reader.override_quantization_method({"quant_method": method}, None) for reader in readers)


def class_names():
    return sorted(registry.ModelRegistry.models.keys() - registry._SPECULATIVE_DECODING_MODELS.keys())


def declared(name):
    """What a class says of itself without being built. Some need a GPU's libraries even to be imported."""
    try:
        model_class = registry.ModelRegistry.models[name].load_model_cls()
    except (ImportError, AttributeError, NotImplementedError):
        return {}
    return {"joins": _joins(getattr(model_class, "packed_modules_mapping", None))}


def learned(folder):
    """The record of the class of the tiny dense model in `folder`."""
    tensors = dict(sorted(read_tensors(folder).items()))
    asked = {}
    mappers = []
    ask = CompressedTensorsConfig.get_quant_method

    def note_question(config, layer, prefix):
        leaf = _leaf(prefix)
        asked[layer] = _Question(prefix, list(config.packed_modules_mapping.get(leaf, [leaf])))
        return ask(config, layer, prefix)

    def note_decoding(layer):
        if layer in asked:
            asked[layer] = asked[layer]._replace(only_fp8=True)
        return False

    with (
        patch.object(DequantLinearMethod, "wrap", note_decoding),
        tempfile.TemporaryDirectory() as copy,
        patch.object(CompressedTensorsConfig, "get_quant_method", note_question),
        patch.object(CompressedTensorsConfig, "apply_vllm_mapper", lambda _, mapper: mappers.append(mapper)),
    ):
        shutil.copytree(folder, copy, dirs_exist_ok=True)
        Path(copy, "config.json").write_text(
            json.dumps(read_config(folder) | {"quantization_config": _NOTHING_QUANTIZED})
        )
        config = on_cpu.configure(copy)
        with on_cpu.built(config) as model:
            record = {
                "renames": [rule for mapper in mappers for rule in _rules(mapper)],
                "joins": _joins(config.quant_config.packed_modules_mapping),
            }
            study = _Study(model, tensors, asked, served_from("", record))
            study.check_renames(mappers)
            return record | study.record()


def _joins(mapping):
    return {name: list(parts) for name, parts in sorted((mapping or {}).items()) if list(parts) != [name]}


def _rules(mapper):
    rules = [rule for renaming in mapper.orig_to_new_renaming for rule in _rules_of_transformers(renaming)]
    rules += [["pattern", pattern.pattern, new] for pattern, new in mapper.orig_to_new_regex.items()]
    rules += [["part", old, new] for old, new in mapper.orig_to_new_substr.items()]
    rules += [["prefix", old, new] for old, new in mapper.orig_to_new_prefix.items()]
    rules += [["suffix", old, new] for old, new in mapper.orig_to_new_suffix.items()]
    return [rule for rule in rules if isinstance(rule[2], str) and not _OF_NO_MATRIX.search(rule[1])]


def _rules_of_transformers(renaming):
    for source in renaming.source_patterns:
        yield ["pattern", source.replace(".*.", r"\..*\."), renaming.target_patterns[0]]


class _Study:
    """Finds where each stored matrix lands, by filling it with a number of its own."""

    def __init__(self, model, tensors, asked, served):
        self._model = model
        self._tensors = tensors
        self._asked = asked
        self._served = served
        stacks = stack_endings(tensors)
        self._modules = {}
        for name, tensor in tensors.items():
            if tensor.is_floating_point() and (module := source_module(name, tensor.ndim, stacks)):
                self._modules.setdefault(module, []).append(name)
        bits = torch.arange(_FIRST_MARK, _FIRST_MARK + len(self._modules), dtype=torch.int16)
        self._marks = dict(zip(self._modules, bits.view(torch.bfloat16).tolist(), strict=True))

    def check_renames(self, mappers):
        for module in self._modules:
            theirs = module
            for mapper in mappers:
                theirs = mapper.map_name(theirs)
            if theirs != self._served.renamed(module):
                raise ValueError(f"vLLM renames {module} to {theirs}, and the rules to {self._served.renamed(module)}")

    def record(self):
        landings = self._landings()
        layers = {}
        record = {}
        # A kind that is joined in only some layers counts as joined.
        for (path, layer), modules in sorted(landings.items(), key=lambda item: -len(item[1])):
            sources = [kind_of(self._served.renamed(module)) for module in modules]
            if layers.keys().isdisjoint(sources) and (described := self._described(path, layer, modules, sources)):
                layers |= dict.fromkeys(sources, described)
                if isinstance(layer, RoutedExperts) and "experts" not in record:
                    record["experts"] = learn_experts(layer, modules[0], self._tensors, self._load)
        landed = {kind_of(self._served.renamed(module)) for modules in landings.values() for module in modules}
        kinds = {kind_of(self._served.renamed(module)) for module in self._modules}
        record["layers"] = list({id(layer): layer for _, layer in sorted(layers.items())}.values())
        record["dropped"] = sorted(kinds - landed)
        return record

    def _load(self, tensors):
        self._model.load_weights((name, tensor.clone()) for name, tensor in tensors.items())

    def _landings(self):
        """For each of vLLM's layers, the stored modules that fill it, in the order of their rows."""
        marked = dict(self._tensors)
        for module, names in self._modules.items():
            marked |= {name: torch.full_like(self._tensors[name], self._marks[module]) for name in names}
        self._load(marked)
        module_by_mark = {mark: module for module, mark in self._marks.items()}
        landings = {}
        for path, layer in self._model.named_modules():
            for parameter in layer.parameters(recurse=False):
                if parameter.ndim < 2 or not parameter.numel():
                    continue
                if parameter.is_floating_point() and parameter.isnan().all():
                    raise ValueError(f"the checkpoint leaves {path} unfilled")
                marks = parameter.data.flatten(1)[:, 0].tolist()
                if modules := [module_by_mark[mark] for mark in dict.fromkeys(marks) if mark in module_by_mark]:
                    landings.setdefault((path, layer), modules)
        return landings

    def _described(self, path, layer, modules, sources):
        """The table's entry for one of vLLM's layers. None if its name does not follow from those of its sources."""
        question = self._asked.get(layer)
        name = question.name if question else path
        if any(numbered_as(kind_of(name), self._served.renamed(module)) != name for module in modules):
            return None
        described = {"name": kind_of(name)}
        if sources != [described["name"]]:
            described["sources"] = sources
        if len(modules) > 1 and list(map(_leaf, modules)) != list(map(_leaf, sources)):
            described["stored_leaves"] = list(map(_leaf, modules))
        if question and question.parts != self._served.joins.get(_leaf(name), [_leaf(name)]):
            described["parts"] = question.parts
        if question and question.only_fp8:
            described["only_fp8"] = True
        if not question:
            described["quantizable"] = False
        elif (layer_class := _class_of(layer)) != LINEAR:
            described["layer_class"] = layer_class
        elif len(modules) == 1 and len(getattr(layer, "output_partition_sizes", ())) > 1:
            described["splits_source"] = True
        if (stray := self._stray(layer, modules)) != "fails":
            described["stray"] = stray
        return described

    def _stray(self, layer, modules):
        """What becomes of FP8 weights that are given to the layer, though it is dense."""
        names = [self._modules[module][0] for module in modules]
        if layer not in self._asked and self._decodes(layer, names):
            return "decoded"
        scales = {f"{name}_scale": torch.ones(len(self._tensors[name]), 1) for name in names}
        try:
            self._load(self._tensors | scales)
        except Exception:
            return "fails"
        return "ignored"

    def _decodes(self, layer, names):
        rows, columns = self._tensors[names[0]].shape[-2:]
        blocks = {
            names[0]: torch.ones(rows, columns).to(torch.float8_e4m3fn),
            f"{names[0]}_scale_inv": torch.full((-(-rows // 128), -(-columns // 128)), 3.0),
        }
        try:
            self._load(dict(sorted((self._tensors | blocks).items())))
        except Exception:
            return False
        return any(bool((parameter == 3).any()) for parameter in layer.parameters(recurse=False))


def _class_of(layer):
    if isinstance(layer, RoutedExperts):
        return EXPERTS
    return LINEAR if isinstance(layer, LinearBase) else type(layer).__name__
