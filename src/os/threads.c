#include "os/threads.h"

#include "os/spin.h"

#define MAX_SPIN_ATTEMPTS 100

void
rl_mutex_spin_then_lock(rl_mutex *mutex)
{
    for (int i = 0; i < MAX_SPIN_ATTEMPTS; i++) {
        if (rl_mutex_trylock(mutex) == 0) {
            return;
        }
        rl_spin_pause();
    }
    rl_mutex_lock(mutex);
}

bool
rl_condition_wait(rl_condition *condition, rl_mutex *mutex, uint64_t deadline_ns)
{
    if (deadline_ns == RL_FOREVER) {
        uv_cond_wait(condition, mutex);
        return true;
    }
    uint64_t now_ns = rl_clock_now();
    return now_ns < deadline_ns && uv_cond_timedwait(condition, mutex, deadline_ns - now_ns) == 0;
}

void
rl_thread_sleep_without_gil(void)
{
    Py_BEGIN_ALLOW_THREADS
    uv_sleep(1);
    Py_END_ALLOW_THREADS
}
