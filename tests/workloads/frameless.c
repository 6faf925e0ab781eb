// cflags: -O2 -static -fomit-frame-pointer -fno-optimize-sibling-calls
// Computes in main > large_frame > varying_frame > qsort > compare > bottom, without frame pointers, for the
// milliseconds in its argument.
#include <stdlib.h>

#include "spin.h"

SPINNER(bottom)

static int compare(const void *a, const void *b)
{
	bottom();
	return *(const int *)a - *(const int *)b;
}

__attribute__((noipa)) static void varying_frame(int count)
{
	int numbers[count];

	numbers[0] = count;
	for (int i = 1; i < count; i++)
		numbers[i] = count - i;
	qsort(numbers, count, sizeof(int), compare);
}

__attribute__((noipa)) static void large_frame(void)
{
	volatile char room[20000];

	room[0] = 4;
	varying_frame(room[0]);
}

int main(int argc, char **argv)
{
	FOR_MS(argc > 1 ? atol(argv[1]) : 0)
		large_frame();
	return 0;
}
