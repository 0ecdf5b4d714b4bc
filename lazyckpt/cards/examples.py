"""The commands with which a card's reader downloads and runs a build."""

import posixpath
import shlex
from collections.abc import Iterator

from lazyckpt.cards import markdown
from lazyckpt.cards.build import Build
from lazyckpt.errors import printable
from lazyckpt.loaders import LOADERS, Outcome
from lazyckpt.loaders.usage import ModelKind, Usage
from lazyckpt.storage.addresses import HubAddress, is_on_hub


def examples(build: Build, kind: ModelKind) -> Iterator[str]:
    """Yields Markdown blocks that run a build in each loader that is known to load it."""
    if not build.files:
        return
    download, folder = _download(build)
    usage = Usage(
        printable(folder), [printable(posixpath.join(folder, path)) for path in build.files], kind, build.tags
    )
    loaders = [LOADERS[name] for name, outcome in build.loaders.items() if name in LOADERS and outcome == Outcome.LOADS]
    found = {loader.name: example for loader in loaders if (example := loader.example(usage))}
    if found and download:
        yield "Download it:"
        yield markdown.code_block(shlex.join(map(printable, download)), "sh")
    for name, example in found.items():
        yield f"With {name}:" if is_on_hub(build.place) else f"With {name}, in this folder:"
        yield markdown.code_block(example.code, example.language)


def _download(build: Build) -> tuple[list[str], str]:
    """The command that fetches a build, if its loaders cannot, and the repo id or the folder to give them."""
    if not is_on_hub(build.place):
        return [], "."
    address = HubAddress.parse(build.place)
    if not (address.revision or address.path or build.has_own_file):
        return [], address.repo
    folder = address.repo.partition("/")[2]
    command = ["hf", "download", address.repo, "--local-dir", folder]
    if address.revision:
        command.append(f"--revision={address.revision}")
    if build.has_own_file:
        paths = [posixpath.join(address.path, path) for path in build.files]
        command += ["--"] * any(path.startswith("-") for path in paths) + paths
    elif address.path:
        command.append(f"--include={address.path}/*")
    return command, f"./{folder}/{address.path}".rstrip("/")
