"""Computes and sleeps in turn, and then prints how long each took by its own clock. It has the gates of `common.h`.

Its argument makes the rounds so many times longer, and fewer.
"""

import random
import sys
import time

from shop.cart import spin

SCALE = int(sys.argv[1])


def compute() -> None:
    spin(SCALE * random.randint(30_000, 90_000))


def fetch() -> None:
    time.sleep(SCALE * 0.007)


def parts() -> tuple[int, int]:
    computing = waiting = 0
    for _ in range(300 // SCALE):
        start = time.monotonic_ns()
        compute()
        middle = time.monotonic_ns()
        fetch()
        computing += middle - start
        waiting += time.monotonic_ns() - middle
    return computing, waiting


if __name__ == "__main__":
    print("ready", flush=True)
    sys.stdin.readline()
    print(*parts(), flush=True)
    sys.stdin.readline()
