/* sockets.h and descriptors.h on Windows, where a loop can watch only sockets. */
#include "os/descriptors.h"

#define MAX_BUFFER_COUNT 1024
/* Winsock copies a send of any size into the kernel if its buffer is not full. This limit keeps the
 * remainder in the transport, so that flow control works. It is larger than any datagram. */
#define MAX_SEND_BYTES ((size_t)256 * 1024)

static int
translate_error(int result)
{
    if (result < 0) {
        int code = WSAGetLastError();
        errno = code == WSAEWOULDBLOCK ? EAGAIN : code;
    }
    return result;
}

int
rl_socket_raise(void)
{
    PyErr_SetFromWindowsErr(errno);
    return -1;
}

ssize_t
rl_socket_receive(int fd, char *buffer, size_t size, struct sockaddr *sender,
                  socklen_t *sender_size)
{
    int capacity = (int)Py_MIN(size, INT_MAX);
    int count =
        translate_error(sender == NULL ? recv(fd, buffer, capacity, 0)
                                       : recvfrom(fd, buffer, capacity, 0, sender, sender_size));
    return count < 0 && errno == WSAEMSGSIZE ? capacity : count; /* the datagram was truncated */
}

ssize_t
rl_socket_send(int fd, struct iovec *vectors, int count)
{
    WSABUF buffers[MAX_BUFFER_COUNT];
    DWORD buffer_count = 0, sent;
    for (size_t remaining_size = MAX_SEND_BYTES;
         remaining_size > 0 && buffer_count < (DWORD)Py_MIN(count, MAX_BUFFER_COUNT);
         buffer_count++) {
        size_t size = Py_MIN(vectors[buffer_count].iov_len, remaining_size);
        buffers[buffer_count] = (WSABUF){(ULONG)size, vectors[buffer_count].iov_base};
        remaining_size -= size;
    }
    return translate_error(WSASend(fd, buffers, buffer_count, &sent, 0, NULL, NULL)) < 0
               ? -1
               : (ssize_t)sent;
}

ssize_t
rl_socket_send_to(int fd, const char *data, size_t size, const struct sockaddr *recipient,
                  socklen_t recipient_size)
{
    return translate_error(
        sendto(fd, data, (int)Py_MIN(size, INT_MAX), 0, recipient, recipient_size));
}

int
rl_socket_shut_down(int fd)
{
    return translate_error(shutdown(fd, SD_SEND));
}

int
rl_socket_close(int fd)
{
    return translate_error(closesocket(fd));
}

int
rl_socket_accept(int listener, struct sockaddr *address, socklen_t *size)
{
    int fd = translate_error((int)accept(listener, address, size));
    if (fd >= 0 && (!SetHandleInformation((HANDLE)(intptr_t)fd, HANDLE_FLAG_INHERIT, 0) ||
                    ioctlsocket(fd, (long)FIONBIO, &(u_long){1}) < 0)) {
        closesocket(fd);
        errno = WSAECONNABORTED;
        return -1;
    }
    if (fd < 0 && errno == WSAECONNRESET) { /* the client reset the connection */
        errno = WSAECONNABORTED;
    }
    return fd;
}

bool
rl_socket_has_pending_connection(int listener)
{
    return WSAPoll(&(WSAPOLLFD){.fd = listener, .events = POLLIN}, 1, 0) != 0;
}

bool
rl_socket_yield_accept_queue(int Py_UNUSED(listener), uint64_t Py_UNUSED(duration_ns))
{
    return false;
}

int
rl_socket_take_error(int fd, int *code)
{
    return translate_error(
        getsockopt(fd, SOL_SOCKET, SO_ERROR, (char *)code, &(int){sizeof *code}));
}

int
rl_socket_get_unsent_size(int Py_UNUSED(fd))
{
    return 0;
}

int
rl_descriptor_check(int fd)
{
    return translate_error(
        getsockopt(fd, SOL_SOCKET, SO_TYPE, (char *)&(int){0}, &(int){sizeof(int)}));
}

/* Windows cannot poll pipes for readiness, so they use the standard overlapped transports. */

rl_pipe_kind
rl_pipe_prepare(int Py_UNUSED(fd))
{
    return RL_NOT_A_PIPE;
}

ssize_t
rl_pipe_read(int Py_UNUSED(fd), char *Py_UNUSED(buffer), size_t Py_UNUSED(size))
{
    errno = WSAEOPNOTSUPP;
    return -1;
}

ssize_t
rl_pipe_write(int Py_UNUSED(fd), const struct iovec *Py_UNUSED(vectors), int Py_UNUSED(count))
{
    errno = WSAEOPNOTSUPP;
    return -1;
}
