"""A job waits out the Hub's bad times, on a clock that skips the waits."""

import threading

import pytest

from lazyckpt import Checkpoint, JobError, LazyCkptWarning
from lazyckpt.storage.hub import access
from lazyckpt.storage.remote import retry
from tests.storage.hub import routes
from tests.storage.hub.checks import assert_as_local, convert
from tests.storage.hub.repos import Blob
from tests.storage.hub.routes import Answer

HALF_AN_HOUR = 1800
EVERY_ROUTE = [route.__name__ for _, _, route in routes.HUB + routes.CDN]


@pytest.fixture(autouse=True)
def library_does_not_sleep(monkeypatch):
    """huggingface_hub makes a few attempts of its own first."""
    monkeypatch.setattr("huggingface_hub.utils._http.time", type("Time", (), {"sleep": lambda seconds: None}))


def go_down(hub, clock, at, after, fault, seconds=HALF_AN_HOUR):
    """From a request on, every route fails. Signed addresses have expired when it is over."""

    def while_down():
        return fault if clock.seconds < seconds else None

    def begin():
        hub.grants.clear()
        for route in EVERY_ROUTE:
            hub.fail(route, while_down, times=10**6)
        return fault

    hub.fail(at, begin, after=after)


@pytest.mark.parametrize(
    ("at", "after", "fault"),
    [("download", 4, 503), ("download", 4, "reset"), ("preupload", 2, 502), ("commit", 0, 503)],
)
def test_a_job_outlasts_half_an_hour_and_shows_the_wait(hub, source, tmp_path, clock, caplog, at, after, fault):
    go_down(hub, clock, at, after, fault)
    convert("hf://me/out", threads=1)
    assert HALF_AN_HOUR <= clock.seconds < HALF_AN_HOUR + 300 and len(hub.repos["me/out"].commits) == 2
    shown = [record.message for record in caplog.records if record.message.startswith("Waiting for the Hub")]
    assert 15 <= len(shown) <= 35 and "min of up to 35 min" in shown[-1]
    assert_as_local(hub.files("me/out"), source, tmp_path / "local")


@pytest.mark.parametrize("transfer", ["xet"], indirect=True)
@pytest.mark.parametrize(("route", "fault"), [("put_xorb", 503), ("put_xorb", "reset"), ("xet_token", 502)])
def test_a_stream_that_an_outage_breaks_is_sent_again(hub, source, transfer, tmp_path, clock, route, fault):
    def while_down():
        clock.seconds += 20  # Xet's own attempts take time too.
        return fault if clock.seconds < HALF_AN_HOUR else None

    hub.fail(route, while_down, after=2, times=10**6)
    reports = []
    convert("hf://me/out", progress=lambda done, total: reports.append(total - done))
    assert clock.seconds >= HALF_AN_HOUR and clock.pauses and min(reports) == reports[-1] == 0
    assert_as_local(hub.files("me/out"), source, tmp_path / "local")


def test_a_longer_outage_ends_the_job_and_it_resumes(hub, source, clock):
    go_down(hub, clock, "commit", 0, 503, seconds=10**9)
    with pytest.raises(JobError, match=r"after 3\d minutes.*HTTP 503"):
        convert("hf://me/out")
    hub.mend()
    report = convert("hf://me/out")
    assert len(report.resumed_files) == len(report.plan.files)


@pytest.mark.parametrize(("route", "fault"), [("info", "reset"), ("info", 503), ("download", "reset")])
def test_a_server_that_never_answered_fails_quickly(hub, source, clock, route, fault):
    hub.fail(route, fault, times=10**6)
    with pytest.raises(JobError, match="after 8 attempts"):
        Checkpoint.open("org/model")
    assert clock.seconds < 100  # Three files wait for half a minute, at worst in turn.


@pytest.mark.parametrize("transfer", ["xet"], indirect=True)
def test_xet_that_never_answered_fails_quickly(hub, source, transfer, clock):
    hub.fail("put_xorb", "reset", times=10**6)
    with pytest.raises(JobError, match="HF_HUB_DISABLE_XET"):
        convert("hf://me/out")
    assert not clock.pauses


def test_no_thread_waits_on_after_its_job_is_stopped(hub, source, tmp_path, monkeypatch):
    checkpoint = Checkpoint.open("org/model")
    monkeypatch.setattr(retry, "clock", retry.Clock())
    hub.fail("download", Answer(503, headers={"retry-after": "600"}))
    hub.fail("download", "ignore-range")
    earlier = set(threading.enumerate())
    with pytest.raises(JobError, match="ignored the range"):
        checkpoint.save(tmp_path / "out", threads=4)
    for thread in set(threading.enumerate()) - earlier:
        if thread.name == "lazyckpt":
            thread.join(30)
            assert not thread.is_alive()


@pytest.mark.parametrize(
    ("status", "headers", "seconds"),
    [
        (429, {"retry-after": "7"}, 7),
        (429, {"ratelimit": '"resolvers";r=0;t=7'}, 7),
        (503, {"retry-after": "1200"}, 1200),
        (503, {"retry-after": "99999999"}, 3600),
        (503, {"retry-after": "Wed, 21 Oct 2015 07:30:00 GMT"}, 120),
        (429, {"retry-after": "Wednesday, 21-Oct-15 07:30:00 GMT"}, 120),
        (429, {"retry-after": "Wed Oct 21 07:30:00 2015"}, 120),
        (429, {"retry-after": "Wed, 21 Oct 2015 07:00:00 GMT"}, 0),
        (429, {"retry-after": "soon"}, 0),
    ],
)
def test_a_wait_that_the_hub_asks_for_is_honoured(hub, source, clock, monkeypatch, status, headers, seconds):
    monkeypatch.setattr(hub._server.RequestHandlerClass, "date_time_string", lambda _: "Wed, 21 Oct 2015 07:28:00 GMT")
    hub.fail("resolve", Answer(status, headers=headers))
    assert len(Checkpoint.open("org/model")) and [int(pause) for pause in clock.pauses] == [seconds]


def test_a_full_quota_is_named_and_the_job_resumes_once_there_is_room(hub, source, transfer):
    hub.private_quota = 700_000
    with pytest.raises(JobError, match=r"storage quota.*100 GB.*Make the repo public") as failure:
        convert("hf://me/out", threads=1)
    assert "token" not in str(failure.value)
    hub.repos["me/out"].private = False
    assert convert("hf://me/out").resumed_files


@pytest.mark.parametrize(
    ("existing", "options", "account", "remedy"),
    [
        (None, {}, {}, "--no-private"),
        (None, {"private": False}, {}, None),
        (None, {}, {"isPro": True}, None),
        ("private", {"private": False}, {}, "make the repo public"),
        ("public", {}, {}, None),
    ],
)
def test_a_private_upload_beyond_the_free_quota_is_warned_of(
    hub, source, monkeypatch, existing, options, account, remedy
):
    job = Checkpoint.open("org/model")
    assert not job.explain("hf://me/out").warnings
    monkeypatch.setattr(access, "FREE_PRIVATE_BYTES", 1000)
    hub.account = account
    if existing:
        hub.add("me/out", {}, private=existing == "private")
    assert len(job.explain("hf://me/out", **options).warnings) == bool(remedy)
    if remedy:
        hub.fail("preupload", 400)
        with pytest.warns(LazyCkptWarning, match=f"free account.*{remedy}"), pytest.raises(JobError):
            job.save("hf://me/out", **options)


class Sparse(Blob):
    """A header, and then each byte is its position modulo 251."""

    def send(self, connection, start, stop):
        head = self.data[start:stop]
        connection.sendall(head + bytes(position % 251 for position in range(start + len(head), stop)))


def test_a_file_beyond_50_gb_is_read_by_ranges(hub):
    header = b'{"x":{"dtype":"U8","shape":[60000000,1000],"data_offsets":[0,60000000000]}}'
    header = len(header).to_bytes(8, "little") + header
    size = len(header) + 60 * 10**9
    hub.add("org/huge", {"model.safetensors": Sparse(header, large=True, size=size, sha256="0" * 64)})
    last_row = Checkpoint.open("org/huge")["x"][-1].numpy()
    assert last_row.tolist() == [position % 251 for position in range(size - 1000, size)]
    assert all("range" in request.headers for request in hub.seen("download"))
