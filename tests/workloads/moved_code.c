// cflags: -O2 -fno-optimize-sibling-calls -fno-toplevel-reorder -fno-reorder-functions
// Replaces the code of `moved` and `leaf` with a copy in anonymous memory, as programs do to put it on huge pages. Then it
// computes in main > moved > leaf.
#define _GNU_SOURCE
#include <err.h>
#include <string.h>
#include <sys/mman.h>

#include "spin.h"

#ifndef MOVED_BYTES
#define MOVED_BYTES 65536
#endif

__attribute__((aligned(MOVED_BYTES), visibility("hidden"))) SPINNER(leaf)

__attribute__((noipa)) static void moved(void)
{
	leaf();
}

__attribute__((aligned(MOVED_BYTES))) int main(void)
{
	char *copy = mmap(NULL, MOVED_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	char *volatile start = (char *)leaf;

	memcpy(copy, start, MOVED_BYTES);
	if (mprotect(copy, MOVED_BYTES, PROT_READ | PROT_EXEC) ||
	    mremap(copy, MOVED_BYTES, MOVED_BYTES, MREMAP_MAYMOVE | MREMAP_FIXED, start) == MAP_FAILED)
		err(1, "moving the code");
	__builtin___clear_cache(start, start + MOVED_BYTES);
	FOR_MS(300)
		moved();
	return 0;
}
