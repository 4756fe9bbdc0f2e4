/* threads.h: mutexes and condition variables, built on libuv. Any thread may call these functions,
 * and only rl_thread_sleep_without_gil needs the GIL.
 *
 * Python creates the threads, so that profilers and tracers see them. A function that returns a
 * status returns 0 or a negative errno value. In a forked child, a mutex may be held by a thread
 * that no longer exists, so the child reinitializes the mutex without destroying it. */
#pragma once

#include "os/clock.h"

#include <uv.h>

typedef uv_mutex_t rl_mutex;
#define rl_mutex_init uv_mutex_init
#define rl_mutex_destroy uv_mutex_destroy
#define rl_mutex_lock uv_mutex_lock
#define rl_mutex_trylock uv_mutex_trylock
#define rl_mutex_unlock uv_mutex_unlock

/* Locks `mutex`, and spins briefly before blocking. Use this function when the critical section is
 * much shorter than a sleep and wake-up. */
void rl_mutex_spin_then_lock(rl_mutex *mutex);

typedef uv_cond_t rl_condition;
#define rl_condition_init uv_cond_init
#define rl_condition_destroy uv_cond_destroy
#define rl_condition_signal uv_cond_signal

/* Waits on `condition`. Returns false if `deadline_ns`, which may be RL_FOREVER, has passed. A true
 * result may be a spurious wake-up. */
bool rl_condition_wait(rl_condition *condition, rl_mutex *mutex, uint64_t deadline_ns);

/* Yields the CPU to another runnable thread. */
void rl_thread_yield(void);

/* Sleeps for about the wake-up latency of another thread. */
void rl_thread_back_off(void);

/* Releases the GIL, which the caller must hold, and sleeps for 1 ms. This polling is only for waits
 * that follow a rare race. */
void rl_thread_sleep_without_gil(void);

/* Returns the number of cores that the affinity mask and the cgroup quotas allow, at least 1.
 * `root` is a prefix for the /proc and /sys paths, and is empty except in tests. */
int rl_cores_count_usable(const char *root);
