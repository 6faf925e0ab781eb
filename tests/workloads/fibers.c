// cflags: -O2 -fno-optimize-sibling-calls
// Computes in four fibers, each of which was started in another way. The first function of each says which.
#include <stdlib.h>
#include <ucontext.h>

#include "spin.h"

#define STACK_BYTES 65536

SPINNER(leaf)

#define FIBER(name)                                        \
	__attribute__((noipa)) static void name(void)      \
	{                                                  \
		FOR_MS(150)                                \
			leaf();                            \
		setcontext(&scheduler);                    \
	}

static ucontext_t scheduler;

FIBER(context_on_heap)
FIBER(context_on_own_stack)
FIBER(returns_to_zero)
FIBER(returns_to_label)

// Jumps to `function` on the stack at `top`, as if that had been called from `caller`. The second leads to a label of its own.
void start(char *top, void (*function)(void), void *caller);
void start_with_label(char *top, void (*function)(void));
#ifdef __x86_64__
__asm__(".text\n.p2align 4\nstart_with_label: lea finish(%rip), %rdx\nstart: mov %rdi, %rsp\npush %rdx\njmp *%rsi\nfinish: ud2\n");
#else
__asm__(".text\n.p2align 4\nstart_with_label: adr x2, finish\nstart: mov sp, x0\nmov x30, x2\nbr x1\nfinish: brk #0\n");
#endif

static void run_context(char *stack, void (*function)(void))
{
	ucontext_t fiber;

	getcontext(&fiber);
	fiber.uc_stack = (stack_t){ .ss_sp = stack, .ss_size = STACK_BYTES };
	fiber.uc_link = NULL;
	makecontext(&fiber, function, 0);
	swapcontext(&scheduler, &fiber);
}

int main(void)
{
	static int started;
	static char *heap;
	char own[STACK_BYTES];

	heap = calloc(1, STACK_BYTES + 1024);
	run_context(heap, context_on_heap);
	run_context(own, context_on_own_stack);
	getcontext(&scheduler);
	if (++started == 1)
		start(heap + STACK_BYTES, returns_to_zero, NULL);
	if (started == 2)
		start_with_label(heap + STACK_BYTES, returns_to_label);
	return 0;
}
