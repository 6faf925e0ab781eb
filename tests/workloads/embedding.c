// Loads the libpython that its first argument names, and runs one script after another, each in a new interpreter. With
// `restart` Python is ended and started again for each; otherwise each gets a subinterpreter.
//
// The scripts differ only in the number of their function, which has one frame more than that number modulo 3.
#include "common.h"

#include <dlfcn.h>
#include <string.h>

#define SCRIPTS 24
#define CALL(result, name, ...) ((result(*)())dlsym(python, #name))(__VA_ARGS__)

int main(int count, char **words)
{
	CHECK(count == 3);
	void *python = dlopen(words[1], RTLD_NOW | RTLD_GLOBAL);
	const int restarts = strcmp(words[2], "restart") == 0;
	char script[256];

	CHECK(python != NULL);
	CALL(void, Py_Initialize);
	GATE("ready");
	for (int number = 100000; number < 100000 + SCRIPTS; number++) {
		snprintf(script, sizeof script,
			 "def spin():\n for _ in range(500000): pass\n"
			 "def made_%d(depth): made_%d(depth - 1) if depth else spin()\n"
			 "made_%d(%d %% 3)\n",
			 number, number, number, number);
		if (restarts) {
			CHECK(CALL(int, PyRun_SimpleString, script) == 0);
			CALL(void, Py_Finalize);
			CALL(void, Py_Initialize);
		} else {
			void *outer = CALL(void *, PyThreadState_Get), *inner = CALL(void *, Py_NewInterpreter);

			CHECK(CALL(int, PyRun_SimpleString, script) == 0);
			CALL(void, Py_EndInterpreter, inner);
			CALL(void *, PyThreadState_Swap, outer);
		}
	}
	GATE("%d", SCRIPTS);
}
