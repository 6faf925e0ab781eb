<?php

/**
 * Functions whose shares of the time are known: `Cart::total` has three parts, and `Cart::tax` one.
 */

namespace Shop;

function spin(int $turns): int
{
    $total = 0;
    for ($turn = 0; $turn < 8 * $turns; $turn++) {
        $total += $turn * $turn % 7;
    }
    return $total;
}

class Cart
{
    private int $turns = 1000;

    public function total(): int
    {
        return spin($this->turns) + spin($this->turns) + spin($this->turns); // total's line
    }

    public function tax(): int
    {
        return spin($this->turns);
    }

    public function checkout(): int
    {
        // Rounds of one length could fall into step with the samples.
        $this->turns = 500 + ($this->turns + 118) % 1000;
        return $this->total() + $this->tax();
    }
}
