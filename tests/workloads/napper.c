// cflags: -O1
// napper ROUNDS [batch]: on CPU 0, computes for 0.5 ms and sleeps for 0.2 ms, ROUNDS times. As a batch task, it
// never preempts another when it wakes, and has a low priority.
#include "common.h"

int main(int argc, char **argv)
{
	if (argc > 2)
		CHECK(sched_setscheduler(0, SCHED_BATCH, &(struct sched_param){ 0 }) == 0 && nice(12) != -1);
	pin_to_cpu(0);
	GATE("ready");
	for (long round = atol(argv[1]); round > 0; round--) {
		spin_ns(500000);
		usleep(200);
	}
	GATE("0");
	return 0;
}
