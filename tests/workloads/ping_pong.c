// cflags: -O1 -pthread
// ping_pong ROUNDS: two threads on CPU 0 pass a byte to and fro. Prints how often they left the CPU, and the time.
#include "common.h"
#include <pthread.h>
#include <sys/resource.h>

static int there[2], back[2];
static long rounds;

static long switches(void)
{
	struct rusage usage;

	getrusage(RUSAGE_SELF, &usage);
	return usage.ru_nvcsw + usage.ru_nivcsw;
}

static void *echo(void *unused)
{
	for (char byte; read(there[0], &byte, 1) == 1;)
		CHECK(write(back[1], &byte, 1) == 1);
	return unused;
}

int main(int argc, char **argv)
{
	pthread_t thread;
	char byte = 0;

	CHECK(argc == 2 && pipe(there) == 0 && pipe(back) == 0);
	rounds = atol(argv[1]);
	pin_to_cpu(0);
	CHECK(pthread_create(&thread, NULL, echo, NULL) == 0);
	GATE("ready");
	long before = switches(), start = now_ns();
	for (long round = 0; round < rounds; round++)
		CHECK(write(there[1], &byte, 1) == 1 && read(back[0], &byte, 1) == 1);
	GATE("%ld %ld", switches() - before, now_ns() - start);
	return 0;
}
