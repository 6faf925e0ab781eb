// Spending CPU time in a function of a known name.
#include <time.h>

// Defines a function that computes for about a millisecond and calls nothing.
#define SPINNER(name)                                     \
	__attribute__((noipa)) void name(void)            \
	{                                                 \
		for (int i = 0; i < 1000000; i++)         \
			__asm__ volatile("" : "+r"(i));   \
	}

// Repeats a statement until the process has used this many more milliseconds of CPU time.
#define FOR_MS(ms) for (clock_t end = clock() + (ms) * (CLOCKS_PER_SEC / 1000); clock() < end;)
