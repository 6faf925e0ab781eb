// Computes on each side of each of Go's switches between stacks, in functions that say which.
package main

/*
#cgo CFLAGS: -O2 -fomit-frame-pointer
extern void callback(void);

__attribute__((noipa)) static void c_leaf(void)
{
	for (int i = 0; i < 2000000; i++)
		__asm__ volatile("" : "+r"(i));
}

__attribute__((noipa, unused)) static void c_entry(int calls_back)
{
	if (calls_back)
		callback();
	c_leaf();
	__asm__ volatile("");
}
*/
import "C"

import (
	"runtime"
	"syscall"
	"time"
)

var (
	from, to [1 << 16]byte
	size     = len(from)
	sink     int
	kept     []byte
)

//go:noinline
func framelessLeaf() {
	for i := 0; i < 100; i++ {
		copy(to[:size], from[:size])
	}
}

//go:noinline
func intoC() { C.c_entry(0) }

//go:noinline
func throughC() {
	// A new goroutine has a small stack, which the callback then moves.
	done := make(chan bool)
	go func() {
		C.c_entry(1)
		done <- true
	}()
	<-done
}

//export callback
func callback() {
	recurse(100)
	intoC()
}

//go:noinline
func onSystemStack() {
	for i := 0; i < 20; i++ {
		kept = make([]byte, size)
	}
}

//go:noinline
func recurse(depth int) int {
	var room [200]int
	if room[depth%200] = depth; depth > 0 {
		return recurse(depth-1) + room[sink%200]
	}
	return 0
}

//go:noinline
func growsStack() {
	done := make(chan int)
	go func() { done <- recurse(200) }()
	<-done
}

//go:noinline
func readsClock() {
	for i := 0; i < 1000; i++ {
		time.Now()
	}
}

//go:noinline
func yields() {
	for i := 0; i < 1000; i++ {
		runtime.Gosched()
	}
}

//go:noinline
func takesSignals() {
	for i := 0; i < 100; i++ {
		_ = syscall.Tgkill(syscall.Getpid(), syscall.Gettid(), syscall.SIGURG)
	}
}

//go:noinline
func faults(at *int) int { return *at }

//go:noinline
func recovers() {
	defer func() {
		framelessLeaf()
		_ = recover()
	}()
	sink += faults(nil)
}

func used() time.Duration {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage)
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

func main() {
	for _, work := range []func(){framelessLeaf, intoC, throughC, onSystemStack, growsStack, readsClock, yields, takesSignals, recovers} {
		for end := used() + 300*time.Millisecond; used() < end; {
			work()
		}
	}
}
