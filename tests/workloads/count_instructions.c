// cflags: -O1
// count_instructions SCRIPT: runs a shell script, and prints the instructions that CPU 0 ran meanwhile, for anyone.
#include "common.h"
#include <linux/perf_event.h>
#include <sys/syscall.h>

int main(int argc, char **argv)
{
	struct perf_event_attr attr = { .size = sizeof attr, .config = PERF_COUNT_HW_INSTRUCTIONS, .pinned = 1 };
	int counter = syscall(SYS_perf_event_open, &attr, -1, 0, -1, PERF_FLAG_FD_CLOEXEC);
	unsigned long long count;

	CHECK(argc == 2 && counter >= 0 && system(argv[1]) == 0 && read(counter, &count, sizeof count) == sizeof count);
	printf("%llu\n", count);
	return 0;
}
