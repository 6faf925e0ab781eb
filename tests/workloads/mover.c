// cflags: -O1
// mover self|other FAULTS FOLDER...: enters each cgroup in turn while it runs, and takes FAULTS page faults there. It
// moves itself, or has a process on another CPU move it and then leaves the CPU once.
#include "common.h"
#include <fcntl.h>
#include <string.h>
#include <sys/resource.h>

static void move(pid_t pid, const char *folder)
{
	char path[600];

	snprintf(path, sizeof path, "%s/cgroup.procs", folder);
	int members = open(path, O_WRONLY);
	CHECK(dprintf(members, "%d", pid) > 0 && close(members) == 0);
}

// On a slow CPU, a short sleep can be over before the task has left.
static void leave_cpu(void)
{
	struct rusage before, now;

	CHECK(getrusage(RUSAGE_THREAD, &before) == 0);
	do
		CHECK(usleep(1000) == 0 && getrusage(RUSAGE_THREAD, &now) == 0);
	while (now.ru_nvcsw == before.ru_nvcsw);
}

int main(int argc, char **argv)
{
	CHECK(argc > 3);
	// The arguments that name the cgroup last asked for, and the one last entered.
	volatile struct {
		int asked, entered;
	} *shared = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	int by_itself = strcmp(argv[1], "self") == 0;
	char *pages = new_pages(BATCH);
	pid_t pid = getpid();
	long taken = 0;

	CHECK(shared != MAP_FAILED);
	if (!by_itself && fork() == 0) {
		pin_to_cpu(sysconf(_SC_NPROCESSORS_ONLN) - 1);
		while (shared->entered < argc - 1 && getppid() == pid) {
			if (shared->asked > shared->entered) {
				move(pid, argv[shared->asked]);
				shared->entered = shared->asked;
			}
			usleep(1000);
		}
		_exit(0);
	}
	pin_to_cpu(0);
	GATE("ready");
	for (int i = 3; i < argc; i++) {
		if (by_itself) {
			move(pid, argv[i]);
		} else {
			for (shared->asked = i; shared->entered != i;)
				;
			leave_cpu();
		}
		for (long left = atol(argv[2]); left > 0; left--)
			NTH_FAULT(pages, taken++);
	}
	GATE("%d", argc - 3);
	return 0;
}
