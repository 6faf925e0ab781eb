package com.shop;

import java.io.IOException;
import java.io.InputStream;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.TimeUnit;
import java.util.stream.IntStream;

/**
 * Plays the scene that its first argument names, for as many seconds as the second gives. Before and after that it prints a
 * line and waits for one, like the gates of common.h.
 */
public final class Scenes {
    private static double seconds;
    private static String library;
    private static volatile Object sink;
    private static int turn;

    private Scenes() {}

    static void repeat(Runnable work) {
        for (long end = System.nanoTime() + (long) (seconds * 1e9); System.nanoTime() < end; ) {
            work.run();
        }
    }

    static void split() {
        Cart cart = new Cart();
        repeat(() -> cart.checkout());
    }

    static native void callBack();

    static void calledBack() {
        Cart.spin(20_000);
    }

    static void callback() {
        System.load(library);
        repeat(Scenes::callBack);
    }

    /** Short calls, stubs, allocation and exceptions: most samples come in a frame that is being built or taken down. */
    static void bustle() {
        Map<String, List<Integer>> map = new HashMap<>();
        IntStream.range(0, 200).boxed().forEach(n -> map.computeIfAbsent("key" + n % 37, k -> new ArrayList<>()).add(n));
        sink = String.format("%s %.2f", map, Math.pow(++turn, 0.3)).toUpperCase().getBytes(StandardCharsets.UTF_16);
        try {
            sink = Integer.valueOf(map.keySet().iterator().next());
        } catch (NumberFormatException error) {
            sink = error;
        }
    }

    static void busy() {
        repeat(Scenes::bustle);
    }

    static void descend(int depth) {
        if (depth > 1) {
            descend(depth - 1);
        } else {
            Cart.spin(1_000_000);
        }
    }

    static void deep() {
        repeat(() -> descend(500));
    }

    static void größe() {
        合計();
    }

    static void 合計() {
        𠮷野家();
    }

    static void 𠮷野家() {
        Cart.spin(20_000);
    }

    static void unicode() {
        repeat(Scenes::größe);
    }

    /** It is loaded again and again, with another number in its own name and in its method's. */
    public static final class Made000000 implements Runnable {
        @Override
        public void run() {
            made000000();
        }

        private void made000000() {
            mark();
        }
    }

    public static void mark() {
        switch (turn % 3) {
            case 0:
                mark0();
                break;
            case 1:
                mark1();
                break;
            default:
                mark2();
        }
    }

    static void mark0() {
        Cart.spin(5_000);
    }

    static void mark1() {
        Cart.spin(5_000);
    }

    static void mark2() {
        Cart.spin(5_000);
    }

    /** Runs a new class until it is compiled, and drops it. It calls the mark that its number gives. */
    static void makeAndRun(String template) {
        byte[] bytes = template.replace("000000", "" + (300_000 + ++turn)).getBytes(StandardCharsets.ISO_8859_1);
        Class<?> made = new ClassLoader() {
            Class<?> define() {
                return defineClass(null, bytes, 0, bytes.length);
            }
        }.define();
        try {
            Runnable work = (Runnable) made.getConstructor().newInstance();
            for (int call = 0; call < 1_000; call++) {
                work.run();
            }
        } catch (ReflectiveOperationException error) {
            throw new IllegalStateException(error);
        }
        if (turn % 4 == 0) {
            System.gc();
        }
    }

    static void churn() throws IOException {
        try (InputStream in = Scenes.class.getResourceAsStream("Scenes$Made000000.class")) {
            String template = new String(in.readAllBytes(), StandardCharsets.ISO_8859_1);
            repeat(() -> makeAndRun(template));
        }
    }

    /** While it has no subclass, the compilers inline its method. Loading one throws that code away, also where it runs. */
    static class Price {
        int amount() {
            return 1;
        }
    }

    static final class Discount extends Price {
        @Override
        int amount() {
            return 2;
        }
    }

    static void quote(Price price, boolean isLast) {
        turn += price.amount();
        settle(isLast);
    }

    static void settle(boolean isLast) {
        if (isLast) {
            sink = new Discount();
            split();
        }
    }

    static void deoptimised() {
        Price price = new Price();
        for (int call = 200_000; call >= 0; call--) {
            quote(price, call == 0);
        }
    }

    static void climb(int depth) {
        if (depth > 1) {
            climb(depth - 1);
            return;
        }
        for (int call = 0; call < 20; call++) {
            Thread.yield();
            Cart.spin(200_000);
        }
    }

    /** Each yield moves the thread's frames to the heap, and only the innermost come back. */
    static void virtual() throws ReflectiveOperationException, InterruptedException {
        ExecutorService threads = (ExecutorService) Executors.class.getMethod("newVirtualThreadPerTaskExecutor").invoke(null);
        for (int thread = 0; thread < 4; thread++) {
            threads.execute(() -> repeat(() -> climb(100)));
        }
        threads.shutdown();
        while (!threads.awaitTermination(300, TimeUnit.MILLISECONDS)) {
            System.gc();
        }
    }

    static void waitForStock() throws InterruptedException {
        Thread.sleep(20);
    }

    static void block() throws InterruptedException {
        for (int call = 0; call < 20; call++) {
            waitForStock();
        }
    }

    static native void spoil(double seconds);

    static void victim() {
        spoil(seconds);
    }

    static void corrupt() {
        System.load(library);
        victim();
    }

    public static void main(String[] args) throws ReflectiveOperationException, IOException {
        // The first lambda and the first reflection each load many classes, which is no part of a scene.
        Cart cart = new Cart();
        repeat(() -> cart.tax());
        repeat(Scenes::mark);
        Scenes.class.getDeclaredMethod("mark").invoke(null);
        seconds = Double.parseDouble(args[1]);
        library = args.length > 2 ? args[2] : null;
        System.out.println("ready");
        System.in.read();
        Scenes.class.getDeclaredMethod(args[0]).invoke(null);
        System.out.println();
        System.in.read();
    }
}
