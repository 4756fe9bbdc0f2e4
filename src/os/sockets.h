/* sockets.h: portable socket calls. On failure they return -1 and set errno.
 *
 * No I/O call blocks. On Windows that requires a non-blocking socket, `errno` is Winsock's error
 * code except for EAGAIN, and `fd` is the 32 significant bits of a handle. */
#pragma once

#include "python/calls.h"

#include "os/platform.h"

#if RL_WINDOWS
#include "os/sockets_windows.h"
#else
#include "os/sockets_posix.h"
#endif

/* Both platform headers declare:
 *
 *   rl_socket_receive(fd, buffer, size, sender, sender_size)       recvfrom
 *   rl_socket_send(fd, vectors, count)                             send or sendmsg
 *   rl_socket_send_to(fd, data, size, recipient, recipient_size)   sendto
 *   rl_socket_shut_down(fd)                                        shutdown, for writing
 *   rl_socket_close(fd)
 *   rl_socket_raise()     with the GIL: raises `errno` as the socket module would, and returns -1
 */

/* The new descriptor is non-blocking and is closed on exec. */
int rl_socket_accept(int listener, struct sockaddr *address, socklen_t *size);

/* Returns whether accept() might succeed. This is several times cheaper than a failed accept(). */
bool rl_socket_has_pending_connection(int listener);

/* Sleeps for `duration_ns`, which is under a second, and returns whether the accept queue of
 * `listener` shrank meanwhile. Windows cannot sleep that briefly, and returns false at once. */
bool rl_socket_yield_accept_queue(int listener, uint64_t duration_ns);

/* Sets `code` to SO_ERROR, the result of a connect: 0 or an error number. */
int rl_socket_take_error(int fd, int *code);

/* Returns the number of bytes that a TCP socket has queued but not transmitted, or 0 if unknown. */
int rl_socket_get_unsent_size(int fd);
