"""Functions whose shares of the time are known: `Cart.total` has three parts, and `Cart.tax` one."""


def spin(turns: int) -> int:
    total = 0
    for turn in range(turns):
        total += turn * turn
    return total


class Cart:
    def total(self) -> int:
        return spin(1000) + spin(1000) + spin(1000)  # total's line

    def tax(self) -> int:
        return spin(1000)

    def checkout(self) -> int:
        return self.total() + self.tax()
