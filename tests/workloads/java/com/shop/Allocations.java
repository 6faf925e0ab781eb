package com.shop;

import java.util.ArrayList;
import java.util.List;

/** Allocates gigabytes in three ways between two gates: small objects, lists that grow, and arrays that fit no thread's buffer. */
public final class Allocations {
    private static volatile Object kept;

    private Allocations() {}

    private static void makeLabels(int round) {
        kept = new StringBuilder("order ").append(round).toString();
    }

    private static void growLists() {
        List<Object> list = new ArrayList<>();
        for (int item = 0; item < 100; item++) {
            list.add(list);
        }
        kept = list;
    }

    private static void fillBuffers() {
        kept = new byte[3_000_000];
    }

    private static void gate(String line) throws java.io.IOException {
        System.out.println(line);
        System.in.read();
    }

    public static void main(String[] words) throws java.io.IOException {
        gate("ready");
        java.util.Random random = new java.util.Random(1);
        for (int round = 0; round < 20_000_000; round++) {
            makeLabels(round);
            if (random.nextInt(16) == 0) {
                growLists();
            }
            if (random.nextInt(40_000) == 0) {
                fillBuffers();
            }
        }
        gate("0");
    }
}
