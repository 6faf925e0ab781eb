// cflags: -O1 -g
// For each pair of arguments COUNT MICROSECONDS, sleeps that many times for that long.
#include <stdlib.h>
#include <unistd.h>

int main(int argc, char **argv)
{
	for (int i = 1; i + 1 < argc; i += 2)
		for (int left = atoi(argv[i]); left > 0; left--)
			usleep(atoi(argv[i + 1]));
	return 0;
}
