// cflags: -O2 -freorder-blocks-and-partition -static-libstdc++ -static-libgcc -pthread
// exits WAY: calls the function of that name, which ends in some way other than a plain return. It prints how many of
// the calls reached an exit, how many did not, and a sum that depends on every one of them.
#include <csetjmp>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <stdexcept>
#include <thread>
#include <ucontext.h>
#include <unistd.h>
#include <vector>

#define TIMED extern "C" __attribute__((noipa))

static long finished, unfinished;
static volatile long sum;

TIMED void throws(int n)
{
	if (n % 3 == 0)
		throw std::runtime_error("expected");
	sum = sum + n;
}

// Its handler is in its cold part, and only the unwinder leads there.
TIMED int catches(int n)
{
	try {
		throws(n);
	} catch (const std::exception &) {
		return -n;
	}
	return n;
}

static std::jmp_buf landing;

TIMED void long_jumps(int depth, bool jump)
{
	if (depth > 0)
		long_jumps(depth - 1, jump);
	else if (jump)
		std::longjmp(landing, 1);
	sum = sum + 1;
}

static ucontext_t scheduler;

// Stays open while other coroutines run. It may go on in another thread.
TIMED void yields(ucontext_t *own)
{
	swapcontext(own, &scheduler);
	sum = sum + 1;
}

TIMED void recurses(int depth)
{
	if (depth > 1)
		recurses(depth - 1);
	sum = sum + depth;
}

__attribute__((noipa)) static long callee(long n)
{
	return n * 3;
}

__attribute__((noipa, cold)) static void rarely(long n)
{
	sum = sum + n;
}

static long (*volatile pointer)(long) = callee;

// Leaves by a jump to a function, to a library, through a pointer, and by a return from its cold part. Its switch is an
// indirect jump that stays.
TIMED long tail_calls(long n)
{
	switch (n % 7) {
	case 0:
		return callee(n);
	case 1:
		return pointer(n);
	case 2:
		return std::strlen(&"four"[n % 4]);
	case 3:
		rarely(n);
		return sum;
	case 4:
		return n * n;
	case 5:
		return n ^ 77;
	default:
		return n / 5;
	}
}

// Compilers seldom write this: a loop back to the first instruction, and a conditional jump to another function.
extern "C" long branches(long rounds, long leaves);
extern "C" __attribute__((noipa, used)) long branched_to(void)
{
	return 5;
}
asm(".pushsection .text; .globl branches; .type branches, %function; .p2align 2; branches:\n"
#ifdef __x86_64__
    "dec %rdi; jg branches; test %rsi, %rsi; jne branched_to; mov $9, %eax; ret\n"
#else
    "subs x0, x0, 1; b.gt branches; cbnz x1, branched_to; mov x0, 9; ret\n"
#endif
    ".size branches, . - branches; .popsection");

static std::vector<ucontext_t> coroutines;

static void coroutine(int index)
{
	yields(&coroutines[index]);
}

// Opens `count` calls at once. All but the last ten are then finished by another thread.
static void switch_coroutines(int count)
{
	const size_t stack_size = 4096;
	std::vector<char> stacks(count * stack_size);

	coroutines.resize(count);
	for (int index = 0; index < count; index++) {
		getcontext(&coroutines[index]);
		coroutines[index].uc_stack = { &stacks[index * stack_size], 0, stack_size };
		coroutines[index].uc_link = &scheduler;
		makecontext(&coroutines[index], (void (*)())coroutine, 1, index);
		swapcontext(&scheduler, &coroutines[index]);
	}
	std::thread([count] {
		for (int index = 0; index < count - 10; index++)
			swapcontext(&scheduler, &coroutines[index]);
	}).join();
	finished = count - 10, unfinished = 10;
}

__attribute__((noipa)) static void call_once(const char *way, int n)
{
	const auto is = [way](const char *name) { return std::strcmp(way, name) == 0; };

	if (is("throws") || is("catches")) {
		sum = sum + catches(n);
		(is("throws") && n % 3 == 0 ? unfinished : finished)++;
	} else if (is("long_jumps")) {
		if (setjmp(landing) == 0) {
			long_jumps(2, n % 4 == 0);
			finished += 3;
		} else {
			unfinished += 3;
		}
	} else {
		sum = sum + (is("branches") ? branches(n % 5 + 1, n % 2) : tail_calls(n));
		finished++;
	}
}

int main(int argc, char **argv)
{
	if (argc < 2)
		return 2;
	if (std::strcmp(argv[1], "yields") == 0) {
		switch_coroutines(argc > 2 ? std::atoi(argv[2]) : 100);
	} else if (std::strcmp(argv[1], "recurses") == 0) {
		// With a second argument its parent, the profiler, gets no CPU time meanwhile.
		if (argc > 2)
			kill(getppid(), SIGSTOP);
		recurses(1000);
		if (argc > 2)
			kill(getppid(), SIGCONT);
		finished = 1000;
	} else {
		for (int n = 0; n < 84; n++)
			call_once(argv[1], n);
	}
	std::printf("%ld %ld %ld\n", finished, unfinished, sum);
	return 7;
}
