// cflags: -O1 -g -fno-omit-frame-pointer
// Asks the test PMU's mem-loads event for samples, and waits until it has had them (see tests/pmu/test_pmu.c).
// Each argument is FUNCTION:SAMPLES:WEIGHT[:DATA_SOURCE]. FUNCTION is `fast` for main > fast_loads, or `slow` for
// main > slow_loads.
#include <stdio.h>
#include <string.h>

struct request {
	unsigned long samples, weight, source;
};

// A macro, since an inlined function would be the leaf frame of every sample.
#ifdef __x86_64__
#define SPIN(request) \
	__asm__ volatile("mov %0, %%r15; mov %1, %%r13; mov %2, %%r14; movabs $0x74657374706d7521, %%r12\n" \
			 "1: test %%r15, %%r15; jnz 1b; xor %%r12d, %%r12d" \
			 : \
			 : "r"(request->samples), "r"(request->weight), "r"(request->source) \
			 : "r12", "r13", "r14", "r15", "cc")
#else
#define SPIN(request) ((void)request, __builtin_trap())
#endif

// Neither is a leaf, so each has a frame of its own.
__attribute__((noipa)) static void fast_loads(const struct request *request)
{
	SPIN(request);
	fflush(stdout);
}

__attribute__((noipa)) static void slow_loads(const struct request *request)
{
	SPIN(request);
	fflush(stdout);
}

int main(int argc, char **argv)
{
	for (int i = 1; i < argc; i++) {
		struct request request = { 0 };
		char function[5];

		if (sscanf(argv[i], "%4[a-z]:%lu:%lu:%lu", function, &request.samples, &request.weight, &request.source) < 3)
			return 2;
		(strcmp(function, "slow") ? fast_loads : slow_loads)(&request);
	}
	return 0;
}
