/* Helpers for echo_load.c and echo_server.c. Any failure exits the process. */
#ifndef BENCH_COMMON_H
#define BENCH_COMMON_H

#define _GNU_SOURCE
#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

enum { MAX_EVENTS = 1024, READ_BYTES = 256 * 1024 };

static inline void
check_or_exit(bool condition, const char *operation)
{
    if (!condition) {
        fprintf(stderr, "%s failed (last system error: %s)\n", operation, strerror(errno));
        exit(1);
    }
}

static inline struct sockaddr_in
make_loopback_address(int port)
{
    return (struct sockaddr_in){
        .sin_family = AF_INET, .sin_port = htons(port), .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
}

/* Returns a socket with TCP_NODELAY set. Accepted connections inherit the option. */
static inline int
create_tcp_socket(void)
{
    int enabled = 1;
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    check_or_exit(fd >= 0 &&
                      setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &enabled, sizeof enabled) == 0,
                  "socket");
    return fd;
}

static inline void
update_epoll(int epoll_fd, int operation, int fd, unsigned events, int token)
{
    struct epoll_event event = {.events = events, .data.fd = token};
    check_or_exit(epoll_ctl(epoll_fd, operation, fd, &event) == 0, "epoll_ctl");
}

#endif
