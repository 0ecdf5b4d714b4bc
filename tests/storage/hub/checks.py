"""What several tests of uploads ask."""

import json

from lazyckpt import Checkpoint
from tests.support import read_files

SHARD = "600kB"


def convert(destination, source="org/model", **options):
    return Checkpoint.open(source).quantize("fp8").save(destination, **{"max_shard_size": SHARD} | options)


def assert_as_local(found, source, folder):
    """Only the card and the record of the source differ from a local run's."""
    convert(folder, source)
    expected = read_files(folder)
    assert found.keys() - {".gitattributes"} == expected.keys()
    for path in expected.keys() - {"README.md", "lazyckpt.json"}:
        assert found[path] == expected[path], path
    records = [json.loads(files["lazyckpt.json"])["files"] for files in (found, expected)]
    assert all(records[0][path] == records[1][path] for path in expected if path.endswith(".safetensors"))


def uploaded_bytes(hub):
    return sum(request.size for request in hub.seen("put_part", "put_xorb"))
