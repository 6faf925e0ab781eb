<?php

/**
 * Serves a request with a class that is freed afterwards. Its method calls the mark that the query's number gives.
 */

require __DIR__ . '/shop/cart.php';

$number = (int) $_GET['number'];
// Only then does PHP note when the request began.
if ($number % 100 < 80) {
    eval('$_SERVER;');
}
$mark = 'mark_' . $number % 3;
eval("function $mark() { Shop\\spin(20000); } class Made_$number { static function made_$number() { $mark(); } }");
"Made_$number::made_$number"();
