// cflags: -O2 -fno-optimize-sibling-calls
// Computes below one hand-written function after another. Each keeps its frame in another way.
#include "spin.h"

SPINNER(leaf)

#define BEGIN(name) ".globl " #name "\n.type " #name ", %function\n.p2align 4\n" #name ":\n"
#define END(name) ".size " #name ", . - " #name "\n"
#define BARE(name, code) BEGIN(name) code END(name)
#define DESCRIBED(name, code) BEGIN(name) ".cfi_startproc\n" code ".cfi_endproc\n" END(name)

#ifdef __x86_64__
#define PRESERVED "r12"
#define COUNT_DOWN "mov $5000000, %ecx\n1: dec %ecx\njnz 1b\n"
__asm__(".text\n"
	DESCRIBED(count_down, COUNT_DOWN "ret\n")
	DESCRIBED(in_preserved_register,
		  "push %r12\n.cfi_def_cfa_offset 16\n.cfi_offset %r12, -16\nmov %rsp, %r12\n.cfi_def_cfa_register %r12\n"
		  "sub $100, %rsp\nand $-64, %rsp\ncall overwrites_it\n"
		  "mov %r12, %rsp\n.cfi_def_cfa_register %rsp\npop %r12\n.cfi_def_cfa_offset 8\nret\n")
	DESCRIBED(in_scratch_register,
		  "mov %rsp, %r11\n.cfi_def_cfa_register %r11\nsub $100, %rsp\nand $-64, %rsp\ncall count_down\n"
		  "mov %r11, %rsp\n.cfi_def_cfa_register %rsp\nret\n")
	DESCRIBED(returns_through_register,
		  "pop %rdx\n.cfi_def_cfa_offset 0\n.cfi_register %rip, %rdx\nmovq $0, -8(%rsp)\n" COUNT_DOWN
		  "push %rdx\n.cfi_def_cfa_offset 8\n.cfi_offset %rip, -8\nret\n")
	// The frame's address is *(rsp + r9 * 8) + 8.
	DESCRIBED(by_expression,
		  "mov %rsp, %rax\n.cfi_def_cfa_register %rax\nmov $5, %r9d\nsub $100, %rsp\nand $-64, %rsp\nmov %rax, (%rsp, %r9, 8)\n"
		  ".cfi_escape 0x0f, 10, 0x77, 0, 0x79, 0, 0x38, 0x1e, 0x22, 0x06, 0x23, 8\nxor %eax, %eax\ncall count_down\n"
		  "mov (%rsp, %r9, 8), %rsp\n.cfi_def_cfa %rsp, 8\nret\n")
	DESCRIBED(on_another_stack,
		  "push %rbp\n.cfi_def_cfa_offset 16\n.cfi_offset %rbp, -16\nmov %rsp, %rbp\n.cfi_def_cfa_register %rbp\n"
		  "mov %rdi, %rsp\ncall leaf\nleave\n.cfi_def_cfa %rsp, 8\nret\n")
	BARE(realigned_without_table,
	     "mov %rsp, %rax\nsub $100, %rsp\nand $-64, %rsp\nmov %rax, 8(%rsp)\ncall leaf\nmov 8(%rsp), %rsp\nret\n")
	// Its table does not tell of the zeros that it pushes.
	DESCRIBED(with_wrong_table, "push $0\npush $0\npush $0\ncall leaf\nadd $24, %rsp\nret\n"));
#else
#define PRESERVED "x19"
#define COUNT_DOWN "mov x1, #0x500000\n1: subs x1, x1, #1\nb.ne 1b\n"
#define ENTER "stp x29, x30, [sp, #-32]!\n.cfi_def_cfa_offset 32\n.cfi_offset x29, -32\n.cfi_offset x30, -24\n"
#define LEAVE ".cfi_def_cfa sp, 32\nldp x29, x30, [sp], #32\n.cfi_def_cfa_offset 0\n.cfi_restore x29\n.cfi_restore x30\nret\n"
#define REALIGN "sub x2, sp, #100\nand sp, x2, #-64\n"
__asm__(".text\n"
	DESCRIBED(count_down, COUNT_DOWN "ret\n")
	DESCRIBED(in_preserved_register,
		  ENTER "str x19, [sp, #16]\n.cfi_offset x19, -16\nmov x19, sp\n.cfi_def_cfa_register x19\n" REALIGN
		  "bl overwrites_it\nmov sp, x19\n.cfi_def_cfa_register sp\nldr x19, [sp, #16]\n" LEAVE)
	DESCRIBED(in_scratch_register,
		  ENTER "mov x9, sp\n.cfi_def_cfa_register x9\n" REALIGN "bl count_down\nmov sp, x9\n" LEAVE)
	DESCRIBED(returns_through_register, "mov x15, x30\n.cfi_register x30, x15\nbl count_down\nret x15\n")
	// The frame's address is *(sp + x9 * 8) + 32.
	DESCRIBED(by_expression,
		  ENTER "mov x3, sp\n.cfi_def_cfa_register x3\nmov x9, #5\n" REALIGN "str x3, [sp, x9, lsl #3]\n"
		  ".cfi_escape 0x0f, 10, 0x8f, 0, 0x79, 0, 0x38, 0x1e, 0x22, 0x06, 0x23, 32\nmov x3, #0\nbl count_down\n"
		  "ldr x3, [sp, x9, lsl #3]\nmov sp, x3\n" LEAVE)
	DESCRIBED(on_another_stack, ENTER "mov x29, sp\n.cfi_def_cfa_register x29\nmov sp, x0\nbl leaf\nmov sp, x29\n" LEAVE)
	BARE(realigned_without_table,
	     "stp xzr, x30, [sp, #-16]!\nmov x3, sp\n" REALIGN "str x3, [sp, #8]\nbl leaf\n"
	     "ldr x3, [sp, #8]\nmov sp, x3\nldp xzr, x30, [sp], #16\nret\n")
	// Its table does not tell of the zeros that it pushes.
	DESCRIBED(with_wrong_table, ENTER "stp xzr, xzr, [sp, #-32]!\nstr xzr, [sp, #16]\nbl leaf\nadd sp, sp, #32\n" LEAVE));
#endif

void in_preserved_register(char *), in_scratch_register(char *), returns_through_register(char *), by_expression(char *),
	on_another_stack(char *), realigned_without_table(char *), with_wrong_table(char *);

__attribute__((noipa)) static void leaves_it_alone(void)
{
	leaf();
}

void overwrites_it(void)
{
	register long value __asm__(PRESERVED) = 1;

	__asm__ volatile("" : "+r"(value));
	leaves_it_alone();
	__asm__ volatile("" : "+r"(value));
}

int main(void)
{
	static void (*const all[])(char *) = { in_preserved_register, in_scratch_register, returns_through_register, by_expression,
					       on_another_stack, realigned_without_table, with_wrong_table };
	// This stack lies above the frames that lead to it.
	_Alignas(16) char other_stack[4096];

	for (unsigned index = 0; index < sizeof(all) / sizeof(*all); index++)
		FOR_MS(150)
			all[index](other_stack + sizeof(other_stack));
	return 0;
}
