/* The reference for the echo row: an epoll server that does one read and one write per message.
 *
 * Usage: echo_server [REPLY]. If REPLY is given, the server sends REPLY in place of the echo.
 * The server prints its port, and exits when its stdin is closed. */
#include "common.h"

static void
handle_read(int fd, const char *reply)
{
    static char buffer[READ_BYTES];
    ssize_t size = recv(fd, buffer, sizeof buffer, 0);
    if (size <= 0) {
        close(fd);
        return;
    }
    /* send() may block because the client always reads. The next recv() reports any error. */
    send(fd, reply ? reply : buffer, reply ? strlen(reply) : (size_t)size, MSG_NOSIGNAL);
}

int
main(int argc, char **argv)
{
    const char *reply = argc > 1 ? argv[1] : NULL;
    struct sockaddr_in address = make_loopback_address(0);
    socklen_t length = sizeof address;
    int listener = create_tcp_socket();
    check_or_exit(bind(listener, (struct sockaddr *)&address, length) == 0, "bind");
    check_or_exit(listen(listener, 4096) == 0, "listen");
    check_or_exit(getsockname(listener, (struct sockaddr *)&address, &length) == 0, "getsockname");
    printf("%d\n", ntohs(address.sin_port));
    fflush(stdout);

    int epoll_fd = epoll_create1(0);
    update_epoll(epoll_fd, EPOLL_CTL_ADD, listener, EPOLLIN, listener);
    update_epoll(epoll_fd, EPOLL_CTL_ADD, STDIN_FILENO, EPOLLIN, STDIN_FILENO);
    for (;;) {
        struct epoll_event events[MAX_EVENTS];
        int event_count = epoll_wait(epoll_fd, events, MAX_EVENTS, -1);
        for (int i = 0; i < event_count; i++) {
            int fd = events[i].data.fd;
            if (fd == STDIN_FILENO) {
                return 0;
            }
            if (fd == listener) {
                int client_fd = accept(listener, NULL, NULL);
                check_or_exit(client_fd >= 0, "accept");
                update_epoll(epoll_fd, EPOLL_CTL_ADD, client_fd, EPOLLIN, client_fd);
            }
            else {
                handle_read(fd, reply);
            }
        }
    }
}
