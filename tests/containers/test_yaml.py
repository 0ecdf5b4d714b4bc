import pytest
from omegaconf import OmegaConf

from lazyckpt import RefusedError
from lazyckpt.containers.yamlfile import read_yaml
from lazyckpt.storage.source import MemorySource
from tests.containers.support import CONFIG

TEXT = (
    CONFIG
    + "name: modèle 模型\nday: 2024-01-02\nnone: ~\nblank:\nbase: &base {lr: 2e-4, a: 1}\nrun: {<<: *base, a: 2}\n"
)


def read(data):
    return read_yaml(MemorySource(data if isinstance(data, bytes) else data.encode(), "model_config.yaml"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_it_reads_as_omegaconf_does(encoding, newline):
    assert read(TEXT.replace("\n", newline).encode(encoding)) == OmegaConf.to_container(OmegaConf.create(TEXT))


def test_keys_are_text():
    assert read("0: a\non: b\nnull: c") == {"0": "a", "on": "b", "null": "c"}


def aliases(line):
    return "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {line.replace('@', f'*a{n}')}\n" for n in range(99))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (aliases("[@, @, @, @]"), "more than 1000000 values"),
        (aliases("{<<: [@, @]}"), "more than 1000000 values"),
        (aliases("[@]"), "more than 64 levels"),
        ("a: " + "[" * 100_000, "more than 64 levels"),
        ("a: &a [*a]", "within itself"),
        ("a: 1\nb: 2\na: 3", "'a' appears twice, again on line 3"),
        ("a: !!python/object/apply:os.getcwd []", "python/object"),
        ("a: 0x" + "f" * 5000, "too long"),
        ("a: !!int x", "not valid YAML"),
        ("a: !!bool x", "not valid YAML"),
        ("? [1]\n: 2", "not plain text"),
        ("a:\n\tb: 1", "line 2"),
        ("é: 1".encode("latin-1"), "not valid YAML"),
        ("- 1", "expected YAML names and values"),
        ("", "expected YAML names and values"),
        ("#" * 9_000_000, "the limit for YAML"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_refusals_name_the_file_and_the_cause(text, message):
    with pytest.raises(RefusedError, match=rf"model_config\.yaml.*{message}"):
        read(text)
