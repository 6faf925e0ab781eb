"""Functions whose shares of the time are known: `Cart.total` has three parts, and `Cart.tax` one."""


def spin(turns: int) -> int:
    total = 0
    for turn in range(turns):
        total += turn * turn
    return total


class Cart:
    turns: int = 1000

    def total(self) -> int:
        return spin(self.turns) + spin(self.turns) + spin(self.turns)  # total's line

    def tax(self) -> int:
        return spin(self.turns)

    def checkout(self) -> int:
        # Rounds of one length could fall into step with the samples.
        self.turns = 500 + (self.turns + 118) % 1000
        return self.total() + self.tax()
