package com.shop;

/** Methods whose shares of the time are known: total has three parts, and tax one. */
final class Cart {
    private static volatile long sink;

    static void spin(int turns) {
        long value = sink;
        for (int turn = 0; turn < turns; turn++) {
            value = value * 6364136223846793005L + (value >>> 29) + turn;
        }
        sink = value;
    }

    void total() {
        spin(30_000); // total's line
    }

    void tax() {
        spin(10_000);
    }

    void checkout() {
        total();
        tax();
    }
}
