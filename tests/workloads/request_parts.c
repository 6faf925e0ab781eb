// cflags: -O1 -pthread
// request_parts calm|busy ROUNDS SCALE: a thread called `requests` is born, does its rounds and ends. Then this prints how long that
// thread lived, how long it spent in each of four functions by its own clock, and how often it blocked in the first, as it
// may for a page fault. SCALE multiplies their lengths.
//
// A calm round computes in `parse` and `render`, and sleeps in `ask_cache` and `ask_database`. In a busy one those two wait for
// another thread, for so short a time that there are some 20,000 switches a second. `render` then sleeps once, for long.
#include "common.h"
#include <pthread.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>

static int is_busy, questions[2], answers[2];
static long rounds, scale, life, spent[4], blocks_in_parse;

INLINE void compute(long us)
{
	// Rounds of one length could fall in step with the samples.
	spin_ns(scale * us * (500 + rand() % 1000));
}

INLINE void wait_us(long us)
{
	if (is_busy)
		CHECK(write(questions[1], &us, sizeof us) > 0 && read(answers[0], &us, 1) == 1);
	else
		usleep(scale * us);
}

OWN_FRAME static void parse(void)
{
	compute(is_busy ? 1 : 3000);
}

OWN_FRAME static void render(long round)
{
	if (!is_busy)
		compute(2000);
	else if (round == rounds / 2)
		usleep(300000);
}

OWN_FRAME static void ask_cache(void)
{
	wait_us(is_busy ? 70 : 2000);
}

OWN_FRAME static void ask_database(void)
{
	wait_us(is_busy ? 100 : 3500);
}

static void *answer(void *unused)
{
	// It then takes the CPU only once the thread that asked has blocked.
	CHECK(sched_setscheduler(0, SCHED_BATCH, &(struct sched_param){ 0 }) == 0);
	for (long us; read(questions[0], &us, sizeof us) > 0;) {
		compute(us);
		CHECK(write(answers[1], "", 1) == 1);
	}
	return unused;
}

static long blocks(void)
{
	struct rusage usage;

	CHECK(getrusage(RUSAGE_THREAD, &usage) == 0);
	return usage.ru_nvcsw;
}

#define TIMED(part, call) (call, before = now, now = now_ns(), spent[part] += now - before)

static void *requests(void *unused)
{
	long before, now = now_ns();

	for (long round = 0; round < rounds; round++) {
		TIMED(0, (blocks_in_parse -= blocks(), parse(), blocks_in_parse += blocks()));
		TIMED(1, ask_cache());
		TIMED(2, render(round));
		TIMED(3, ask_database());
	}
	life += now_ns();
	return unused;
}

int main(int argc, char **argv)
{
	pthread_t thread;

	CHECK(argc == 4 && pipe(questions) == 0 && pipe(answers) == 0);
	is_busy = strcmp(argv[1], "busy") == 0;
	// The two threads share a CPU, which is then never idle. A virtual CPU that is idle gets its timer late, often just as it is
	// woken, and the samples of a thread that runs for only microseconds would bunch up there.
	if (is_busy)
		pin_to_cpu(sched_getcpu());
	CHECK(pthread_create(&thread, NULL, answer, NULL) == 0);
	rounds = atol(argv[2]);
	scale = atol(argv[3]);
	GATE("ready");
	// A thread is born with the name of its parent.
	prctl(PR_SET_NAME, "requests");
	life = -now_ns();
	CHECK(pthread_create(&thread, NULL, requests, NULL) == 0);
	prctl(PR_SET_NAME, "main");
	CHECK(pthread_join(thread, NULL) == 0);
	GATE("%ld %ld %ld %ld %ld %ld", life, spent[0], spent[1], spent[2], spent[3], blocks_in_parse);
	return 0;
}
