"""Plays the scene that its first argument names, for as many seconds of CPU time as the second gives.

Before and after that it prints a line and waits for one, like the gates of `common.h`.
"""

import asyncio
import ctypes
import hashlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import Any, Callable

from shop.cart import Cart, spin


def repeat(work: Callable[[], object]) -> None:
    end = time.thread_time() + float(sys.argv[2])
    while time.thread_time() < end:
        work()


def split() -> None:
    repeat(Cart().checkout)


def compare(_a: int, _b: int) -> int:
    return spin(2000) % 2


def callback() -> None:
    """The C library sorts, and calls back for each comparison."""
    comparison = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)(compare)
    numbers = (ctypes.c_int * 16)()
    library = ctypes.CDLL(None)

    def sort() -> None:
        library.qsort(numbers, ctypes.c_size_t(16), ctypes.c_size_t(4), comparison)

    repeat(sort)


def double(_value: float) -> int:
    return spin(200)


def vectorised() -> None:
    numpy = sys.modules["numpy"]
    each, values = numpy.frompyfunc(double, 1, 1), numpy.ones(100)
    repeat(lambda: each(values))


def produce() -> Iterator[int]:
    for _ in range(10):
        yield spin(1000)


async def leaf_task() -> int:
    return sum(item for item in produce())


async def root_task() -> list[int]:
    return [await leaf_task() for _ in range(50)]


def suspended() -> None:
    repeat(lambda: asyncio.run(root_task()))


def catch() -> Iterator[None]:
    while True:
        try:
            yield
        except KeyError:
            spin(1000)


def relay(inner: Iterator[None]) -> Iterator[None]:
    yield from inner


def thrown() -> None:
    """The exception passes two generators that do not run."""
    outer: Any = relay(relay(catch()))
    next(outer)
    repeat(lambda: outer.throw(KeyError()))


def hash_without_the_lock() -> None:
    data = bytes(1 << 20)
    repeat(lambda: hashlib.sha256(data))


def spin_with_the_lock() -> None:
    repeat(lambda: spin(1000))


def threads() -> None:
    started = [threading.Thread(target=work) for work in (hash_without_the_lock, spin_with_the_lock)]
    for thread in started:
        thread.start()
    for thread in started:
        thread.join()


def mark_0() -> int:
    return spin(2000)


def mark_1() -> int:
    return spin(2000)


def mark_2() -> int:
    return spin(2000)


def churn() -> None:
    """Each function is dropped before the next is made, and calls the mark that its number and its file's give."""
    numbers = iter(range(100_000, 1_000_000))

    def make_and_run() -> None:
        number = next(numbers)
        scope: dict[str, Any] = {"mark": (mark_0, mark_1, mark_2)[number % 3]}
        source = f"def made_{number}():\n    mark()\nmade_{number}()\n"
        exec(compile(source, f"made_{number}.py", "exec"), scope)  # noqa: S102
        scope.clear()

    repeat(make_and_run)


def descend(depth: int) -> None:
    if depth > 1:
        descend(depth - 1)
    else:
        split()


def deep() -> None:
    descend(500)


def größe() -> int:
    return 合計()


def 合計() -> int:
    return 𠮷野家()


def 𠮷野家() -> int:
    return spin(2000)


def unicode() -> None:
    repeat(größe)


def touch_stacks() -> None:
    """Before Armv8.1, eBPF cannot read a page that a forked child has not yet touched itself."""
    traceback.extract_stack()
    with open("/proc/self/maps") as mappings:
        addresses = next(line for line in mappings if line.endswith("[stack]\n")).split()[0]
    start, end = (int(address, 16) for address in addresses.split("-"))
    ctypes.string_at(start, end - start)


def forked() -> None:
    if os.fork() == 0:
        touch_stacks()
        split()
        os._exit(0)
    os.wait()


def wait_for_stock() -> None:
    threading.Event().wait(0.02)


def block() -> None:
    for _ in range(20):
        wait_for_stock()


def victim(spoil: Callable[[], None]) -> None:
    spoil()


def corrupt() -> None:
    """Overwrites each word of a running function's code object and frame in turn, and spins in C meanwhile."""
    library = ctypes.PyDLL(sys.argv[3])
    library.spoil.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_double]

    def spoil() -> None:
        frame = id(sys._getframe(1))
        if sys.version_info >= (3, 11):
            # A frame object begins with the object's header, its caller, and the address of the real frame.
            frame = ctypes.c_size_t.from_address(frame + object.__basicsize__ + 8).value
        code = victim.__code__
        for address, words in ((id(code), 20), (frame, 10), (id(code.co_name), 5)):
            library.spoil(address, words, float(sys.argv[2]) / 3)

    victim(spoil)


if __name__ == "__main__":
    if sys.argv[1] == "vectorised":
        __import__("numpy")
    print("ready", flush=True)
    sys.stdin.readline()
    globals()[sys.argv[1]]()
    print(flush=True)
    sys.stdin.readline()
