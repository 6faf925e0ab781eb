// cflags: -O2 -fno-omit-frame-pointer -momit-leaf-frame-pointer -fno-optimize-sibling-calls
// Computes in main > caller > leaf, where only the leaf has no frame. A walk by frame pointers alone misses `caller`.
#include "spin.h"

SPINNER(leaf)

__attribute__((noipa)) static void caller(void)
{
	leaf();
}

int main(void)
{
	FOR_MS(500)
		caller();
	return 0;
}
