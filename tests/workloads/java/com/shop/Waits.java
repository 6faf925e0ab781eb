package com.shop;

import java.util.concurrent.BlockingQueue;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.ThreadLocalRandom;

/** The scenes of request_parts.c and locks.c. Its arguments are `parts`, `convoy` or `deadlock`, and a factor for the lengths of rounds. */
public final class Waits {
    private static final Object STOCK = new Object();
    private static final Object LEDGER = new Object();
    private static final BlockingQueue<Integer> WORK = new LinkedBlockingQueue<>();
    private static final CountDownLatch BOTH = new CountDownLatch(2);
    private static volatile int sink;
    private static int scale;

    private interface Step {
        void run() throws InterruptedException;
    }

    private Waits() {}

    static void repeatOnThread(Step step) {
        Thread thread = new Thread(() -> {
            try {
                while (true) {
                    step.run();
                }
            } catch (InterruptedException error) {
                throw new IllegalStateException(error);
            }
        });
        thread.setDaemon(true);
        thread.start();
    }

    static void compute() {
        Cart.spin(scale * ThreadLocalRandom.current().nextInt(500_000, 1_500_000));
    }

    static void fetch() throws InterruptedException {
        Thread.sleep(7 * scale);
    }

    static String parts() throws InterruptedException {
        long computing = 0;
        long waiting = 0;
        for (int round = 0; round < 300; round++) {
            long start = System.nanoTime();
            compute();
            long middle = System.nanoTime();
            fetch();
            computing += middle - start;
            waiting += System.nanoTime() - middle;
        }
        return computing + " " + waiting;
    }

    static void slowHolder() throws InterruptedException {
        synchronized (STOCK) {
            Thread.sleep(40 * scale);
        }
        Thread.sleep(2 * scale);
    }

    static void quickWaiter() throws InterruptedException {
        synchronized (STOCK) {
            sink++;
        }
        Thread.sleep(scale);
    }

    static void bystander() throws InterruptedException {
        Thread.sleep(40 * scale);
        WORK.put(1);
    }

    static void takeWork() throws InterruptedException {
        sink = WORK.take();
    }

    static String convoy() throws InterruptedException {
        for (int waiter = 0; waiter < 4; waiter++) {
            repeatOnThread(Waits::quickWaiter);
        }
        repeatOnThread(Waits::bystander);
        for (int round = 0; round < 50; round++) {
            slowHolder();
        }
        return "50";
    }

    static void take(Object first, Object second) throws InterruptedException {
        synchronized (first) {
            BOTH.countDown();
            BOTH.await();
            synchronized (second) {
                sink++;
            }
        }
    }

    static void reserve() throws InterruptedException {
        take(STOCK, LEDGER);
    }

    static void refund() throws InterruptedException {
        take(LEDGER, STOCK);
    }

    public static void main(String[] args) throws Exception {
        scale = Integer.parseInt(args[1]);
        repeatOnThread(Waits::takeWork);
        if (args[0].equals("deadlock")) {
            repeatOnThread(Waits::reserve);
            repeatOnThread(Waits::refund);
            BOTH.await();
            Thread.sleep(2000);
        }
        System.out.println("ready");
        System.in.read();
        System.out.println(args[0].equals("parts") ? parts() : convoy());
        System.in.read();
    }
}
