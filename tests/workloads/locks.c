// cflags: -O1 -pthread
// locks deadlock IDLE: two threads have deadlocked by the first gate, one spins, and IDLE more wait for work.
// locks convoy ROUNDS: one thread holds a mutex for long, four hold it briefly, and one sleeps as long without it. One more is
// given work through a condition variable, and its parent waits for it to end.
// locks held MS: a thread waits for a mutex from before the first gate, until MS after it.
// locks kernel ROUNDS: one thread holds the kernel's lock on the address space for long, and another waits for that.
#include "common.h"
#include <pthread.h>
#include <string.h>
#include <sys/prctl.h>

static pthread_mutex_t stock = PTHREAD_MUTEX_INITIALIZER, ledger = PTHREAD_MUTEX_INITIALIZER, queue = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t work = PTHREAD_COND_INITIALIZER;
static pthread_barrier_t both;
static volatile int is_over;

#define THREAD(name) OWN_FRAME static void *name(__attribute__((unused)) void *unused)

static void start(void *(*function)(void *), const char *name)
{
	pthread_t thread;

	CHECK(pthread_create(&thread, NULL, function, NULL) == 0 && pthread_setname_np(thread, name) == 0);
}

THREAD(reserve)
{
	pthread_mutex_lock(&stock);
	pthread_barrier_wait(&both);
	pthread_mutex_lock(&ledger);
	return NULL;
}

THREAD(refund)
{
	pthread_mutex_lock(&ledger);
	pthread_barrier_wait(&both);
	pthread_mutex_lock(&stock);
	return NULL;
}

THREAD(latecomer)
{
	pthread_mutex_lock(&stock);
	is_over = 1;
	return NULL;
}

THREAD(take_work)
{
	pthread_mutex_lock(&queue);
	for (;;)
		pthread_cond_wait(&work, &queue);
	return NULL;
}

THREAD(joiner)
{
	pthread_t thread;

	CHECK(pthread_create(&thread, NULL, take_work, NULL) == 0 && pthread_join(thread, NULL) == 0);
	return NULL;
}

THREAD(spinner)
{
	for (;;)
		spin_ns(1000000);
	return NULL;
}

OWN_FRAME static void slow_holder(void)
{
	pthread_mutex_lock(&stock);
	usleep(40000);
	pthread_mutex_unlock(&stock);
	usleep(2000);
}

THREAD(quick_waiter)
{
	while (!is_over) {
		pthread_mutex_lock(&stock);
		pthread_mutex_unlock(&stock);
		usleep(1000);
	}
	return NULL;
}

THREAD(bystander)
{
	while (!is_over) {
		usleep(40000);
		pthread_cond_signal(&work);
	}
	return NULL;
}

// The kernel holds the lock for reading while it fills the pages.
OWN_FRAME static void populate(void)
{
	char *pages = mmap(NULL, 16 << 20, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);

	CHECK(pages != MAP_FAILED && munmap(pages, 16 << 20) == 0);
}

THREAD(mapper)
{
	while (!is_over) {
		munmap(new_pages(1), 4096);
		usleep(200);
	}
	return NULL;
}

int main(int argc, char **argv)
{
	CHECK(argc == 3 && pthread_barrier_init(&both, NULL, 3) == 0);
	int count = atoi(argv[2]);
	if (strcmp(argv[1], "deadlock") == 0) {
		start(reserve, "reserve");
		start(refund, "refund");
		pthread_barrier_wait(&both);
		for (int i = 0; i < count; i++)
			start(take_work, "pool");
		start(spinner, "spinner");
		usleep(300000);
		GATE("ready");
		return 0;
	}
	if (strcmp(argv[1], "held") == 0) {
		pthread_mutex_lock(&stock);
		start(latecomer, "latecomer");
		usleep(300000);
		GATE("ready");
		usleep(1000 * count);
		pthread_mutex_unlock(&stock);
		while (!is_over)
			usleep(1000);
		GATE("%d", count);
		return 0;
	}
	int is_convoy = strcmp(argv[1], "convoy") == 0;
	GATE("ready");
	for (int i = 0; i < (is_convoy ? 4 : 1); i++)
		start(is_convoy ? quick_waiter : mapper, "waiter");
	start(bystander, "bystander");
	start(joiner, "pool");
	for (int round = 0; round < count; round++)
		(is_convoy ? slow_holder : populate)();
	is_over = 1;
	GATE("%d", count);
	return 0;
}
