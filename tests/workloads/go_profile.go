// Writes a CPU profile and a heap profile of itself with runtime/pprof, to the files in its two arguments.
package main

import (
	"os"
	"runtime"
	"runtime/pprof"
	"sort"
	"strconv"
	"time"
)

func mix(seed uint64) uint64 {
	for i := 0; i < 200; i++ {
		seed = seed*6364136223846793005 + 1
	}
	return seed
}

func words(count int) []string {
	seen := map[string]bool{}
	all := []string{}
	for i := 0; i < count; i++ {
		word := strconv.FormatUint(mix(uint64(i)), 36)
		if !seen[word] {
			seen[word] = true
			all = append(all, word)
		}
	}
	sort.Strings(all)
	return all
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func create(path string) *os.File {
	file, err := os.Create(path)
	check(err)
	return file
}

func main() {
	// At the default rate, what is kept is so little that it sometimes has no sample.
	runtime.MemProfileRate = 16 << 10
	var kept []string
	check(pprof.StartCPUProfile(create(os.Args[1])))
	for start, rounds := time.Now(), 0; rounds < 20 || time.Since(start) < time.Second; rounds++ {
		kept = words(50000)
	}
	pprof.StopCPUProfile()
	runtime.GC()
	check(pprof.WriteHeapProfile(create(os.Args[2])))
	runtime.KeepAlive(kept)
}
