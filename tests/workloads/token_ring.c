// cflags: -O1
// token_ring PARENT MEMBERS PLAYERS PASSES PAUSE_US CGROUPS: puts MEMBERS processes on CPU 0, deals them out to CGROUPS
// below the folder PARENT, and runs each once. Then the first PLAYERS of them pass a token around, PASSES times in all,
// pausing once a round. Prints the time that took.
#include "common.h"
#include <fcntl.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>

#define MOST 4096

static int inbox[MOST], done;

// A token is the passes left, times MOST, plus the size of the circle.
static void play(int self, long pause_us)
{
	for (eventfd_t token; eventfd_read(inbox[self], &token) == 0;) {
		if (self == 0 && pause_us > 0)
			usleep(pause_us);
		eventfd_write(token < 2 * MOST ? done : inbox[(self + 1) % (token % MOST)], token - MOST + (token < 2 * MOST));
	}
}

static void pass(long circle, long passes)
{
	eventfd_t token;

	CHECK(eventfd_write(inbox[0], passes * MOST + circle) == 0 && eventfd_read(done, &token) == 0);
}

int main(int argc, char **argv)
{
	struct rlimit files = { MOST + 64, MOST + 64 };
	char path[600];

	CHECK(argc == 7 && atoi(argv[2]) < MOST && setrlimit(RLIMIT_NOFILE, &files) == 0);
	int members = atoi(argv[2]), cgroups = atoi(argv[6]);
	pin_to_cpu(0);
	done = eventfd(0, 0);
	for (int i = 0; i < members; i++)
		inbox[i] = eventfd(0, 0);
	for (int i = 0; i < members; i++) {
		if (fork() == 0) {
			prctl(PR_SET_PDEATHSIG, SIGKILL);
			snprintf(path, sizeof path, "%s/player-%d", argv[1], i % cgroups);
			mkdir(path, 0755);
			snprintf(path, sizeof path, "%s/player-%d/cgroup.procs", argv[1], i % cgroups);
			CHECK(write(open(path, O_WRONLY), "0", 1) == 1);
			play(i, atol(argv[5]));
		}
	}
	pass(members, members);
	GATE("ready");
	// Each gate is followed by one more game, until stdin ends.
	for (char byte = 1; byte;) {
		pass(members, members);
		long start = now_ns();
		pass(atoi(argv[3]), atol(argv[4]));
		printf("%ld\n", now_ns() - start);
		fflush(stdout);
		byte = read(0, &byte, 1) == 1;
	}
	return 0;
}
