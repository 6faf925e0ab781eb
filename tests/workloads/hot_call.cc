// cflags: -O2 -g
// Calls `shop::hot` all the time and `shop::cold` once. They are alike, and too large for a compiler to inline without a profile.
#include <cstdio>
#include <cstdlib>

#define STIR(n) state = (state ^ state >> (n)) * (0x9e3779b97f4a7c15 + 2 * (n)) + (state << (64 - (n)));
#define STIR_FOUR(n) STIR(n) STIR(n + 1) STIR(n + 2) STIR(n + 3)
#define STIR_ALL STIR_FOUR(3) STIR_FOUR(7) STIR_FOUR(11) STIR_FOUR(15) STIR_FOUR(19) STIR_FOUR(23)

namespace shop {

unsigned long hot(unsigned long state)
{
	STIR_ALL
	return state;
}

unsigned long cold(unsigned long state)
{
	STIR_ALL
	return state + 1;
}

}

int main(int argc, char **argv)
{
	unsigned long state = shop::cold(argc), rounds = argc > 1 ? atol(argv[1]) : 0;
	for (unsigned long round = 0; round < rounds; round++)
		state = shop::hot(state + round);
	printf("%lu\n", state);
	return 0;
}
