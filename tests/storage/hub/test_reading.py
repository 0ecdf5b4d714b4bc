import json
import logging
import os
import pickle
import select
import socket
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch
from huggingface_hub import constants, snapshot_download
from hypothesis import given, settings
from hypothesis import strategies as st

from lazyckpt import Checkpoint, JobError, RefusedError, save_all
from lazyckpt.api.saving import plan_together
from lazyckpt.storage import scratch
from lazyckpt.storage.hub import client, connections
from lazyckpt.storage.hub.blocks import BlockCache
from lazyckpt.storage.hub.rereading import RereadCache
from lazyckpt.storage.locate import locate
from tests.inference.support import random_ids
from tests.storage.hub.loopback import READ_TOKEN, SIGNATURE, TOKEN, LoopbackHub
from tests.storage.hub.routes import Answer
from tests.support import assert_same_bits, computed, read_files, read_tensors, weights, write_checkpoint

NAME = "model.layers.0.mlp.up_proj.weight"


def downloaded(hub):
    return sum(request.sent for request in hub.seen("download"))


def test_opening_reads_headers_and_a_slice_reads_its_rows(hub, source):
    hub.page_size = 3
    checkpoint = Checkpoint.open("org/model")
    assert len(hub.seen("download")) == 3 and downloaded(hub) <= 3 * 2**16
    hub.requests.clear()
    assert_same_bits(checkpoint[NAME][100:110].torch(), read_tensors(source)[NAME][100:110])
    assert [request.route for request in hub.requests] == ["download"] and downloaded(hub) == 10 * 256 * 2


def test_a_save_asks_for_ranges_only_and_resolves_each_file_once(hub, source, tmp_path):
    report = Checkpoint.open("org/model").quantize("fp8").save(tmp_path / "out")
    Checkpoint.open(source).quantize("fp8").save(tmp_path / "local")
    found, expected = read_files(tmp_path / "out"), read_files(tmp_path / "local")
    assert json.loads(found.pop("lazyckpt.json"))["source"]["revision"] == hub.repos["org/model"].branches["main"]
    assert b"base_model: org/model" in found.pop("README.md")  # A local source has no id for a card to name.
    assert found.items() < expected.items() and len(found) == len(expected) - 2
    assert all("range" in request.headers for request in hub.seen("download"))
    heads = [request for request in hub.seen("resolve") if request.method == "HEAD"]
    assert len({request.path for request in heads}) == len(heads)
    assert not any("range" in request.headers for request in heads)
    size = sum(tensor.nbytes for tensor in read_tensors(source).values())
    assert size <= report.plan.download_bytes < 1.01 * size and not read_files(tmp_path / "home")


def test_many_small_tensors_share_requests(hub, tmp_path):
    tensors = {f"t{number}": weights(1000, seed=number) for number in range(2000)}
    hub.add("org/small", write_checkpoint(tmp_path / "small", tensors))
    Checkpoint.open("org/small").cast("float32").save(tmp_path / "out")
    assert_same_bits(read_tensors(tmp_path / "out"), {name: tensor.float() for name, tensor in tensors.items()})
    assert len(hub.seen("download")) < 20 and downloaded(hub) < 5_000_000


def test_a_branch_that_moves_does_not_change_what_is_read(hub, source, tmp_path):
    checkpoint = Checkpoint.open("org/model")
    other = write_checkpoint(tmp_path / "other", {"x": weights(4)})

    def move_and_expire():
        hub.add("org/model", other)
        hub.grants.clear()

    hub.fail("download", move_and_expire, after=1)
    checkpoint.save(tmp_path / "out")
    assert_same_bits(read_tensors(tmp_path / "out"), read_tensors(source))
    assert list(Checkpoint.open("org/model")) == ["x"]


def test_revisions_subfolders_lone_files_and_renamed_repos(hub, source):
    files = {f"a b/{path}": data for path, data in read_files(source).items()}
    commit = hub.add("org/model", files, branch="refs/pr/2")
    hub.renamed["org/former"] = "org/model"
    expected = read_tensors(source)
    for address, options in [
        ("hf://org/model@refs/pr/2/a b", {}),
        ("org/model", {"revision": commit, "subfolder": "a b"}),
        ("org/former", {}),
    ]:
        assert_same_bits(Checkpoint.open(address, **options)[NAME].torch(), expected[NAME])
    folder, entry = locate("hf://org/model/model-00001-of-00003.safetensors")
    assert list(folder.names) == [entry] and folder.neighbour("config.json") and not folder.neighbour("absent")


def test_a_header_whose_length_is_not_a_multiple_of_eight(hub):
    values = np.arange(50_000, dtype=np.float32)
    text = json.dumps({"x": {"dtype": "F32", "shape": [len(values)], "data_offsets": [0, values.nbytes]}}).encode()
    text += b" " * ((3 - len(text)) % 8)
    hub.add("org/odd", {"model.safetensors": len(text).to_bytes(8, "little") + text + values.tobytes()})
    assert_same_bits(computed(Checkpoint.open("org/odd").cast("float16")), {"x": torch.from_numpy(values).half()})


@pytest.mark.parametrize("route", ["info", "tree", "resolve", "download"])
@pytest.mark.parametrize("fault", [429, 500, 503, "reset", "stall", "short", "cut", "stall-body"])
def test_passing_faults_end_in_the_right_bytes(hub, tmp_path, monkeypatch, route, fault):
    monkeypatch.setattr(client, "STALL_SECONDS", 0.3)
    tensors = {"x": weights(300, 300)}
    hub.add("org/model", write_checkpoint(tmp_path / "model", tensors, {"dtype": "bfloat16"}))
    hub.fail(route, fault, times=2, after=int(route in ("download", "resolve")))
    assert_same_bits(computed(Checkpoint.open("org/model")), tensors)
    assert hub.next_fault(route) is None


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (500, r"after 3\d minutes.*HTTP 500"),
        ("short", "after 8 attempts.*too short"),
        (403, "refused"),
        ("ignore-range", "ignored the range"),
        (Answer(206, b"x" * 512, {"content-range": "bytes 0-511/999"}), "ignored the range"),
    ],
)
def test_lasting_faults_name_the_file_and_no_secret(hub, source, tmp_path, caplog, fault, message):
    caplog.set_level(logging.DEBUG)
    checkpoint = Checkpoint.open("org/model")
    hub.fail("download", fault, times=10_000)
    with pytest.raises(JobError, match=rf"org/model/model-0000\d-of-00003.safetensors.*{message}") as failure:
        checkpoint.save(tmp_path / "out")
    assert SIGNATURE not in str(failure.getrepr(style="native")) + caplog.text and not (tmp_path / "out").exists()


def test_each_refusal_has_its_own_message(hub, source):
    hub.add("org/private", source, private=True)
    hub.add("org/gated", source, gated=True)
    for address, token, message in [
        ("org/private", False, "private or does not exist, and no token"),
        ("org/gated", False, "is gated"),
        ("org/gated", READ_TOKEN, "is gated"),
        ("org/absent", None, "neither a local path nor a Hub repo"),
        ("org/model", "expired", "rejected the token"),
        ("org/model", "two\nlines", "stray characters"),
        ("org/model@absent", None, "no such branch"),
        ("hf://org/model/absent", None, "no files there"),
    ]:
        with pytest.raises(RefusedError, match=message):
            Checkpoint.open(address, token=token)


def test_access_that_ends_in_mid_run_leaves_the_job_resumable(hub, source):
    checkpoint = Checkpoint.open("org/model", token=READ_TOKEN)
    hub.repos["org/model"].gated = True
    hub.grants.clear()
    with pytest.raises(JobError, match=r"is gated.*resume"):
        checkpoint[NAME].numpy()


def test_the_token_goes_to_the_hub_alone_and_a_login_stays_on_its_machine(hub, source):
    hub.add("org/private", source, private=True, gated=True)
    checkpoint = Checkpoint.open("org/private")
    computed(checkpoint)
    assert {(request.host, request.token) for request in hub.requests} == {("127.0.0.1", TOKEN), ("localhost", "")}
    pickled = pickle.dumps(checkpoint[NAME]._node)
    assert TOKEN.encode() not in pickled and SIGNATURE.encode() not in pickled


@pytest.mark.parametrize("listing", [{"a": 1}, [{"type": "file"}], [{"type": "file", "path": "../x", "size": 1}]])
def test_a_strange_listing_is_a_clear_error(hub, source, listing):
    hub.fail("tree", Answer(body=listing))
    with pytest.raises((JobError, RefusedError), match=r"not understood|leaves the repo"):
        Checkpoint.open("org/model")


def test_the_local_cache_and_offline_mode(hub, source, monkeypatch):
    snapshot_download("org/model")
    hub.requests.clear()
    assert_same_bits(computed(Checkpoint.open("org/model")), read_tensors(source))
    assert {request.route for request in hub.requests} == {"info", "tree"}
    pickled = pickle.dumps(locate("org/model")[0].file("config.json"))

    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_same_bits(computed(Checkpoint.open("org/model")), read_tensors(source))
    with pytest.raises(RefusedError, match="not in the local cache"):
        Checkpoint.open("org/other")
    assert not hub.requests
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(source / "another machine"))
    assert pickle.loads(pickled).remote


@pytest.mark.parametrize("room", [True, False])
def test_a_second_pass_reads_from_disk_when_there_is_room(hub, source, tmp_path, monkeypatch, room):
    monkeypatch.setattr(scratch, "free_bytes", lambda: 10**9 * room)
    checkpoint = Checkpoint.open("org/model").select("*.mlp.*").quantize("nvfp4")
    hub.requests.clear()
    plan = checkpoint.save(tmp_path / "out", threads=3).plan
    Checkpoint.open(source).select("*.mlp.*").quantize("nvfp4").save(tmp_path / "local")
    assert_same_bits(read_tensors(tmp_path / "out"), read_tensors(tmp_path / "local"))
    assert downloaded(hub) == 6 * 768 * 256 * 2 * (1 if room else 2) == pytest.approx(plan.download_bytes, abs=2000)
    assert not next(iter(checkpoint._model.sources)).snapshot.reread_cache._ranges


DATA = np.random.default_rng(0).bytes(9 * 2**20)
PLACES = st.integers(0, len(DATA) // 2**16 - 3).map(lambda number: number * 2**16 + number % 3)


@settings(max_examples=40)
@given(st.lists(st.tuples(st.booleans(), st.one_of(PLACES, st.integers(0, 9)), st.integers(1, 2**17)), max_size=60))
def test_any_reads_through_the_caches_give_the_right_bytes(tmp_path_factory, steps):
    def fetch(offset, buffer):
        buffer[:] = DATA[offset : offset + len(buffer)]

    blocks, reread_cache = BlockCache(), RereadCache()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path_factory.getbasetemp()))
        for announce, offset, length in steps:
            if announce:
                reread_cache.expect("file", offset, 4 * length)
            first, second = memoryview(bytearray(length)), memoryview(bytearray(length))
            blocks.read_into("file", len(DATA), offset, first, fetch)
            reread_cache.read_into("file", offset, second, fetch)
            assert first.obj == second.obj == DATA[offset : offset + length]


def test_two_passes_at_once_download_each_byte_once_whatever_their_chunks(hub):
    cache, fetched, buffers = RereadCache(), [], []
    cache.expect("file", 0, 300)
    second_pass = threading.Thread(target=lambda: (read(0, 200), read(200, 300)))

    def fetch(offset, buffer):
        fetched.append((offset, offset + len(buffer)))
        if len(fetched) == 1:
            second_pass.start()
            second_pass.join(0.2)  # It has to wait for this download.
        buffer[:] = DATA[offset : offset + len(buffer)]

    def read(start, stop):
        cache.read_into("file", start, buffer := memoryview(bytearray(stop - start)), fetch)
        buffers.append(buffer.obj == DATA[start:stop])

    read(50, 150)
    second_pass.join()
    read(0, 50)
    read(150, 300)
    assert fetched == [(50, 150), (0, 50), (150, 200), (200, 300)] and buffers == [True] * 5
    assert not cache._ranges


class _Tunnel(BaseHTTPRequestHandler):
    def do_CONNECT(self):
        self.server.seen.append((self.path.partition(":")[0], self.headers["proxy-authorization"]))
        with socket.create_connection(("127.0.0.1", int(self.path.partition(":")[2]))) as far:
            self.send_response(200)
            self.end_headers()
            other = {far: self.connection, self.connection: far}
            while (ready := select.select(other, [], [], 10)[0]) and (data := ready[0].recv(2**16)):
                other[ready[0]].sendall(data)

    def log_message(self, *arguments):
        pass


def test_tls_is_verified_and_passes_through_a_proxy(hub, source, tmp_path, monkeypatch, request):
    pem = tmp_path / "hub.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=hub -days 1 -addext"
    names = "subjectAltName=DNS:localhost,IP:127.0.0.1"
    subprocess.run([*command.split(), names, "-keyout", tmp_path / "key", "-out", pem], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem, tmp_path / "key")
    request.addfinalizer(connections._tls_context.cache_clear)
    with LoopbackHub(tls=tls) as secure, ThreadingHTTPServer(("127.0.0.1", 0), _Tunnel) as proxy:
        proxy.seen, proxy.block_on_close = [], False
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        secure.add("org/model", source)
        monkeypatch.setattr(constants, "ENDPOINT", secure.url)
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("https_proxy", f"http://a:b@127.0.0.1:{proxy.server_port}")
        with pytest.raises(JobError, match="certificate is not trusted"):
            Checkpoint.open("org/model")
        monkeypatch.setenv("SSL_CERT_FILE", str(pem))
        connections._tls_context.cache_clear()
        assert_same_bits(computed(Checkpoint.open("org/model")), read_tensors(source))
        assert set(proxy.seen) == {("127.0.0.1", "Basic YTpi"), ("localhost", "Basic YTpi")}
        proxy.shutdown()


@pytest.mark.parametrize(
    ("route", "body"),
    [
        *(("info", body) for body in ([], {}, {"sha": 5}, {"sha": None}, b"<html>")),
        *(("tree", [{"type": "file", "path": "model.safetensors", "size": 9} | change])
          for change in ({"size": "9"}, {"size": -1}, {"size": None}, {"path": 5}, {"lfs": 3}, {"lfs": {}})),
        ("tree", [None]),
    ],
    ids=str,
)  # fmt: skip
def test_a_strange_answer_is_a_clear_error(hub, source, route, body):
    from tests.storage.hub.routes import Answer

    hub.fail(route, Answer(body=body), times=100)
    with pytest.raises((JobError, RefusedError)):
        Checkpoint.open("org/model")


def test_check_lists_a_repos_missing_tensors_from_its_headers(hub, source):
    checkpoint = Checkpoint.open("org/model")
    hub.requests.clear()
    assert checkpoint.check().loaders["transformers"] == "loads"
    assert checkpoint.drop(NAME).check().tensors["missing"] == [NAME]
    assert not hub.requests


@pytest.mark.filterwarnings("ignore:There is no tensor for")
@pytest.mark.parametrize(("formats", "reads"), [(["int4"], 3), (["nvfp4"], 4), (["int4", "int8"], 4)])
def test_the_plan_counts_how_often_gptq_downloads_the_weights(hub, source, tmp_path, formats, reads):
    model = Checkpoint.open("org/model")
    options = {"method": "gptq", "calibration": random_ids()}
    outputs = {tmp_path / name: model.quantize(name, **options).select("*_proj.*") for name in formats}
    hub.requests.clear()
    plan = plan_together(outputs, {})[1].check()
    save_all(outputs)
    size = sum(tensor.nbytes for tensor in read_tensors(source).values())
    assert round(plan.download_bytes / size) == round(downloaded(hub) / size) == reads
