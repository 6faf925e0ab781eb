// cflags: -O1
// alternate ROUNDS: `faulting` and `computing` take turns of 100 microseconds. Where one fault takes longer, as it can
// under emulation, so does the next turn of `computing`.
#include "common.h"

OWN_FRAME static void faulting(char *page)
{
	for (long end = now_ns() + 100000; now_ns() < end;)
		FAULT(page);
}

OWN_FRAME static void computing(long ns)
{
	spin_ns(ns);
}

int main(int argc, char **argv)
{
	char *page = new_pages(1);

	CHECK(argc == 2);
	for (long round = atol(argv[1]); round > 0; round--) {
		long start = now_ns();

		faulting(page);
		computing(now_ns() - start);
	}
	return 0;
}
