package com.shop;

import java.math.BigDecimal;
import java.math.RoundingMode;
import java.util.Comparator;
import java.util.List;
import java.util.Map;
import java.util.regex.Pattern;
import java.util.stream.Collectors;
import java.util.stream.IntStream;
import org.springframework.boot.SpringApplication;
import org.springframework.boot.autoconfigure.SpringBootApplication;
import org.springframework.web.bind.annotation.GetMapping;
import org.springframework.web.bind.annotation.RequestParam;
import org.springframework.web.bind.annotation.RestController;

/** A service that prices a cart, and answers in JSON. */
@SpringBootApplication
@RestController
public class Service {
    private static final Pattern ON_SALE = Pattern.compile("item \\d*[05]");

    public record Item(String name, int shelf, BigDecimal price) {}

    public record Receipt(List<Item> items, Map<Integer, BigDecimal> byShelf) {}

    private static Item item(int number) {
        String name = String.format("item %d", number);
        BigDecimal price = BigDecimal.valueOf(number * 7919L % 10007, 2);
        return new Item(name, number % 7, ON_SALE.matcher(name).matches() ? discounted(price) : price);
    }

    private static BigDecimal discounted(BigDecimal price) {
        return price.divide(new BigDecimal("1.25"), 2, RoundingMode.HALF_EVEN);
    }

    @GetMapping("/cart")
    public Receipt cart(@RequestParam(defaultValue = "100") int size) {
        List<Item> items = IntStream.range(0, size).mapToObj(Service::item).sorted(Comparator.comparing(Item::price)).toList();
        return new Receipt(items, items.stream().collect(Collectors.toMap(Item::shelf, Item::price, BigDecimal::add)));
    }

    public static void main(String[] args) {
        SpringApplication.run(Service.class, args);
    }
}
