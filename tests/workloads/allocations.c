// cflags: -O1 -fno-builtin -pthread
// Each function allocates MEGABYTES with one call of the allocator, in blocks of 10,000 bytes or so, and keeps half. Two threads share the work.
#include "common.h"
#include <malloc.h>
#include <pthread.h>

#define BLOCK 10240
#define WAY(name, call) \
	OWN_FRAME static void *name(void) \
	{ \
		void *block = NULL; \
		call; \
		CHECK(block != NULL); \
		return block; \
	}

WAY(by_malloc, block = malloc(BLOCK))
WAY(by_calloc, block = calloc(BLOCK / 8, 8))
// A block that grows counts anew, so this allocates an eighth more.
WAY(by_realloc, block = realloc(realloc(NULL, BLOCK / 8), BLOCK))
WAY(by_memalign, block = memalign(256, BLOCK))
WAY(by_aligned_alloc, block = aligned_alloc(256, BLOCK))
WAY(by_posix_memalign, CHECK(posix_memalign(&block, 256, BLOCK) == 0))

typedef void *Way(void);

static void *work(void *megabytes)
{
	Way *const ways[] = { by_malloc, by_calloc, by_realloc, by_memalign, by_aligned_alloc, by_posix_memalign };

	for (long round = 0; round < atol(megabytes) * 1000000 / BLOCK / 4; round++) {
		for (size_t way = 0; way < sizeof ways / sizeof *ways; way++) {
			free(ways[way]());
			ways[way]();
		}
	}
	return NULL;
}

int main(int count, char **words)
{
	pthread_t other;

	CHECK(count == 2);
	GATE("ready");
	CHECK(pthread_create(&other, NULL, work, words[1]) == 0);
	work(words[1]);
	CHECK(pthread_join(other, NULL) == 0);
	GATE("0");
}
