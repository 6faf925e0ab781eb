// cflags: -O1 -fno-omit-frame-pointer
// On CPU 1, does a little of what each latency source times, once for each byte on stdin: it is woken, calls `timed`,
// sleeps, waits for a lock in vain, reads a block of a loop device, and takes a page fault.
#include "common.h"
#include "loop_device.h"
#include <linux/futex.h>
#include <sys/syscall.h>

// As a mutex is while it is held and waited for.
static int locked = 2;

OWN_FRAME void timed(int device, char *page)
{
	CHECK(nanosleep(&(struct timespec){ .tv_nsec = 2000000 }, NULL) == 0);
	CHECK(syscall(SYS_futex, &locked, FUTEX_WAIT_PRIVATE, 2, &(struct timespec){ .tv_nsec = 2000000 }) < 0);
	CHECK(pread(device, page, 4096, 0) == 4096);
}

OWN_FRAME static void faults(char *page)
{
	FAULT(page);
}

int main(void)
{
	char *page = new_pages(1);
	int device = new_loop_device(8192);

	pin_to_cpu(1);
	// No code may have to be read from a disk later.
	CHECK(mlockall(MCL_CURRENT) == 0);
	char *unlocked = new_pages(1);
	GATE("ready");
	for (int round = 0; round < 1000; round++) {
		timed(device, page);
		faults(unlocked);
		GATE("1");
	}
	return 0;
}
