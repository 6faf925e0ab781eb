// cflags: -O1
// Samples a command with the test PMU's mem-loads event, through the kernel's ring buffer and without profiler.
// Usage: read_weights PRECISE_IP GROUP_SIZE full|struct COMMAND... Prints "WEIGHT DATA_SOURCE" for each sample.
// If an event does not open, the exit status is the errno.
#include <errno.h>
#include <linux/perf_event.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define PAGE 4096

struct sample {
	struct perf_event_header header;
	__u64 weight, source;
};

int main(int argc, char **argv)
{
	FILE *type = fopen("/sys/bus/event_source/devices/test_pmu/type", "r");
	struct perf_event_attr attr = { .size = sizeof attr, .config = 2, .sample_period = 1 };

	if (argc < 5 || !type || fscanf(type, "%u", &attr.type) != 1 || fclose(type))
		abort();
	attr.precise_ip = atoi(argv[1]);
	attr.sample_type = PERF_SAMPLE_DATA_SRC | (strcmp(argv[3], "full") ? PERF_SAMPLE_WEIGHT_STRUCT : PERF_SAMPLE_WEIGHT);
	attr.disabled = attr.enable_on_exec = 1;

	int gate[2];
	if (pipe(gate))
		abort();
	pid_t child = fork();
	if (child == 0) {
		char go;

		close(gate[1]);
		_exit(read(gate[0], &go, 1) == 1 ? execv(argv[4], argv + 4) : 1);
	}

	struct perf_event_attr member = { .size = sizeof member, .type = attr.type, .config = 1 };
	int leader = syscall(SYS_perf_event_open, &attr, child, -1, -1, 0), last = leader;
	for (int i = 1; i < atoi(argv[2]) && last >= 0; i++)
		last = syscall(SYS_perf_event_open, &member, child, -1, leader, 0);
	if (last < 0)
		return errno;

	struct perf_event_mmap_page *ring = mmap(NULL, 2 * PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, leader, 0);
	if (ring == MAP_FAILED || write(gate[1], "", 1) != 1 || wait(NULL) != child)
		abort();
	const struct sample *samples = (void *)((char *)ring + PAGE);
	for (size_t i = 0; i < ring->data_head / sizeof *samples; i++)
		printf("%llu %llu\n", samples[i].weight, samples[i].source);
	return 0;
}
