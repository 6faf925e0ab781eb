// SPDX-License-Identifier: GPL-2.0 OR MIT
/*
 * A PMU for tests, with what no emulated one has: precise levels, weights and data sources. Timers drive it, and its
 * overflows take the kernel's real path. The x86-64 guests load it at boot; tests use it through tests/src/test_pmu.rs.
 *
 * Events
 *   test_pmu/ticks/       Counts the nanoseconds for which it is on a counter, times `step` (1 unless given, as in
 *                         test_pmu/ticks,step=3/). It samples anywhere, with weight 1 and no known data source.
 *   test_pmu/mem-loads/   Samples only on request, each LOAD_NS at most, and counts one period for each sample. A
 *                         frequency is taken as a period of 1. If it does not sample, it counts nothing.
 *
 * A thread requests samples by spinning in user mode with these registers (tests/workloads/weights.c does):
 *   r12  REQUEST    r13  the weight    r14  the data source    r15  how many samples it still wants
 * Each sample takes one from r15. So a function gets exactly the samples that it asks for, however busy the machine
 * is, and it waits for as long as nobody samples it.
 *
 * Settings, in /sys/module/test_pmu/parameters
 *   counters      How many events fit on a CPU. A larger group is EINVAL; more groups are multiplexed.
 *   max_precise   The highest precise_ip. A higher one is EOPNOTSUPP.
 *   weights       If N, samples have no weight and no data source: those fields hold rubbish and are not flagged.
 *   skid          Nanoseconds from a precise sample of `ticks` to its interrupt. As with PEBS and IBS, the sample then
 *                 has the earlier instruction pointer, and the interrupt's other registers and call chain.
 *
 * /proc/test_pmu has a line "CGROUP_ID WEIGHT DATA_SOURCE OVERFLOWS" for each combination delivered. A write clears it.
 * /proc/test_pmu_leaves has a line "CGROUP_ID FUNCTION" for each precise sample in the kernel, and is cleared with it.
 */
#include <linux/cgroup.h>
#include <linux/hrtimer.h>
#include <linux/module.h>
#include <linux/perf_event.h>
#include <linux/proc_fs.h>
#include <linux/sched/clock.h>
#include <linux/seq_file.h>
#include <linux/version.h>
#include <asm/irq_regs.h>

#define TICKS 1
#define LOADS 2
#define REQUEST 0x74657374706d7521ULL
#define LOAD_NS 1000000
#define SHORTEST_NS 100000
#define RUBBISH 0x5a5a5a5a5a5a5a5aULL
#define LEDGER_ROWS 1024
#define LEAF_ROWS 16384

static unsigned int counters = 4;
module_param(counters, uint, 0644);
static unsigned int max_precise = 2;
module_param(max_precise, uint, 0644);
static bool weights = true;
module_param(weights, bool, 0644);
static unsigned int skid;
module_param(skid, uint, 0644);
/* The addresses of perf_event_overflow and perf_callchain, which the kernel does not export. */
static unsigned long overflow, callchain;
module_param(overflow, ulong, 0);
module_param(callchain, ulong, 0);

typedef int overflow_function(struct perf_event *, struct perf_sample_data *, struct pt_regs *);
typedef struct perf_callchain_entry *callchain_function(struct perf_event *, struct pt_regs *);

/* A precise sample that waits for its interrupt. Only one event at a time can skid. */
struct skidding {
	struct task_struct *task;
	unsigned long ip, cs;
};
static DEFINE_PER_CPU(struct skidding, skidding);
static DEFINE_PER_CPU(unsigned int, counters_used);

static struct ledger_row {
	u64 cgroup, weight, source, overflows;
} ledger[LEDGER_ROWS];
static struct {
	u64 cgroup;
	void *ip;
} leaves[LEAF_ROWS];
static unsigned int ledger_rows, leaf_rows;
static DEFINE_RAW_SPINLOCK(ledger_lock);

/* Called with interrupts off. `leaf` is the address of a precise sample in the kernel, or 0. */
static void ledger_add(u64 weight, u64 source, unsigned long leaf)
{
	struct ledger_row *row;
	u64 cgroup;

	rcu_read_lock();
	cgroup = cgroup_id(task_css(current, perf_event_cgrp_id)->cgroup);
	rcu_read_unlock();

	raw_spin_lock(&ledger_lock);
	for (row = ledger; row < ledger + ledger_rows; row++)
		if (row->cgroup == cgroup && row->weight == weight && row->source == source)
			break;
	if (row < ledger + ledger_rows)
		row->overflows++;
	else if (ledger_rows < LEDGER_ROWS)
		ledger[ledger_rows++] = (struct ledger_row){ cgroup, weight, source, 1 };
	if (leaf && leaf_rows < LEAF_ROWS) {
		leaves[leaf_rows].cgroup = cgroup;
		leaves[leaf_rows++].ip = (void *)leaf;
	}
	raw_spin_unlock(&ledger_lock);
}

/* Rows are only ever added, so this needs no lock, under which looking up names would take too long. */
static int leaves_show(struct seq_file *file, void *unused)
{
	unsigned int rows = READ_ONCE(leaf_rows);

	for (unsigned int row = 0; row < rows; row++)
		seq_printf(file, "%llu %ps\n", leaves[row].cgroup, leaves[row].ip);
	return rows == LEAF_ROWS ? -ENOSPC : 0;
}

static int ledger_show(struct seq_file *file, void *unused)
{
	const struct ledger_row *row;
	int error;

	raw_spin_lock_irq(&ledger_lock);
	for (row = ledger; row < ledger + ledger_rows; row++)
		seq_printf(file, "%llu %llu %llu %llu\n", row->cgroup, row->weight, row->source, row->overflows);
	/* A full ledger may have missed some. */
	error = ledger_rows == LEDGER_ROWS ? -ENOSPC : 0;
	raw_spin_unlock_irq(&ledger_lock);
	return error;
}

static int ledger_open(struct inode *inode, struct file *file)
{
	return single_open(file, ledger_show, NULL);
}

static ssize_t ledger_clear(struct file *file, const char __user *text, size_t length, loff_t *position)
{
	raw_spin_lock_irq(&ledger_lock);
	ledger_rows = leaf_rows = 0;
	raw_spin_unlock_irq(&ledger_lock);
	return length;
}

static const struct proc_ops ledger_ops = {
	.proc_open = ledger_open,
	.proc_read = seq_read,
	.proc_write = ledger_clear,
	.proc_lseek = seq_lseek,
	.proc_release = single_release,
};

static u64 step(const struct perf_event *event)
{
	return max_t(u64, event->attr.config1, 1);
}

static void test_pmu_read(struct perf_event *event)
{
	u64 now = local_clock();

	if (event->attr.config == TICKS && !(event->hw.state & PERF_HES_STOPPED))
		local64_add((now - local64_xchg(&event->hw.prev_count, now)) * step(event), &event->count);
}

static void arm_timer(struct perf_event *event, s64 left)
{
	u64 period = event->attr.config == LOADS ? LOAD_NS : event->hw.sample_period / step(event);

	hrtimer_start(&event->hw.hrtimer, left > 0 ? left : max_t(u64, period, SHORTEST_NS),
		      HRTIMER_MODE_REL_PINNED_HARD);
}

static void test_pmu_start(struct perf_event *event, int flags)
{
	event->hw.state = 0;
	local64_set(&event->hw.prev_count, local_clock());
	if (is_sampling_event(event))
		arm_timer(event, local64_xchg(&event->hw.period_left, 0));
}

static void test_pmu_stop(struct perf_event *event, int flags)
{
	if (event->hw.state & PERF_HES_STOPPED)
		return;
	test_pmu_read(event);
	event->hw.state = PERF_HES_STOPPED | PERF_HES_UPTODATE;
	/* The timer is pinned to this CPU, so it can be running only if it is the caller. */
	if (is_sampling_event(event) && hrtimer_try_to_cancel(&event->hw.hrtimer) == 1)
		local64_set(&event->hw.period_left, hrtimer_expires_remaining(&event->hw.hrtimer));
}

/* `regs` are those of the sample, and `interrupt` those of its interrupt. */
static void deliver(struct perf_event *event, struct pt_regs *regs, struct pt_regs *interrupt, u64 weight, u64 source)
{
	u64 wanted = weights ? event->attr.sample_type : 0;
	struct perf_sample_data data;

	perf_sample_data_init(&data, 0, event->hw.last_period);
	data.weight.full = RUBBISH;
	data.data_src.val = RUBBISH;
	if (wanted & PERF_SAMPLE_WEIGHT)
		data.weight.full = weight;
	/* The upper fields, which are other latencies on real hardware, keep their rubbish. */
	if (wanted & PERF_SAMPLE_WEIGHT_STRUCT)
		data.weight.var1_dw = weight;
	if (wanted & PERF_SAMPLE_WEIGHT_TYPE)
		data.sample_flags |= PERF_SAMPLE_WEIGHT_TYPE;
	if (wanted & PERF_SAMPLE_DATA_SRC) {
		data.data_src.val = source;
		data.sample_flags |= PERF_SAMPLE_DATA_SRC;
	}
	if (event->attr.sample_type & PERF_SAMPLE_CALLCHAIN) {
		data.callchain = ((callchain_function *)callchain)(event, interrupt);
		data.sample_flags |= PERF_SAMPLE_CALLCHAIN;
#if LINUX_VERSION_CODE >= KERNEL_VERSION(6, 3, 0)
		/* A driver that supplies the chain must also count it in the size of the sample's record. */
		data.dyn_size += (1 + data.callchain->nr) * sizeof(u64);
#endif
	}
	ledger_add(weight, source, event->attr.precise_ip && !user_mode(regs) ? regs->ip : 0);
	if (((overflow_function *)overflow)(event, &data, regs))
		test_pmu_stop(event, 0);
}

static bool excluded(const struct perf_event *event, struct pt_regs *regs)
{
	if (user_mode(regs))
		return event->attr.exclude_user;
	return event->attr.exclude_kernel || (event->attr.exclude_idle && is_idle_task(current));
}

/* Notes a sample, or delivers the one that was noted. It gives the time to the next call, or 0 for a period. */
static s64 sample_with_skid(struct perf_event *event, struct pt_regs *interrupt)
{
	struct skidding *sample = this_cpu_ptr(&skidding);
	struct pt_regs regs = *interrupt;

	if (sample->task != current) {
		*sample = (struct skidding){ current, regs.ip, regs.cs };
		return skid;
	}
	regs.ip = sample->ip;
	regs.cs = sample->cs;
	sample->task = NULL;
	if (!excluded(event, &regs))
		deliver(event, &regs, interrupt, 1, PERF_MEM_NA);
	return 0;
}

static enum hrtimer_restart fire(struct hrtimer *timer)
{
	struct perf_event *event = container_of(timer, struct perf_event, hw.hrtimer);
	struct pt_regs *regs = get_irq_regs();
	s64 next = 0;

	test_pmu_read(event);
	if (regs && skid && event->attr.precise_ip && event->attr.config == TICKS) {
		next = sample_with_skid(event, regs);
	} else if (regs && !excluded(event, regs)) {
		if (event->attr.config == TICKS) {
			deliver(event, regs, regs, 1, PERF_MEM_NA);
		} else if (user_mode(regs) && regs->r12 == REQUEST && regs->r15) {
			regs->r15--;
			local64_add(event->hw.last_period, &event->count);
			deliver(event, regs, regs, regs->r13, regs->r14);
		}
	}
	if (!(event->hw.state & PERF_HES_STOPPED))
		arm_timer(event, next);
	return HRTIMER_NORESTART;
}

static int test_pmu_add(struct perf_event *event, int flags)
{
	if (this_cpu_read(counters_used) >= counters)
		return -EAGAIN;
	this_cpu_inc(counters_used);
	event->hw.state = PERF_HES_STOPPED | PERF_HES_UPTODATE;
	if (flags & PERF_EF_START)
		test_pmu_start(event, flags);
	return 0;
}

static void test_pmu_del(struct perf_event *event, int flags)
{
	test_pmu_stop(event, flags);
	this_cpu_dec(counters_used);
}

/* How many counters the group of `event` needs once the event has joined it. */
static unsigned int group_size(struct perf_event *event)
{
	struct perf_event *leader = event->group_leader, *sibling;
	unsigned int size = 1;

	if (leader == event)
		return size;
	size += leader->pmu == event->pmu;
	list_for_each_entry(sibling, &leader->sibling_list, sibling_list)
		size += sibling->pmu == event->pmu;
	return size;
}

static int test_pmu_event_init(struct perf_event *event)
{
	struct perf_event_attr *attr = &event->attr;

	if (attr->type != event->pmu->type)
		return -ENOENT;
	if (attr->precise_ip > max_precise || has_branch_stack(event))
		return -EOPNOTSUPP;
	if ((attr->config != TICKS && attr->config != LOADS) || group_size(event) > counters)
		return -EINVAL;
	if (!is_sampling_event(event))
		return 0;

	/* The rate of counting is known, so a frequency is a fixed period. */
	if (attr->freq) {
		attr->sample_period = attr->config == LOADS ? 1 : NSEC_PER_SEC * step(event) / attr->sample_freq;
		attr->freq = 0;
		event->hw.sample_period = attr->sample_period;
		event->hw.last_period = attr->sample_period;
	}
	local64_set(&event->hw.period_left, 0);
	hrtimer_init(&event->hw.hrtimer, CLOCK_MONOTONIC, HRTIMER_MODE_REL_HARD);
	event->hw.hrtimer.function = fire;
	return 0;
}

static ssize_t text_show(struct device *device, struct device_attribute *attribute, char *page)
{
	return sysfs_emit(page, "%s\n", container_of(attribute, struct perf_pmu_events_attr, attr)->event_str);
}

/* A file in sysfs with a fixed text. */
#define TEXT(file, text) \
	(&(struct perf_pmu_events_attr){ \
		.attr = { .attr = { .name = file, .mode = 0444 }, .show = text_show }, .event_str = text }.attr.attr)

static struct attribute *formats[] = { TEXT("event", "config:0-7"), TEXT("step", "config1:0-15"), NULL };
static struct attribute *aliases[] = { TEXT("ticks", "event=0x1"), TEXT("mem-loads", "event=0x2"), NULL };
static const struct attribute_group format_group = { .name = "format", .attrs = formats };
static const struct attribute_group alias_group = { .name = "events", .attrs = aliases };
static const struct attribute_group *groups[] = { &format_group, &alias_group, NULL };

static struct pmu test_pmu = {
	.module = THIS_MODULE,
	.task_ctx_nr = perf_hw_context,
#ifdef PERF_PMU_CAP_HETEROGENEOUS_CPUS
	/* Without this, 6.1 lets only one PMU count for tasks. */
	.capabilities = PERF_PMU_CAP_HETEROGENEOUS_CPUS,
#endif
	.attr_groups = groups,
	.event_init = test_pmu_event_init,
	.add = test_pmu_add,
	.del = test_pmu_del,
	.start = test_pmu_start,
	.stop = test_pmu_stop,
	.read = test_pmu_read,
};

/* There is no exit function: the module stays until the guest powers off. */
static int __init test_pmu_init(void)
{
	int error = overflow && callchain ? perf_pmu_register(&test_pmu, "test_pmu", -1) : -EINVAL;

	if (!error) {
		proc_create("test_pmu", 0644, NULL, &ledger_ops);
		proc_create_single("test_pmu_leaves", 0444, NULL, leaves_show);
	}
	return error;
}
module_init(test_pmu_init);

MODULE_DESCRIPTION("A PMU with known weights, for the tests of profiler");
MODULE_LICENSE("Dual MIT/GPL");
