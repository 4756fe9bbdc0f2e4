#include "os/spin.h"

#include "os/platform.h"
#include "os/threads.h"

/* A timeout raises `backoff_level` by BACKOFF_STEP and a success lowers it by 1, so spinning
 * continues while two spins in three succeed. */
#define BACKOFF_STEP 2
/* At this level, the spinner skips 256 waits after each spin that times out. */
#define MAX_BACKOFF_LEVEL 9

/* Counting the cores reads several files, so the result is cached for a second. */
static bool
check_for_second_core(void)
{
    static _Atomic uint64_t expiry_ns;
    static atomic_bool has_second_core;
    uint64_t now_ns = rl_clock_now();
    if (now_ns >= expiry_ns) {
        expiry_ns = now_ns + RL_SECOND_NS;
        has_second_core = rl_cores_count_usable("") >= 2;
    }
    return has_second_core;
}

bool
rl_spinner_try_begin(rl_spinner *spinner)
{
    if (spinner->remaining_skips > 0) {
        spinner->remaining_skips--;
        return false;
    }
    return !RL_WINDOWS && check_for_second_core(); /* no gain has been measured on Windows */
}

void
rl_spin_until(rl_spinner *spinner, bool (*is_done)(void *), void *argument)
{
    uint64_t deadline_ns = rl_clock_now() + RL_MAX_SPIN_NS;
    while (!is_done(argument)) {
        if (rl_clock_now() >= deadline_ns) {
            spinner->backoff_level =
                Py_MIN(spinner->backoff_level + BACKOFF_STEP, MAX_BACKOFF_LEVEL);
            spinner->remaining_skips = 1U << (spinner->backoff_level - 1);
            return;
        }
        rl_spin_pause();
    }
    if (spinner->backoff_level > 0) {
        spinner->backoff_level--;
    }
}
