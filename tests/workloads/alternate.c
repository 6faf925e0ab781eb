// cflags: -O1
// alternate ROUNDS: `faulting` and `computing` take turns of 100 microseconds.
#include "common.h"

OWN_FRAME static void faulting(char *page)
{
	for (long end = now_ns() + 100000; now_ns() < end;)
		FAULT(page);
}

OWN_FRAME static void computing(void)
{
	spin_ns(100000);
}

int main(int argc, char **argv)
{
	char *page = new_page();

	CHECK(argc == 2);
	for (long round = atol(argv[1]); round > 0; round--) {
		faulting(page);
		computing();
	}
	return 0;
}
