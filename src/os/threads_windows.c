#include "os/threads.h"

void
rl_thread_yield(void)
{
    SwitchToThread();
}

/* Only yields, because the minimum sleep on Windows is one system clock tick, up to 16 ms. */
void
rl_thread_back_off(void)
{
    SwitchToThread();
}
