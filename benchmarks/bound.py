"""The least that a job could take: every core reads its share of the inputs, and writes its share of as many bytes.

python -S bound.py OUTPUT_FOLDER OUTPUT_BYTES INPUT_FOLDER ...

It does no arithmetic, keeps one buffer in each core's cache, and gives each core a file of its own.
"""

import os
import sys
import threading

_PIECE = 1 << 19


def work(core: int, cores: int, inputs: list[str], output: str, size: int) -> None:
    buffer = memoryview(bytearray(_PIECE))
    for path in inputs:
        with open(path, "rb", buffering=0) as file:
            for offset in range(core * _PIECE, os.path.getsize(path), cores * _PIECE):
                os.preadv(file.fileno(), [buffer], offset)
    with open(f"{output}/{core}", "wb", buffering=0) as file:
        for done in range(0, size // cores, _PIECE):
            file.write(buffer[: size // cores - done])


def main(output: str, size: str, *folders: str) -> None:
    inputs = [entry.path for folder in folders for entry in os.scandir(folder)]
    cores = len(os.sched_getaffinity(0))
    os.mkdir(output)
    for core in range(cores):
        threading.Thread(target=work, args=(core, cores, inputs, output, int(size))).start()


if __name__ == "__main__":
    main(*sys.argv[1:])
