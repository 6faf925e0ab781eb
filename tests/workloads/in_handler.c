// cflags: -O2 -fomit-frame-pointer
// Takes 100 page faults in a signal handler: main > raiser > (the signal) > handler.
#include "common.h"
#include <signal.h>

static char *page;

OWN_FRAME static void handler(int number)
{
	for (int i = 0; i < 100 * (number == SIGUSR1); i++)
		FAULT(page);
}

OWN_FRAME static int raiser(void)
{
	return raise(SIGUSR1) != 0;
}

int main(void)
{
	page = new_pages(1);
	signal(SIGUSR1, handler);
	CHECK(raiser() == 0);
	return 0;
}
