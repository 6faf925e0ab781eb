// Allocates in three ways, and then writes Go's own profile of that to FILE.
package main

import (
	"os"
	"runtime"
	"runtime/pprof"
)

type order struct {
	lines [31]*int
	total int
}

var kept any

//go:noinline
func makeOrders() { kept = new(order) }

//go:noinline
func growLists() {
	var list []int
	for item := 0; item < 100; item++ {
		list = append(list, item)
	}
	kept = list
}

//go:noinline
func fillBuffers() { kept = make([]byte, 100_000) }

func main() {
	runtime.MemProfileRate = 4096
	for round := 0; round < 200_000; round++ {
		makeOrders()
		if round%8 == 0 {
			growLists()
		}
		if round%200 == 0 {
			fillBuffers()
		}
	}
	// The profile lags behind the collector.
	runtime.GC()
	file, err := os.Create(os.Args[1])
	if err == nil {
		err = pprof.Lookup("allocs").WriteTo(file, 0)
	}
	if err != nil {
		panic(err)
	}
}
