// cflags: -O1
// napper ROUNDS: on CPU 0, computes for 2 ms and sleeps for 1 ms, ROUNDS times.
#include "common.h"

int main(int argc, char **argv)
{
	CHECK(argc == 2);
	pin_to_cpu(0);
	GATE("ready");
	for (long round = atol(argv[1]); round > 0; round--) {
		spin_ns(2000000);
		usleep(1000);
	}
	GATE("0");
	return 0;
}
