// cflags: -O1
// churn PROCESSES FAULTS [PARENT CGROUPS PAUSE_US]: forks PROCESSES, one after another, that each take FAULTS page
// faults in `short_lived`. With PARENT, a cgroup's folder, they are spread over CGROUPS that come and go below it.
#include "common.h"
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/wait.h>

OWN_FRAME static void short_lived(long faults)
{
	char *page = new_pages(1);

	for (long i = 0; i < faults; i++)
		FAULT(page);
}

int main(int argc, char **argv)
{
	CHECK(argc == 3 || argc == 6);
	long processes = atol(argv[1]), faults = atol(argv[2]), cgroups = argc == 6 ? atol(argv[4]) : 1;
	char folder[512] = "", members[600] = "";

	GATE("ready");
	for (long cgroup = 0; cgroup < cgroups; cgroup++) {
		if (argc == 6) {
			snprintf(folder, sizeof folder, "%s/brief-%ld", argv[3], cgroup);
			snprintf(members, sizeof members, "%s/cgroup.procs", folder);
			CHECK(mkdir(folder, 0755) == 0);
		}
		for (long i = 0; i < processes / cgroups; i++) {
			if (fork() == 0) {
				if (argc == 6)
					CHECK(write(open(members, O_WRONLY), "0", 1) == 1);
				short_lived(faults);
				_exit(0);
			}
			CHECK(wait(NULL) > 0);
		}
		if (argc == 6) {
			while (rmdir(folder) != 0)
				usleep(1000);
			usleep(atoi(argv[5]));
		}
	}
	GATE("%ld", processes);
	return 0;
}
