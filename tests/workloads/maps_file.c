// cflags: -O1
// Usage: maps_file PATH
// Maps the start of a file as code, runs none of it, and waits to be ended.
#include "common.h"

#include <fcntl.h>

int main(int argc, char **argv)
{
	CHECK(argc == 2 && mmap(NULL, 4096, PROT_READ | PROT_EXEC, MAP_PRIVATE, open(argv[1], O_RDONLY), 0) != MAP_FAILED);
	pause();
	return 0;
}
