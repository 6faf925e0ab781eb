// cflags: -O1 -pthread
// overtaking ROUNDS: a thread naps and then polls, and each time that it wakes it takes the CPU from one that makes call after call.
// Where the kernel can preempt the eBPF programs at system calls, the second thread is often inside one then.
#include "common.h"
#include <poll.h>
#include <pthread.h>

static void *caller(__attribute__((unused)) void *unused)
{
	for (;;)
		getppid();
	return NULL;
}

OWN_FRAME static void nap(void)
{
	CHECK(usleep(1000) == 0);
}

OWN_FRAME static void linger(void)
{
	CHECK(poll(NULL, 0, 5) == 0);
}

int main(int argc, char **argv)
{
	pthread_t thread;

	CHECK(argc == 2);
	pin_to_cpu(sched_getcpu());
	CHECK(pthread_create(&thread, NULL, caller, NULL) == 0);
	// A real-time thread takes the CPU at once, also from kernel code. Some containers allow none, and it then does so less often.
	pthread_setschedparam(pthread_self(), SCHED_FIFO, &(struct sched_param){ .sched_priority = 1 });
	GATE("ready");
	for (int round = 0; round < atoi(argv[1]); round++) {
		nap();
		linger();
	}
	GATE("%s", argv[1]);
	return 0;
}
