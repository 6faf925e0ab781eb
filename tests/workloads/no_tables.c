// cflags: -O2 -fno-asynchronous-unwind-tables -fno-unwind-tables -fomit-frame-pointer -fno-optimize-sibling-calls
// Computes in main > by_pointer > by_case > varying_frame > large_frame > leaf, with neither unwind tables nor frame pointers.
// Now and then a signal interrupts that, and computes in handler > leaf.
#include <signal.h>
#include <stdio.h>
#include <sys/time.h>

#include "spin.h"

SPINNER(leaf)

static void handler(int number)
{
	(void)number;
	leaf();
}

__attribute__((noipa)) static int large_frame(void)
{
	volatile char room[70000];

	room[0] = 4;
	leaf();
	return room[0];
}

__attribute__((noipa)) static int varying_frame(int count)
{
	volatile char room[count];

	room[0] = 1;
	return large_frame() + room[0];
}

__attribute__((noipa)) static int by_case(unsigned which)
{
	char text[40];

	snprintf(text, sizeof(text), "%u %f", which, which * 0.3);
	switch (which % 8) {
	case 0:
		return varying_frame(10) + text[0];
	case 1:
		return varying_frame(30) * text[1];
	case 2:
		return varying_frame(50) - text[2];
	case 3:
		return varying_frame(70) ^ text[3];
	case 4:
		return varying_frame(90) | text[4];
	case 5:
		return varying_frame(110) & text[5];
	default:
		return varying_frame(130);
	}
}

static int by_pointer(unsigned which)
{
	return by_case(which) + 1;
}

int main(void)
{
	int (*volatile function)(unsigned) = by_pointer;
	const struct itimerval often = { { 0, 50000 }, { 0, 50000 } };
	unsigned round = 0;

	signal(SIGVTALRM, handler);
	setitimer(ITIMER_VIRTUAL, &often, NULL);
	FOR_MS(600)
		function(round++);
	return 0;
}
