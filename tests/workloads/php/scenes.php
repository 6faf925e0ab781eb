<?php

/**
 * Plays the scene that its first argument names, for as many seconds of CPU time as the second gives.
 *
 * Before and after that it prints a line and waits for one, like the gates of `common.h`.
 */

// phpcs:disable PSR1.Classes.ClassDeclaration

use Shop\Cart;

use function Shop\spin;

require __DIR__ . '/shop/cart.php';

function cpu_seconds(): float
{
    $used = getrusage();
    return $used['ru_utime.tv_sec'] + $used['ru_stime.tv_sec']
        + ($used['ru_utime.tv_usec'] + $used['ru_stime.tv_usec']) / 1e6;
}

function repeat(callable $work): void
{
    for ($end = cpu_seconds() + (float) $GLOBALS['argv'][2]; cpu_seconds() < $end;) {
        $work();
    }
}

function split(): void
{
    repeat([new Cart(), 'checkout']);
}

function compare(int $left, int $right): int
{
    return spin(2000) % 2;
}

function sort_numbers(): void
{
    $numbers = range(1, 16);
    usort($numbers, 'compare');
}

function callback(): void
{
    repeat('sort_numbers');
}

/** It ends only the first time, which is the compiler's turn. */
function endless_callback(): void
{
    static $calls = 0;
    $calls++;
    do {
        callback();
    } while ($calls > 1);
}

function identity(int $number): int
{
    return $number;
}

/** Much of the time goes into entering and leaving the evaluator. */
function brief(): void
{
    $numbers = range(1, 5000);
    repeat(fn () => array_map('identity', $numbers));
}

function produce(): Generator
{
    for ($turn = 0; $turn < 10; $turn++) {
        yield spin(1000);
    }
}

function relay(): Generator
{
    yield from produce();
}

function forward(): Generator
{
    yield from relay();
}

function suspended(): void
{
    repeat(fn () => iterator_to_array(forward()));
}

function in_fiber(): void
{
    while (true) {
        Fiber::suspend(spin(2000));
    }
}

function fibers(): void
{
    $fiber = new Fiber('in_fiber');
    $fiber->start();
    repeat(fn () => $fiber->resume());
}

#[Attribute]
class Priced
{
    public function __construct()
    {
        spin(2000);
    }
}

#[Priced]
function attributes(): void
{
    $attribute = (new ReflectionFunction(__FUNCTION__))->getAttributes()[0];
    repeat(fn () => $attribute->newInstance());
}

trait Spinning
{
    public function work(): int
    {
        return spin(2000);
    }
}

/** PHP gives the two names the same hash. */
class CartAb
{
    use Spinning;
}

class CartBA
{
    use Spinning;
}

function alike(): void
{
    repeat(fn () => (new CartAb())->work() + (new CartBA())->work());
}

function mark_0(): int
{
    return spin(2000);
}

function mark_1(): int
{
    return spin(2000);
}

function mark_2(): int
{
    return spin(2000);
}

/** Each file's code is dropped before the next is compiled, and calls the mark that its number gives. */
function churn(): void
{
    $number = 100000;
    repeat(function () use (&$number): void {
        $file = sys_get_temp_dir() . '/' . getmypid() % 100 . '_made_' . ++$number . '.php';
        file_put_contents($file, '<?php (function () { mark_' . $number % 3 . '(); })();');
        require $file;
        unlink($file);
    });
}

function descend(int $depth): void
{
    $depth > 1 ? descend($depth - 1) : split();
}

function deep(): void
{
    descend(500);
}

function descend_through_c(int $depth): void
{
    $depth > 1 ? array_map('descend_through_c', [$depth - 1]) : split();
}

function deep_through_c(): void
{
    descend_through_c(600);
}

function größe(): int
{
    return 合計();
}

function 合計(): int
{
    return 𠮷野家();
}

function 𠮷野家(): int
{
    return spin(2000);
}

function unicode(): void
{
    repeat('größe');
}

function wait_for_stock(): void
{
    usleep(20000);
}

function block(): void
{
    for ($turn = 0; $turn < 20; $turn++) {
        wait_for_stock();
    }
}

/** The library that the test preloads takes the place of this call, and overwrites its callers' structures. */
function spoil(): void
{
    sys_getloadavg();
}

function victim(): void
{
    spoil();
}

function corrupt(): void
{
    victim();
}

// A stack that is taken while the compiler runs is truncated, so that does its work first.
if (ini_get('opcache.enable_cli')) {
    $argv[1]();
}
echo "ready\n";
fgets(STDIN);
$argv[1]();
echo "\n";
fgets(STDIN);
