// cflags: -O1 -fno-omit-frame-pointer
// Sleeps 95 times for 5 ms in `quick` and 5 times for 60 ms in `slow`, and prints how long each sleep took.
#include "common.h"
#include <sys/syscall.h>

static long lengths[100];

// The system call is inline, so that a walk by frame pointers starts in the caller too.
INLINE long nap(long ms)
{
	struct timespec length = { .tv_nsec = ms * 1000000 };
	long start = now_ns();
#ifdef __x86_64__
	long number = SYS_nanosleep;
	__asm__ volatile("syscall" : "+a"(number) : "D"(&length), "S"(0) : "rcx", "r11", "memory");
#else
	register long number __asm__("x8") = SYS_nanosleep, first __asm__("x0") = (long)&length, second __asm__("x1") = 0;
	__asm__ volatile("svc 0" : "+r"(first) : "r"(number), "r"(second) : "memory");
#endif
	return now_ns() - start;
}

OWN_FRAME static long quick(void)
{
	return nap(5);
}

OWN_FRAME static long slow(void)
{
	return nap(60);
}

int main(void)
{
	GATE("ready");
	for (int i = 0; i < 100; i++)
		lengths[i] = i % 20 == 10 ? slow() : quick();
	for (int i = 0; i < 100; i++)
		printf("%ld ", lengths[i]);
	GATE(" ");
	return 0;
}
