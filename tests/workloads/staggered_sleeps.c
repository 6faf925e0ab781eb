// cflags: -O1 -pthread
// 400 threads sleep for 0.8 s again and again, 2 ms apart. So at any moment some sleeps have only just begun.
#include "common.h"
#include <pthread.h>

OWN_FRAME static void *nap(__attribute__((unused)) void *unused)
{
	for (;;)
		usleep(800000);
	return NULL;
}

int main(void)
{
	for (int i = 0; i < 400; i++) {
		pthread_t thread;

		CHECK(pthread_create(&thread, NULL, nap, NULL) == 0 && pthread_setname_np(thread, "napper") == 0);
		usleep(2000);
	}
	GATE("ready");
	return 0;
}
