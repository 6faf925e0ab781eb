// Functions whose shares of the time are known: `total` has three parts, and `tax` one.

function spin(turns) {
  let total = 0;
  for (let turn = 0; turn < 20 * turns; turn++) {
    total = (total + turn * 3) % 7;
  }
  return total;
}

class Cart {
  turns = 1000;

  total() {
    return spin(this.turns) + spin(this.turns) + spin(this.turns); // total's line
  }

  tax() {
    return spin(this.turns);
  }

  checkout() {
    // Rounds of one length could fall into step with the samples.
    this.turns = 500 + ((this.turns + 118) % 1000);
    return this.total() + this.tax();
  }
}

module.exports = { Cart, spin };
