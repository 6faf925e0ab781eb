// cflags: -O1
// Writes 1, 2, ... 1000 bytes to /dev/null in `writer`, and makes no other write.
#include "common.h"
#include <fcntl.h>

OWN_FRAME static void writer(int file)
{
	static char bytes[1000];

	for (long size = 1; size <= 1000; size++)
		CHECK(write(file, bytes, size) == size);
}

int main(void)
{
	writer(open("/dev/null", O_WRONLY));
	return 0;
}
