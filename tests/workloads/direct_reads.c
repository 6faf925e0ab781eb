// cflags: -O1
// direct_reads COUNT: makes a loop device, which goes when this ends, and reads COUNT blocks of it in `reader`.
#include "common.h"
#include <fcntl.h>
#include <linux/loop.h>
#include <sys/ioctl.h>

OWN_FRAME static void reader(int device, char *page, long count)
{
	for (long block = 0; block < count; block++)
		CHECK(pread(device, page, 4096, block * 8192) == 4096);
}

int main(int argc, char **argv)
{
	struct loop_config config = { .fd = memfd_create("disk", 0), .info.lo_flags = LO_FLAGS_AUTOCLEAR };
	char path[32], *page = new_pages(1);

	CHECK(argc == 2);
	long count = atol(argv[1]);
	CHECK(ftruncate(config.fd, count * 8192) == 0);
	snprintf(path, sizeof path, "/dev/loop%d", ioctl(open("/dev/loop-control", O_RDWR), LOOP_CTL_GET_FREE));
	int device = open(path, O_RDWR | O_DIRECT);
	CHECK(device >= 0 && ioctl(device, LOOP_CONFIGURE, &config) == 0);
	// No code may have to be read from a disk later.
	CHECK(mlockall(MCL_CURRENT) == 0);
	GATE("ready");
	reader(device, page, count);
	GATE("%ld", count);
	return 0;
}
