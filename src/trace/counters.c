#include "trace/counters.h"

#define UNIT_BITS 5
#define SUB_BUCKET_BITS 3
#define SUB_BUCKET_COUNT (1 << SUB_BUCKET_BITS)

static int
get_bucket_index(uint64_t duration_ns)
{
    uint64_t units = duration_ns >> UNIT_BITS;
    if (units < SUB_BUCKET_COUNT) {
        return (int)units;
    }
    int shift = 63 - __builtin_clzll(units) - SUB_BUCKET_BITS;
    return Py_MIN(shift * SUB_BUCKET_COUNT + (int)(units >> shift), RL_BUSY_PERIOD_BUCKETS - 1);
}

static uint64_t
get_bucket_midpoint(int bucket)
{
    int shift = bucket < SUB_BUCKET_COUNT ? 0 : bucket / SUB_BUCKET_COUNT - 1;
    uint64_t units = (uint64_t)(bucket - shift * SUB_BUCKET_COUNT);
    return (2 * units + 1) << (shift + UNIT_BITS - 1);
}

static uint64_t
get_gc_elapsed_ns(const rl_counters *counters, const _Atomic int64_t *start_reading_ns,
                  uint64_t now_ns)
{
    return rl_gc_clock_get_elapsed(
        counters->gc_clock, atomic_load_explicit(start_reading_ns, memory_order_relaxed), now_ns);
}

static void
store_gc_reading(const rl_counters *counters, _Atomic int64_t *start_reading_ns, uint64_t now_ns)
{
    atomic_store_explicit(start_reading_ns, rl_gc_clock_read(counters->gc_clock, now_ns),
                          memory_order_relaxed);
}

void
rl_counters_switch(rl_counters *counters, rl_activity next_activity, uint64_t now_ns)
{
    uint64_t busy_start_ns = rl_counter_get(&counters->busy_start_ns);
    uint64_t idle_start_ns = rl_counter_get(&counters->idle_start_ns);
    if (busy_start_ns == 0) {
        store_gc_reading(counters, &counters->busy_start_gc_ns, now_ns);
    }
    rl_counter_set(&counters->busy_start_ns, next_activity == RL_BUSY ? now_ns : 0);
    rl_counter_set(&counters->idle_start_ns, next_activity == RL_IDLE ? now_ns : 0);
    if (busy_start_ns != 0 && next_activity != RL_BUSY) {
        rl_counter_add(&counters->gc_ns,
                       get_gc_elapsed_ns(counters, &counters->busy_start_gc_ns, now_ns));
    }
    if (busy_start_ns != 0) {
        uint64_t duration_ns = now_ns - busy_start_ns;
        rl_counter_add(&counters->busy_time_histogram[get_bucket_index(duration_ns)], duration_ns);
        if (duration_ns > rl_counter_get(&counters->max_busy_period_ns)) {
            rl_counter_set(&counters->max_busy_period_ns, duration_ns);
        }
    }
    else if (idle_start_ns != 0) {
        rl_counter_add(&counters->idle_ns, now_ns - idle_start_ns);
    }
}

static uint64_t
get_elapsed_ns(const rl_counter *start_counter, uint64_t now_ns)
{
    uint64_t start_ns = rl_counter_get(start_counter);
    return start_ns != 0 && start_ns < now_ns ? now_ns - start_ns : 0;
}

void
rl_counters_begin_gil_wait(rl_counters *counters, uint64_t now_ns)
{
    store_gc_reading(counters, &counters->gil_wait_start_gc_ns, now_ns);
    rl_counter_set(&counters->gil_wait_start_ns, now_ns);
}

/* Returns the duration of the current wait for the GIL, less any garbage collection during it. */
static uint64_t
get_gil_wait_ns(const rl_counters *counters, uint64_t now_ns)
{
    uint64_t wait_ns = get_elapsed_ns(&counters->gil_wait_start_ns, now_ns);
    uint64_t gc_ns = get_gc_elapsed_ns(counters, &counters->gil_wait_start_gc_ns, now_ns);
    return wait_ns > gc_ns ? wait_ns - gc_ns : 0;
}

void
rl_counters_end_gil_wait(rl_counters *counters, uint64_t now_ns)
{
    uint64_t wait_ns = get_gil_wait_ns(counters, now_ns);
    rl_counter_set(&counters->gil_wait_start_ns, 0);
    rl_counter_add(&counters->gil_wait_ns, wait_ns);
}

PyObject *
rl_counters_read(const rl_counters *counters, uint64_t now_ns)
{
    /* Include the current period, or a blocked loop's counters would stop advancing. */
    uint64_t idle_ns = rl_counter_get(&counters->idle_ns);
    idle_ns += get_elapsed_ns(&counters->idle_start_ns, now_ns);
    uint64_t busy_period_ns = get_elapsed_ns(&counters->busy_start_ns, now_ns);
    uint64_t max_busy_period_ns =
        Py_MAX(busy_period_ns, rl_counter_get(&counters->max_busy_period_ns));

    uint64_t gil_wait_ns = rl_counter_get(&counters->gil_wait_ns);
    gil_wait_ns += get_gil_wait_ns(counters, now_ns);
    uint64_t gc_ns = rl_counter_get(&counters->gc_ns);
    if (busy_period_ns != 0) {
        gc_ns += get_gc_elapsed_ns(counters, &counters->busy_start_gc_ns, now_ns);
    }

    PyObject *histogram = PyDict_New();
    for (int bucket = 0; histogram != NULL && bucket < RL_BUSY_PERIOD_BUCKETS; bucket++) {
        uint64_t bucket_ns = rl_counter_get(&counters->busy_time_histogram[bucket]);
        if (bucket == get_bucket_index(busy_period_ns)) {
            bucket_ns += busy_period_ns;
        }
        if (bucket_ns != 0) {
            PyObject *key = PyLong_FromUnsignedLongLong(get_bucket_midpoint(bucket));
            PyObject *value = key == NULL ? NULL : PyLong_FromUnsignedLongLong(bucket_ns);
            if (value == NULL || PyDict_SetItem(histogram, key, value) < 0) {
                Py_CLEAR(histogram);
            }
            Py_XDECREF(key);
            Py_XDECREF(value);
        }
    }
    typedef unsigned long long ull;
    return Py_BuildValue("KKKKKKN", (ull)rl_counter_get(&counters->iterations),
                         (ull)rl_counter_get(&counters->callbacks), (ull)idle_ns, (ull)gil_wait_ns,
                         (ull)gc_ns, (ull)max_busy_period_ns, histogram);
}
