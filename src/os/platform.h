/* platform.h: platform detection, fork tracking and process descriptors. */
#pragma once

#if defined(__linux__) && !defined(RL_POSIX_ONLY)
#define RL_LINUX 1
#else
#define RL_LINUX 0
#endif

#ifdef _WIN32
#define RL_WINDOWS 1
#define ESHUTDOWN 10058 /* the Winsock value; the C runtime does not define it */
#else
#define RL_WINDOWS 0
#endif

/* 1 if a registration with the kernel's poller can outlive its descriptor, as with epoll. */
#ifdef __linux__
#define RL_KEEPS_CLOSED_DESCRIPTORS 1
#else
#define RL_KEEPS_CLOSED_DESCRIPTORS 0
#endif

/* 1 if the write end of a named FIFO polls as readable when the FIFO has data, and not when the
 * reader has closed. The tests that emulate macOS define RL_AS_MACOS. */
#if defined(__APPLE__) || defined(RL_AS_MACOS)
#define RL_FIFO_WRITER_POLLS_READABLE 1
#else
#define RL_FIFO_WRITER_POLLS_READABLE 0
#endif

/* Starts counting forks. Returns 0 or an errno value. */
int rl_fork_start_counting(void);

/* Returns a counter that changes in the child of each fork. An object compares the counter with a
 * saved value to detect that it was inherited. */
unsigned rl_fork_get_count(void);

/* Lock and unlock the mutex that fork() acquires, so that a child process never inherits a partial
 * update made under that mutex. */
void rl_fork_lock(void);
void rl_fork_unlock(void);

/* Returns a descriptor that becomes readable when the child `pid` exits, or -1 if unavailable. */
int rl_process_open_descriptor(int pid);
