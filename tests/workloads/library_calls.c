// cflags: -O2 -pthread
// Spends its time in many functions of the C library, on two threads.
#include <pthread.h>
#include <regex.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "spin.h"

#define WORDS 500

static int compare(const void *left, const void *right)
{
	return strcmp(*(char *const *)left, *(char *const *)right);
}

static void *work(void *pattern)
{
	char *words[WORDS], text[64];
	regex_t compiled;

	FOR_MS(1500) {
		regcomp(&compiled, pattern, REG_EXTENDED);
		for (int index = 0; index < WORDS; index++) {
			snprintf(text, sizeof(text), "%f item %d", strtod("0.37", NULL) * (index * 7919 % 1009), index);
			words[index] = strdup(text);
		}
		qsort(words, WORDS, sizeof(*words), compare);
		for (int index = 0; index < WORDS; index++) {
			regexec(&compiled, words[index], 0, NULL, 0);
			free(words[index]);
		}
		regfree(&compiled);
	}
	return NULL;
}

int main(void)
{
	pthread_t thread;

	pthread_create(&thread, NULL, work, "[0-9]+ (item|part) 4");
	work("^1.*7$");
	return pthread_join(thread, NULL);
}
