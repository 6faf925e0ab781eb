// cflags: -O1 -g -fno-omit-frame-pointer
// Computes in `calm`. At each SIGUSR1 it computes in `spike` for the next two whole seconds of the wall clock, and then prints the first of them.
#include "common.h"
#include <signal.h>

static volatile sig_atomic_t is_asked;

static void ask(int number)
{
	is_asked = number;
}

INLINE long second(void)
{
	struct timespec time;

	clock_gettime(CLOCK_REALTIME, &time);
	return time.tv_sec;
}

#define BRIEFLY(name) \
	OWN_FRAME static void name(void) \
	{ \
		for (int i = 0; i < 200000; i++) \
			__asm__ volatile("" : "+r"(i)); \
	}

BRIEFLY(calm)
BRIEFLY(spike)

int main(void)
{
	signal(SIGUSR1, ask);
	setbuf(stdout, NULL);
	puts("ready");
	for (;; is_asked = 0) {
		while (!is_asked)
			calm();
		long start = second() + 1;

		while (second() < start)
			calm();
		while (second() < start + 2)
			spike();
		printf("%ld\n", start);
	}
}
