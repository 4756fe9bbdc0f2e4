/* Windows has no fork, and a child is waited for through its handle. */
#include "os/platform.h"

int
rl_fork_start_counting(void)
{
    return 0;
}

unsigned
rl_fork_get_count(void)
{
    return 0;
}

void
rl_fork_lock(void)
{
}

void
rl_fork_unlock(void)
{
}

int
rl_process_open_descriptor(int pid)
{
    (void)pid;
    return -1;
}
