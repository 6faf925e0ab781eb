// cflags: -O1 -g -fno-omit-frame-pointer
// Forks a child for each argument, which runs that many million instructions in count_down and is named after it.
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

__attribute__((noinline)) static void count_down(long turns)
{
#ifdef __aarch64__
	__asm__ volatile("1: subs %0, %0, 1; b.ne 1b" : "+r"(turns) : : "cc");
#else
	__asm__ volatile("1: dec %0; jnz 1b" : "+r"(turns) : : "cc");
#endif
}

int main(int argc, char **argv)
{
	for (int i = 1; i < argc; i++) {
		if (fork() == 0) {
			prctl(PR_SET_NAME, argv[i]);
			count_down(atol(argv[i]) * 1000000 / 2);
			_exit(0);
		}
	}
	while (wait(NULL) > 0)
		;
	return 0;
}
