# frozen_string_literal: true

# Methods whose shares of the time are known: `total` has three parts, and `tax` one.
class Cart
  def self.spin(turns)
    total = 0
    left = 2 * turns
    total += left * left % 7 while (left -= 1).positive?
    total
  end

  def initialize
    @turns = 1000
  end

  def total
    Cart.spin(@turns) + Cart.spin(@turns) + Cart.spin(@turns) # total's line
  end

  def tax
    Cart.spin(@turns)
  end

  def checkout
    # Rounds of one length could fall into step with the samples.
    @turns = 500 + ((@turns + 118) % 1000)
    total + tax
  end
end
