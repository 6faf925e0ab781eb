"""Between two gates, grows a list by 100 MB in small pieces, and makes and drops ten times as much elsewhere."""

import sys

PIECE = 1000
kept: list[bytes] = []


def gate(line: str) -> None:
    print(line, flush=True)
    sys.stdin.readline()


def remember(number: int) -> None:
    kept.append(number.to_bytes(PIECE - 56, "little"))


def render() -> int:
    return len(bytearray(b"x") * 50_000_000)


def main() -> None:
    gate("ready")
    for number in range(100_000_000 // PIECE):
        remember(number)
        if number % 5000 == 0:
            render()
    gate("0")


main()
