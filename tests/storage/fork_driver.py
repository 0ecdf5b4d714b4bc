"""Forks at a bad moment, and exits 0 if neither process suffers. It is a program of its own, with no other threads.

fork_driver.py SOURCE FOLDER save|compile|locks
"""

import os
import signal
import subprocess
import sys
import threading

from lazyckpt import Checkpoint, JobError
from lazyckpt.engine import materialize
from lazyckpt.storage.hub import connections
from lazyckpt.storage.staging import Staging

NAME = "model.layers.0.mlp.up_proj.weight"


def in_child(work):
    if (child := os.fork()) == 0:
        signal.alarm(60)  # Ends a hang.
        work()
        os._exit(0)
    return child


def assert_ends_well(child):
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0


def during_save(source, folder):
    """The child outlives a job that fails, and the parent resumes it."""
    reader, writer = os.pipe()
    children = []

    def fork_and_fail(staging, conclude):
        children.append(in_child(lambda: (staging.close(keep_progress=False), os.read(reader, 1))))
        raise JobError("stopped")

    publish, Staging.publish = Staging.publish, fork_and_fail
    try:
        Checkpoint.open(source).save(f"{folder}/out")
    except JobError:
        Staging.publish = publish
    try:
        assert Checkpoint.open(source).save(f"{folder}/out").resumed_files
    finally:
        os.write(writer, b"x")
    assert_ends_well(*children)


def during_compile(source, folder):
    os.environ["LAZYCKPT_KERNEL_CACHE"] = f"{folder}/kernels"
    compiling = threading.Event()
    start = subprocess.Popen
    subprocess.Popen = lambda *arguments, **options: compiling.set() or start(*arguments, **options)
    tensor = Checkpoint.open(source).cast("float16")[NAME]
    threading.Thread(target=tensor.numpy).start()
    compiling.wait()
    assert_ends_well(in_child(tensor.numpy))


def with_locks_held(source, folder):
    def read():
        Checkpoint.open(source).quantize("fp8")[NAME].numpy()
        connections._lock.acquire()

    with materialize._statistics._lock, materialize._unread_parts._lock, connections._lock:
        child = in_child(read)
    assert_ends_well(child)


if __name__ == "__main__":
    {"save": during_save, "compile": during_compile, "locks": with_locks_held}[sys.argv[3]](*sys.argv[1:3])
