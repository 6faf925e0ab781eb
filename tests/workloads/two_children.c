// cflags: -O1 -pthread
// two_children fork|threads FAULTS: on one CPU, `faulter` takes FAULTS page faults while `computer` only computes.
#include "common.h"
#include <pthread.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>

static volatile int *done;
static long faults;

static void *faulter(void *unused)
{
	char *pages = new_pages(BATCH);

	prctl(PR_SET_NAME, "faulter");
	for (long i = 0; i < faults; i++) {
		NTH_FAULT(pages, i);
		// Many turns make a delta that goes to the wrong child show.
		if (i % 1000 == 0)
			sched_yield();
	}
	*done = 1;
	return unused;
}

static void *computer(void *unused)
{
	prctl(PR_SET_NAME, "computer");
	while (!*done)
		;
	return unused;
}

int main(int argc, char **argv)
{
	void *(*children[])(void *) = { computer, faulter };
	pthread_t threads[2];

	CHECK(argc == 3);
	int forks = strcmp(argv[1], "fork") == 0;
	faults = atol(argv[2]);
	done = mmap(NULL, sizeof *done, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	pin_to_cpu(0);
	GATE("ready");
	for (int i = 0; i < 2; i++) {
		if (!forks)
			CHECK(pthread_create(&threads[i], NULL, children[i], NULL) == 0);
		else if (fork() == 0)
			_exit(children[i](NULL) != NULL);
	}
	for (int i = 0; i < 2; i++)
		CHECK(forks ? wait(NULL) > 0 : pthread_join(threads[i], NULL) == 0);
	GATE("%ld", faults);
	return 0;
}
