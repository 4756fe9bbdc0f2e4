/* spin.h: waiting for another thread or process without sleeping. Any thread, no GIL needed. */
#pragma once

#include "os/clock.h"

#define RL_MAX_SPIN_NS INT64_C(50000)

static inline void
rl_spin_pause(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* A fast reply arrives sooner than a sleeping thread can wake, but a spin that times out wastes a
 * core. So a spinner backs off exponentially after timeouts. One thread owns the spinner, which
 * starts zeroed. */
typedef struct {
    unsigned backoff_level;
    unsigned remaining_skips;
} rl_spinner;

/* Returns whether the caller should spin. During a back-off, decrements `remaining_skips` and
 * returns false. */
bool rl_spinner_try_begin(rl_spinner *spinner);

/* Spins until `is_done(argument)` returns true, for at most RL_MAX_SPIN_NS. */
void rl_spin_until(rl_spinner *spinner, bool (*is_done)(void *), void *argument);
