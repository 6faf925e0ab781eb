//! The convoy of `locks.c`, with Rust's `Mutex` and `Condvar`.

use std::sync::{Condvar, Mutex};
use std::thread::{sleep, spawn};
use std::time::Duration;

static STOCK: Mutex<()> = Mutex::new(());
static QUEUE: Mutex<()> = Mutex::new(());
static WORK: Condvar = Condvar::new();

#[inline(never)]
fn slow_holder() {
    let held = STOCK.lock();
    sleep(Duration::from_millis(40));
    drop(held);
    sleep(Duration::from_millis(2));
}

#[inline(never)]
fn quick_waiter() {
    loop {
        drop(STOCK.lock());
        sleep(Duration::from_millis(1));
    }
}

#[inline(never)]
fn bystander() {
    loop {
        sleep(Duration::from_millis(40));
        WORK.notify_one();
    }
}

#[inline(never)]
fn take_work() {
    drop(QUEUE.lock().map(|queue| WORK.wait_while(queue, |()| true)));
}

fn gate(line: &str) {
    println!("{line}");
    std::io::stdin().lines().next();
}

fn main() {
    gate("ready");
    for work in [quick_waiter, quick_waiter, quick_waiter, quick_waiter, bystander, take_work] {
        spawn(work);
    }
    (0..50).for_each(|_| slow_holder());
    gate("50");
}
