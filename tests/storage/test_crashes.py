import signal
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.measure import checkout_environment, measure
from lazyckpt.cli import main
from tests.support import read_files

DRIVER = [sys.executable, Path(__file__).with_name("crash_driver.py")]


@pytest.mark.parametrize("mode", ["fresh", "exchange", "two-renames", "mount-point", "file", "file-in-ranges"])
def test_a_kill_at_every_step_leaves_the_old_output_or_the_new(tmp_path, mode):
    assert int(measure([*DRIVER, tmp_path, mode, "steps"]).stdout) > 20


def test_a_kill_at_fifty_random_moments(tmp_path):
    assert int(measure([*DRIVER, tmp_path, "exchange", "random"]).stdout) == 50


STALLING_COMMAND = """
import sys, threading
from lazyckpt.cli import main
from lazyckpt.storage.local.sink import FileSink
from lazyckpt.storage.journal import Journal

write, add = FileSink.write, Journal.add
FileSink.write = lambda sink, *rest: threading.Event().wait() if "00003-of" in sink._path else write(sink, *rest)
Journal.add = lambda journal, receipt: (add(journal, receipt), print("recorded", flush=True))
sys.exit(main())
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_even_a_stalled_job_and_the_same_command_resumes_it(llama, tmp_path, capsys, number):
    flags = ["--quantize", "fp8", "--max-shard-size", "60kB"]
    arguments = ["convert", str(llama), str(tmp_path / "out"), *flags]
    with subprocess.Popen(
        [sys.executable, "-c", STALLING_COMMAND, *arguments],
        env=checkout_environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as child:
        assert "recorded" in child.stdout.readline()
        assert main(arguments) == 2
        assert "Another job is writing" in capsys.readouterr().err
        child.send_signal(number)
        assert "interrupted" in child.communicate(timeout=60)[1]
    assert child.returncode == 130
    assert not (tmp_path / "out").exists()

    assert main(arguments) == 0
    assert "Resuming" in capsys.readouterr().err
    assert main(["convert", str(llama), str(tmp_path / "clean"), *flags]) == 0
    assert read_files(tmp_path / "out") == read_files(tmp_path / "clean")
