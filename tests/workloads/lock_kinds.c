// cflags: -O1 -pthread
// lock_kinds local ROUNDS: a thread waits for a mutex that is one of its own local variables.
// lock_kinds readers ROUNDS: a writer holds up sixteen readers.
// lock_kinds timeout SECONDS: a thread gives up on a mutex after so long.
// lock_kinds nudge ROUNDS: a thread's waits for a mutex time out, while another on its CPU keeps waking some other futex.
// lock_kinds spin ROUNDS: two threads take turns at the kernel's mutex on a file's position. It prints how often they left a CPU.
#include "common.h"
#include <errno.h>
#include <linux/futex.h>
#include <pthread.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#define READERS 16

static pthread_rwlock_t prices = PTHREAD_RWLOCK_INITIALIZER;
static pthread_barrier_t step;
static int rounds, file;

static pthread_t start(void *(*function)(void *), void *argument)
{
	pthread_t thread;

	CHECK(pthread_create(&thread, NULL, function, argument) == 0);
	return thread;
}

OWN_FRAME static void *borrower(void *mutex)
{
	for (int round = 0; round < rounds; round++) {
		pthread_mutex_lock(mutex);
		pthread_barrier_wait(&step);
		usleep(40000);
		pthread_mutex_unlock(mutex);
		pthread_barrier_wait(&step);
	}
	return NULL;
}

OWN_FRAME static void owner(void)
{
	pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

	CHECK(pthread_barrier_init(&step, NULL, 2) == 0);
	pthread_t other = start(borrower, &mutex);
	for (int round = 0; round < rounds; round++) {
		pthread_barrier_wait(&step);
		pthread_mutex_lock(&mutex);
		pthread_mutex_unlock(&mutex);
		pthread_barrier_wait(&step);
	}
	pthread_join(other, NULL);
}

OWN_FRAME static void *reader(__attribute__((unused)) void *unused)
{
	for (;;) {
		pthread_barrier_wait(&step);
		pthread_rwlock_rdlock(&prices);
		pthread_rwlock_unlock(&prices);
		pthread_barrier_wait(&step);
	}
	return NULL;
}

OWN_FRAME static void publish(void)
{
	pthread_rwlock_unlock(&prices);
	usleep(1);
}

static void writer(void)
{
	CHECK(pthread_barrier_init(&step, NULL, READERS + 1) == 0);
	for (int i = 0; i < READERS; i++)
		start(reader, NULL);
	for (int round = 0; round < rounds; round++) {
		pthread_rwlock_wrlock(&prices);
		pthread_barrier_wait(&step);
		usleep(100000);
		publish();
		pthread_barrier_wait(&step);
	}
}

static void give_up(void)
{
	static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
	struct timespec limit;

	CHECK(clock_gettime(CLOCK_REALTIME, &limit) == 0 && pthread_mutex_lock(&mutex) == 0);
	limit.tv_sec += rounds;
	CHECK(pthread_mutex_timedlock(&mutex, &limit) == ETIMEDOUT);
}

OWN_FRAME static void *nudger(__attribute__((unused)) void *unused)
{
	for (int other = 0;;)
		syscall(SYS_futex, &other, FUTEX_WAKE_PRIVATE, 1);
	return NULL;
}

static void retry(void)
{
	static _Alignas(8) int locked = 2;

	pin_to_cpu(sched_getcpu());
	start(nudger, NULL);
	for (int round = 0; round < rounds; round++)
		syscall(SYS_futex, &locked, FUTEX_WAIT_PRIVATE, locked, &(struct timespec){ .tv_nsec = 10000000 });
}

static void *seeker(void *cpu)
{
	pin_to_cpu((long)cpu);
	for (int round = 0; round < rounds; round++)
		CHECK(lseek(file, 0, SEEK_SET) == 0);
	return NULL;
}

static void share_a_file(void)
{
	FILE *stream = tmpfile();

	CHECK(stream != NULL);
	file = fileno(stream);
	pthread_t other = start(seeker, (void *)1);
	seeker((void *)0);
	pthread_join(other, NULL);
}

int main(int argc, char **argv)
{
	struct rusage usage;

	CHECK(argc == 3);
	rounds = atoi(argv[2]);
	GATE("ready");
	if (strcmp(argv[1], "local") == 0)
		owner();
	else if (strcmp(argv[1], "readers") == 0)
		writer();
	else if (strcmp(argv[1], "timeout") == 0)
		give_up();
	else if (strcmp(argv[1], "nudge") == 0)
		retry();
	else
		share_a_file();
	CHECK(getrusage(RUSAGE_SELF, &usage) == 0);
	GATE("%ld", usage.ru_nvcsw + usage.ru_nivcsw);
	return 0;
}
