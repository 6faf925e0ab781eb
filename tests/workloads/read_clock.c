// cflags: -O1 -fno-optimize-sibling-calls
// Spends its time in the vDSO, below main > read_clock.
#include "spin.h"

__attribute__((noipa)) static void read_clock(void)
{
	struct timespec now;

	// The coarse clock needs no system call, whatever the machine's clock source is.
	for (int i = 0; i < 100000; i++)
		clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
}

int main(void)
{
	FOR_MS(500)
		read_clock();
	return 0;
}
