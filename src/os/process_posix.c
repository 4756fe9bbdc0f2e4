#include "python/compat.h"

#include "os/platform.h"

#include <pthread.h>
#include <unistd.h>
#if RL_LINUX
#include <sys/syscall.h>

/* A wheel is compiled against old headers. A kernel before 5.3 fails the call at run time. */
#ifndef __NR_pidfd_open
#define __NR_pidfd_open 434
#endif
#endif

static unsigned fork_count; /* written only in a forked child, which has one thread */
static atomic_bool is_counting;
static pthread_mutex_t fork_mutex = PTHREAD_MUTEX_INITIALIZER;

void
rl_fork_lock(void)
{
    pthread_mutex_lock(&fork_mutex);
}

void
rl_fork_unlock(void)
{
    pthread_mutex_unlock(&fork_mutex);
}

static void
count_fork(void)
{
    fork_count++;
    rl_fork_unlock();
}

int
rl_fork_start_counting(void)
{
    int code = atomic_exchange(&is_counting, true)
                   ? 0
                   : pthread_atfork(rl_fork_lock, rl_fork_unlock, count_fork);
    is_counting = code == 0;
    return code;
}

unsigned
rl_fork_get_count(void)
{
    return fork_count;
}

int
rl_process_open_descriptor(int pid)
{
#if RL_LINUX
    return (int)syscall(__NR_pidfd_open, pid, 0);
#else
    (void)pid;
    return -1;
#endif
}
