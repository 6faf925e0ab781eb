// cflags: -O1 -g -fno-omit-frame-pointer
// Computes in main > busy_loop for the milliseconds of CPU time in its argument, or until it is killed.
#include <stdlib.h>
#include <time.h>

static volatile unsigned long sink;

__attribute__((noinline)) static void busy_loop(void)
{
	for (int i = 0; i < 1000000; i++)
		sink += i;
}

int main(int argc, char **argv)
{
	long limit = argc > 1 ? atol(argv[1]) : -1;

	while (limit < 0 || clock() / (CLOCKS_PER_SEC / 1000) < limit)
		busy_loop();
	return 0;
}
