#include "os/threads.h"

#include <sched.h>

void
rl_thread_yield(void)
{
    sched_yield();
}

void
rl_thread_back_off(void)
{
    nanosleep(&(struct timespec){.tv_nsec = 10000}, NULL); /* Linux adds 50 us of timer slack */
}
