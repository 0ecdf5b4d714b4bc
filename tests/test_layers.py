"""The rules that docs/architecture.md gives for what may depend on what."""

import ast
import graphlib
import re
from collections import defaultdict
from functools import cache
from pathlib import Path

import pytest

import lazyckpt
import lazyckpt_kernels
from lazyckpt.architectures import KNOWN

PACKAGE = Path(lazyckpt.__file__).parent
KERNELS = Path(lazyckpt_kernels.__file__).parent

# A layer may import from itself and from those after it.
LAYERS = [
    {"__main__"},
    {"cli"},
    {"__init__", "api"},
    {"reading"},
    {"steps"},
    {"inference"},
    {"engine"},
    {"cards"},
    {"loaders"},
    {"containers"},
    {"formats"},
    {"model"},
    {"namings"},
    {"architectures"},
    {"graph"},
    {"storage"},
    {"hazards", "results"},
    {"errors", "version"},
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}


@cache
def sources(root):
    return {path.relative_to(root): ast.parse(path.read_text()) for path in sorted(root.rglob("*.py"))}


def imports_of(tree):
    """Every module or name that is imported, inside functions too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def depth_of(imported):
    _, _, within = imported.partition(".")
    return DEPTH.get(within.partition(".")[0], DEPTH["__init__"])


def test_imports_point_down():
    upward = [
        f"{path} imports {imported}"
        for path, tree in sources(PACKAGE).items()
        for imported in imports_of(tree)
        if imported.partition(".")[0] == "lazyckpt" and depth_of(imported) < DEPTH[Path(path.parts[0]).stem]
    ]
    assert upward == []


class WithoutTypeChecking(ast.NodeTransformer):
    """Drops the imports that only annotations use, which never run."""

    def visit_If(self, node):
        return None if ast.unparse(node.test) == "TYPE_CHECKING" else self.generic_visit(node)


def test_no_modules_import_each_other_in_a_circle():
    paths = {
        ".".join(("lazyckpt", *path.with_suffix("").parts)).removesuffix(".__init__"): path for path in sources(PACKAGE)
    }
    graph = {}
    for module, path in paths.items():
        names = imports_of(WithoutTypeChecking().visit(ast.parse((PACKAGE / path).read_text())))
        graph[module] = {name if name in paths else name.rpartition(".")[0] for name in names} - {module}
    order = list(graphlib.TopologicalSorter(graph).static_order())  # It raises an error that names any circle.
    assert order.index("lazyckpt.errors") < order.index("lazyckpt.api.checkpoint")


def test_steps_import_no_engine():
    for path, tree in sources(PACKAGE / "steps").items():
        assert not any(name.startswith("lazyckpt.engine") for name in imports_of(tree)), path


@pytest.mark.parametrize(("word", "its_own"), [("gguf", "gguf|ggml|llama_cpp|storage/splits"), ("mlx", "mlx")])
def test_few_files_name_a_format_that_they_are_not_about(word, its_own):
    others = [path for path in sources(PACKAGE) if not re.search(its_own, path.as_posix())]
    naming = [str(path) for path in others if word in (PACKAGE / path).read_text().lower()]
    assert len(naming) <= 14, naming


def test_no_test_file_is_imported():
    for path, tree in sources(Path(__file__).parent).items():
        if path.parts[0] != "release":  # It imports relatively, so that it can be run beside an older release.
            assert [name for name in imports_of(tree) if re.match(r"tests\b.*\.test_", name)] == [], path


def test_codecs_know_no_convention():
    for path, tree in sources(PACKAGE / "formats" / "codecs").items():
        within_formats = [name for name in imports_of(tree) if name.startswith("lazyckpt.formats.")]
        assert all(name.startswith("lazyckpt.formats.codecs.") for name in within_formats), path


def test_the_kernels_import_nothing_from_the_package():
    imported = {name.partition(".")[0] for tree in sources(KERNELS).values() for name in imports_of(tree)}
    assert "lazyckpt" not in imported


def test_only_architectures_names_a_model_type():
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

    model_types = {*CONFIG_MAPPING_NAMES, *KNOWN}
    # One that is no ordinary word cannot be in a name, a message or a comment either.
    unmistakable = [name for name in model_types if re.search(r"[a-z]\d|\d_|_moe|^gpt", name)]
    mention = re.compile(rf"(?<![a-z0-9_])({'|'.join(map(re.escape, unmistakable))})(?![a-z0-9])")
    found = defaultdict(set)
    for path, tree in sources(PACKAGE).items():
        if path.parts[0] in ("architectures", "namings"):
            continue
        literals = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}
        if named := (literals & model_types).union(mention.findall((PACKAGE / path).read_text())):
            found[str(path)] = named
    assert found == {}


def test_each_public_class_name_has_one_meaning():
    homes = defaultdict(list)
    for path, tree in sources(PACKAGE).items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                homes[node.name].append(str(path))
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}
