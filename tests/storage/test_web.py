"""Sources at http:// URLs, and the logins that any URL may hold."""

import base64
import functools
import pickle
import re
import threading
import zlib
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lazyckpt import Checkpoint, JobError, LazyCkptError, RefusedError, verify_checksums
from lazyckpt.storage.credentials import hide_credentials, without_credentials
from lazyckpt.storage.locate import locate
from lazyckpt.storage.remote import retry, web
from tests.storage.hub.conftest import FastClock
from tests.support import assert_same_bits, computed, read_files, read_tensors


class Handler(SimpleHTTPRequestHandler):
    """Python's own file server, to which the server's settings add ranges, a login and faults."""

    def log_message(self, *arguments):
        pass

    def list_directory(self, path):
        return super().list_directory(path) if self.server.lists else self.send_error(403)

    def do_GET(self):
        server = self.server
        if server.login and (self.headers["authorization"], self.path.partition("?")[2]) != server.login:
            return self.send_error(401)
        if server.faults:
            return self.send_error(server.faults.pop())
        path = Path(self.translate_path(self.path))
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("range", ""))
        if not (server.sends_ranges and asked and path.is_file()):
            return super().do_GET()
        data = path.read_bytes()
        if not (part := data[int(asked[1]) : int(asked[2]) + 1]):
            return self.send_error(416)
        self.send_response(206)
        self.send_header("content-range", f"bytes {asked[1]}-{int(asked[1]) + len(part) - 1}/{len(data)}")
        self.send_header("content-length", len(part))
        self.send_header("etag", f'"{zlib.crc32(data)}"')
        self.end_headers()
        return self.wfile.write(part)


class Server(ThreadingHTTPServer):
    request_queue_size = 64
    lists = sends_ranges = True
    login = faults = None

    def handle_error(self, request, address):
        """A client hangs up on a whole file when it has the part that it wants."""


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(retry, "clock", FastClock())
    with Server(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("sends_ranges", [True, False])
def test_one_file_is_read(server, llama, sends_ranges):
    server.sends_ranges = sends_ranges
    assert_same_bits(computed(Checkpoint.open(f"{server.url}/llama/model.safetensors")), read_tensors(llama))


@pytest.mark.parametrize("found_by", ["index page", "manifest", "usual names"])
def test_a_folder_gives_what_it_gives_on_a_disk(server, llama, tmp_path, found_by):
    (llama / "tokenizer.model").write_text("x")
    (llama / "merges.txt").touch()
    if found_by != "usual names":
        (llama / "additional_chat_templates").mkdir()
        (llama / "additional_chat_templates" / "é #1.jinja").write_text("x")
    Checkpoint.open(llama).save(tmp_path / "a b", max_shard_size="300kB")
    if found_by != "manifest":
        (tmp_path / "a b" / "lazyckpt.json").unlink()
    server.lists = found_by == "index page"
    Checkpoint.open(tmp_path / "a b").save(tmp_path / "expected")
    for number, ending in enumerate(["", "/", "/model.safetensors.index.json"]):
        Checkpoint.open(f"{server.url}/a%20b{ending}").save(tmp_path / f"out{number}")
        assert read_files(tmp_path / f"out{number}") == read_files(tmp_path / "expected")
    assert verify_checksums(f"{server.url}/out0").ok


def test_what_cannot_be_read_whole_is_refused(server, llama, monkeypatch):
    with pytest.raises(RefusedError, match="holds nothing"):
        Checkpoint.open(f"{server.url}/missing.safetensors")
    with pytest.raises(RefusedError, match="can only be read"):
        Checkpoint.open(llama).save(f"{server.url}/out")
    server.lists = server.sends_ranges = False
    (llama / "modules.json").write_text("[]")
    with pytest.raises(RefusedError, match="does not list"):
        Checkpoint.open(f"{server.url}/llama")
    monkeypatch.setattr(web, "_LARGEST_WITHOUT_RANGES", 1000)
    with pytest.raises(RefusedError, match="does not send ranges"):
        computed(Checkpoint.open(f"{server.url}/llama/model.safetensors"))


def test_a_passing_fault_is_outlasted_and_a_replaced_file_fails(server, llama, tmp_path):
    job = Checkpoint.open(f"{server.url}/llama")
    server.faults = [503, 500]
    assert_same_bits(computed(job), read_tensors(llama))
    weights = llama / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"x")
    with pytest.raises(JobError, match="changed after it was opened"):
        job.save(tmp_path / "out")


def test_a_login_and_a_signed_query_are_sent_and_never_kept(server, llama, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "kept" / "cache"))
    server.login = f"Basic {base64.b64encode(b'me:hush/hush').decode()}", "sig=hush"
    url = f"{server.url.replace('://', '://me:hush/hush@')}/llama?sig=hush"
    report = Checkpoint.open(url).save(tmp_path / "kept" / "out")
    assert_same_bits(read_tensors(tmp_path / "kept" / "out"), read_tensors(llama))
    assert not any(b"hush" in data for data in [*read_files(tmp_path / "kept").values(), str(report).encode()])
    on_a_worker = pickle.loads(pickle.dumps(locate(url)[0].file("config.json")))
    assert on_a_worker.read(0, 1) == b"{" and "hush" not in on_a_worker.label + on_a_worker.identity


@pytest.mark.parametrize("scheme", ["nosuchscheme", "NoSuchScheme", "simplecache::nosuchscheme", "hf"])
def test_no_message_shows_a_password(llama, scheme):
    url = f"{scheme}://me:hush1/hush2@127.0.0.1/model?sig=hush3"
    job = Checkpoint.open(llama)
    attempts = [Checkpoint.open, job.save, functools.partial(job.save, container="gguf")]
    for attempt in [*attempts, functools.partial(job.save, commit_message="a")]:
        with pytest.raises(LazyCkptError) as caught:
            attempt(url)
        assert "hush" not in str(caught.value)


@given(st.lists(st.sampled_from("/:@#=+%"), max_size=4), st.sampled_from(["", "?", "?sig=hush&by=a@b"]))
def test_a_password_may_hold_any_marks(marks, query):
    url = f"s3://me:{'hush'.join(['', *marks, ''])}@host:9000/a/b{query}"
    assert without_credentials(url) == "s3://host:9000/a/b"
    assert "hush" not in hide_credentials(f"bad port 'hush' in {url}", url)


@pytest.mark.parametrize("url", ["s3://bucket/model@v2/a", "http://host:80/a@b", "http://[::1]:80/a@b", "a@b?c"])
def test_a_location_without_a_login_is_shown_whole(url):
    assert without_credentials(url) == url


def test_a_server_that_refuses_every_range_fails_with_its_answer(server, llama):
    server.faults = [416] * 5000
    with pytest.raises(JobError, match="HTTP 416"):
        Checkpoint.open(f"{server.url}/llama/model.safetensors")
