// cflags: -O1 -pthread
// shared_disk PROCS COUNT: makes a loop device. A child joins the cgroup whose `cgroup.procs` is PROCS, and floods the device
// with large reads, while this reads COUNT single blocks.
#include "common.h"
#include "loop_device.h"
#include <pthread.h>
#include <signal.h>
#include <sys/prctl.h>

#define LARGE (1 << 20)

static int device;

static void *flood(void *unused)
{
	for (char *pages = new_pages(LARGE / 4096); pread(device, pages, LARGE, LARGE) == LARGE;)
		;
	return unused;
}

int main(int argc, char **argv)
{
	char *page = new_pages(1);
	pthread_t thread;

	CHECK(argc == 3);
	device = new_loop_device(2 * LARGE);
	if (fork() == 0) {
		prctl(PR_SET_PDEATHSIG, SIGKILL);
		CHECK(write(open(argv[1], O_WRONLY), "0", 1) == 1);
		for (int i = 0; i < 7; i++)
			CHECK(pthread_create(&thread, NULL, flood, NULL) == 0);
		flood(NULL);
	}
	GATE("ready");
	for (long left = atol(argv[2]); left > 0; left--)
		CHECK(pread(device, page, 4096, 0) == 4096);
	GATE("0");
	return 0;
}
