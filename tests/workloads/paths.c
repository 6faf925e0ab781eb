// cflags: -O1 -fno-omit-frame-pointer
// paths COUNT DEPTH SPINS: reaches `leaf` by COUNT different call paths, each DEPTH turns `left` or `right` long.
// With SPINS 0 the leaf takes one page fault, and otherwise it counts to SPINS.
#include "common.h"

static char *pages;
static long spins, taken;

OWN_FRAME static void left(long path, int depth);
OWN_FRAME static void right(long path, int depth);

OWN_FRAME static void leaf(void)
{
	if (spins == 0)
		NTH_FAULT(pages, taken++);
	for (volatile long i = 0; i < spins; i++)
		;
}

#define TURN(path, depth) ((depth) == 0 ? leaf() : ((path) & 1 ? left : right)((path) >> 1, (depth) - 1))

static void left(long path, int depth)
{
	TURN(path, depth);
}

static void right(long path, int depth)
{
	TURN(path, depth);
}

int main(int argc, char **argv)
{
	CHECK(argc == 4);
	long count = atol(argv[1]);
	int depth = atoi(argv[2]);
	spins = atol(argv[3]);
	pages = new_pages(BATCH);
	GATE("ready");
	for (long path = 0; path < count; path++)
		TURN(path, depth);
	GATE("%ld", count);
	return 0;
}
