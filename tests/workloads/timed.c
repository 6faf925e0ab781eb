// cflags: -O1 -fno-omit-frame-pointer
// Calls `timed` 50 times from `caller`. Each call spins for 5 ms and calls itself once more, so half of the 100 calls
// are twice as long. Prints the sum of their lengths.
#include "common.h"

static long sum;

OWN_FRAME void timed(int again)
{
	long start = now_ns();

	spin_ns(5000000);
	if (again)
		timed(0);
	sum += now_ns() - start;
}

OWN_FRAME static void caller(void)
{
	for (int i = 0; i < 50; i++)
		timed(1);
}

int main(void)
{
	GATE("ready");
	caller();
	GATE("%ld", sum);
	return 0;
}
