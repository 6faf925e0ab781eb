// cflags: -O1 -fno-omit-frame-pointer
// frames32 [SPINS]: counts, forever by default, below 28 different functions. With main and glibc's three frames
// before it, that is a stack of 32.
#include "common.h"

OWN_FRAME static long f0(long spins)
{
	volatile long i = 0;

	while (i != spins)
		i++;
	return i;
}

// Each frame takes about 100 bytes, which is usual.
#define CALLS(name, callee) \
	OWN_FRAME static long name(long spins) \
	{ \
		volatile long locals[10] = { spins }; \
		return callee(locals[0]) + locals[1]; \
	}
#define NINE(prefix, first) \
	CALLS(prefix##1, first) CALLS(prefix##2, prefix##1) CALLS(prefix##3, prefix##2) \
	CALLS(prefix##4, prefix##3) CALLS(prefix##5, prefix##4) CALLS(prefix##6, prefix##5) \
	CALLS(prefix##7, prefix##6) CALLS(prefix##8, prefix##7) CALLS(prefix##9, prefix##8)

NINE(a, f0)
NINE(b, a9)
NINE(c, b9)

int main(int argc, char **argv)
{
	return c9(argc > 1 ? atol(argv[1]) : -1) < 0;
}
