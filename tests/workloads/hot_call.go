// Calls `hot` all the time and `cold` once. They are alike, and too large for the compiler to inline without a profile.
package main

import "os"

func hot(state uint64) uint64 {
	state = (state^state>>3)*1000007 + state<<37
	state = (state^state>>4)*1000009 + state<<36
	state = (state^state>>5)*1000011 + state<<35
	state = (state^state>>6)*1000013 + state<<34
	state = (state^state>>7)*1000015 + state<<33
	state = (state^state>>8)*1000017 + state<<32
	state = (state^state>>9)*1000019 + state<<31
	state = (state^state>>10)*1000021 + state<<30
	state = (state^state>>11)*1000023 + state<<29
	state = (state^state>>12)*1000025 + state<<28
	state = (state^state>>13)*1000027 + state<<27
	state = (state^state>>14)*1000029 + state<<26
	return state
}

func cold(state uint64) uint64 {
	state = (state^state>>3)*1000007 + state<<37
	state = (state^state>>4)*1000009 + state<<36
	state = (state^state>>5)*1000011 + state<<35
	state = (state^state>>6)*1000013 + state<<34
	state = (state^state>>7)*1000015 + state<<33
	state = (state^state>>8)*1000017 + state<<32
	state = (state^state>>9)*1000019 + state<<31
	state = (state^state>>10)*1000021 + state<<30
	state = (state^state>>11)*1000023 + state<<29
	state = (state^state>>12)*1000025 + state<<28
	state = (state^state>>13)*1000027 + state<<27
	state = (state^state>>14)*1000029 + state<<26
	return state + 1
}

func main() {
	state := cold(uint64(len(os.Args)))
	for round := uint64(0); round < 50_000_000; round++ {
		state = hot(state + round)
	}
	println(state)
}
