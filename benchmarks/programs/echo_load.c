/* A load generator for a loopback echo server. Each connection keeps one message in flight.
 *
 * Usage: echo_load PORT SERVER_PID CONNECTIONS SIZE WARM_UP SECONDS PAUSE (times in seconds).
 * The program compares every byte, and prints as JSON the wall time and the server's CPU time per
 * message, and the 99th percentile of the round-trip times. */
#include "common.h"

#include <time.h>

enum { MAX_LATENCIES = 1 << 22, CONNECT_BATCH_SIZE = 1000, TIMEOUT_MS = 10000 };

typedef struct {
    int fd;
    size_t sent_bytes, received_bytes;
    bool polls_writable;
    double start_time;
} connection;

static int epoll_fd;
static connection *connections;
static char *message;
static size_t message_size;
static double pause_seconds;
static float latencies[MAX_LATENCIES];
static size_t completed_count;

static double
read_clock_seconds(clockid_t clock)
{
    struct timespec now;
    check_or_exit(clock_gettime(clock, &now) == 0, "clock_gettime");
    return now.tv_sec + now.tv_nsec / 1e9;
}

static void
send_remainder(connection *client)
{
    ssize_t size = send(client->fd, message + client->sent_bytes, message_size - client->sent_bytes,
                        MSG_DONTWAIT | MSG_NOSIGNAL);
    check_or_exit(size >= 0 || errno == EAGAIN, "send");
    client->sent_bytes += size > 0 ? size : 0;
    if (client->polls_writable != (client->sent_bytes < message_size)) {
        client->polls_writable = !client->polls_writable;
        unsigned events = EPOLLIN | (client->polls_writable ? EPOLLOUT : 0);
        update_epoll(epoll_fd, EPOLL_CTL_MOD, client->fd, events, client - connections);
    }
}

static void
start_message(connection *client)
{
    if (pause_seconds > 0) {
        usleep(pause_seconds * 1e6);
    }
    client->sent_bytes = client->received_bytes = 0;
    client->start_time = read_clock_seconds(CLOCK_MONOTONIC);
    send_remainder(client);
}

/* Returns whether the echo is complete. */
static bool
receive_echo(connection *client)
{
    static char buffer[READ_BYTES];
    ssize_t size = recv(client->fd, buffer, sizeof buffer, MSG_DONTWAIT);
    check_or_exit(size > 0, "recv");
    check_or_exit(client->received_bytes + size <= client->sent_bytes &&
                      memcmp(buffer, message + client->received_bytes, size) == 0,
                  "comparing the echo");
    client->received_bytes += size;
    return client->received_bytes == message_size;
}

/* Runs until `seconds` have elapsed and at least `min_count` echoes are complete. */
static void
exchange_messages(double seconds, size_t min_count, bool send_again)
{
    double deadline = read_clock_seconds(CLOCK_MONOTONIC) + seconds;
    completed_count = 0;
    while (completed_count < min_count || read_clock_seconds(CLOCK_MONOTONIC) < deadline) {
        struct epoll_event events[MAX_EVENTS];
        int event_count = epoll_wait(epoll_fd, events, MAX_EVENTS, TIMEOUT_MS);
        check_or_exit(event_count > 0, "epoll_wait");
        for (int i = 0; i < event_count; i++) {
            connection *client = &connections[events[i].data.fd];
            if (events[i].events & EPOLLOUT) {
                send_remainder(client);
            }
            if (!(events[i].events & ~EPOLLOUT)) {
                continue;
            }
            if (receive_echo(client)) {
                latencies[completed_count++ % MAX_LATENCIES] =
                    read_clock_seconds(CLOCK_MONOTONIC) - client->start_time;
                if (send_again) {
                    start_message(client);
                }
            }
        }
    }
}

/* Connects in batches that fit the server's backlog. Each batch completes one echo first. */
static void
open_connections(int port, int connection_count)
{
    struct sockaddr_in address = make_loopback_address(port);
    /* Closing with a reset leaves no port in TIME_WAIT for the next row. */
    struct linger reset = {.l_onoff = 1};
    size_t pending_count = 0;
    for (int i = 0; i < connection_count; i++) {
        int fd = connections[i].fd = create_tcp_socket();
        check_or_exit(setsockopt(fd, SOL_SOCKET, SO_LINGER, &reset, sizeof reset) == 0,
                      "setsockopt");
        check_or_exit(connect(fd, (struct sockaddr *)&address, sizeof address) == 0, "connect");
        update_epoll(epoll_fd, EPOLL_CTL_ADD, fd, EPOLLIN, i);
        start_message(&connections[i]);
        pending_count++;
        if (pending_count == CONNECT_BATCH_SIZE || i == connection_count - 1) {
            exchange_messages(0, pending_count, false);
            pending_count = 0;
        }
    }
}

static int
compare_floats(const void *left, const void *right)
{
    float a = *(const float *)left, b = *(const float *)right;
    return (a > b) - (a < b);
}

int
main(int argc, char **argv)
{
    check_or_exit(argc == 8, "checking for 7 arguments");
    clockid_t server_cpu_clock;
    check_or_exit(clock_getcpuclockid(atoi(argv[2]), &server_cpu_clock) == 0,
                  "clock_getcpuclockid");
    int connection_count = atoi(argv[3]);
    message_size = atol(argv[4]);
    pause_seconds = atof(argv[7]);
    epoll_fd = epoll_create1(0);
    connections = calloc(connection_count, sizeof *connections);
    message = malloc(message_size);
    check_or_exit(epoll_fd >= 0 && connections && message, "epoll_create1 or malloc");
    for (size_t i = 0; i < message_size; i++) {
        message[i] = (char)random();
    }

    open_connections(atoi(argv[1]), connection_count);
    for (int i = 0; i < connection_count; i++) {
        start_message(&connections[i]);
    }
    exchange_messages(atof(argv[5]), connection_count, true);

    double cpu = read_clock_seconds(server_cpu_clock), wall = read_clock_seconds(CLOCK_MONOTONIC);
    /* At least 4 echoes per connection limit the error from messages that are in flight
     * when the timing starts and stops. */
    exchange_messages(atof(argv[6]), 4 * connection_count, true);
    wall = read_clock_seconds(CLOCK_MONOTONIC) - wall;
    cpu = read_clock_seconds(server_cpu_clock) - cpu;

    size_t latency_count = completed_count < MAX_LATENCIES ? completed_count : MAX_LATENCIES;
    qsort(latencies, latency_count, sizeof *latencies, compare_floats);
    printf("{\"wall\": %g, \"cpu\": %g, \"p99\": %g}\n", wall / completed_count,
           cpu / completed_count, latencies[(latency_count - 1) * 99 / 100]);
    return 0;
}
