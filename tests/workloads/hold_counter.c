// cflags: -O1
// Pins one general counter of the PMU on each CPU, as an NMI watchdog does, and executes its arguments.
#include <linux/perf_event.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

int main(int argc, char **argv)
{
	struct perf_event_attr attr = { .size = sizeof(attr), .config = PERF_COUNT_HW_INSTRUCTIONS, .pinned = 1 };

	if (argc < 2)
		return 2;
	for (int cpu = 0; cpu < sysconf(_SC_NPROCESSORS_ONLN); cpu++) {
		if (syscall(SYS_perf_event_open, &attr, -1, cpu, -1, 0) < 0) {
			perror("perf_event_open");
			return 1;
		}
	}
	execv(argv[1], argv + 1);
	perror(argv[1]);
	return 1;
}
