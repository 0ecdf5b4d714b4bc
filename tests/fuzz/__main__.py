import argparse
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "kernels"))

from tests.fuzz import all_targets, trials

MEMORY_ROOM = 512 << 20
HANG_CPU_SECONDS = 10


def hang(*_):
    raise RuntimeError(f"one input took more than {HANG_CPU_SECONDS} CPU seconds")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("target", nargs="?")
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--list", action="store_true")
    arguments = parser.parse_args()
    targets = all_targets()
    if arguments.list or not arguments.target:
        print("\n".join(targets))
        return 0

    folder = Path(tempfile.mkdtemp(prefix=f"fuzz-{arguments.target}-"))
    (folder / "work").mkdir()
    faults, start = set(), time.monotonic()
    signal.signal(signal.SIGPROF, hang)
    for count, (data, error) in enumerate(trials(targets[arguments.target], folder / "work", arguments.seed), start=1):
        signal.setitimer(signal.ITIMER_PROF, HANG_CPU_SECONDS)
        if count == 1:  # The seeds have loaded every library by now.
            size = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_DATA, (size + MEMORY_ROOM, size + MEMORY_ROOM))
        if error is not None:
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "/lazyckpt/" in frame.filename]
            place = (type(error), *((frame.filename, frame.lineno) for frame in frames[-1:]))
            if place not in faults:
                faults.add(place)
                (folder / f"fault-{len(faults)}").write_bytes(data)
                print(
                    folder / f"fault-{len(faults)}", *traceback.format_exception(error, limit=-3), sep="\n", flush=True
                )
        if time.monotonic() - start > arguments.seconds:
            break
    signal.setitimer(signal.ITIMER_PROF, 0)
    shutil.rmtree(folder / "work" if faults else folder)
    print(f"{arguments.target}: {count} inputs in {time.monotonic() - start:.0f} s, {len(faults)} kinds of fault")
    return bool(faults)


sys.exit(main())
