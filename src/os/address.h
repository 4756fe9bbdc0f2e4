/* address.h: conversion of IP and Unix socket addresses to and from Python objects. */
#pragma once

#include "os/sockets.h"

typedef struct {
    socklen_t size;
    union {
        struct sockaddr any;
        struct sockaddr_in ipv4;
        struct sockaddr_in6 ipv6;
        struct sockaddr_un local;
    };
} rl_address;

/* Initializes an rl_address for the kernel to fill in. */
#define RL_EMPTY_ADDRESS                                   \
    {                                                      \
        .size = sizeof(struct sockaddr_un), .local = { 0 } \
    }

/* Caches the last converted address, so that repeating it costs one comparison. */
typedef struct {
    rl_address address;
    PyObject *object;
} rl_address_cache;

static inline bool
rl_family_is_ip(int family)
{
    return family == AF_INET || family == AF_INET6;
}

/* Returns whether C converts addresses of `family`. Others use the socket object's methods. */
static inline bool
rl_family_is_native(int family)
{
    return rl_family_is_ip(family) || (RL_HAS_UNIX_SOCKETS && family == AF_UNIX);
}

/* Returns the peer's address if `is_peer` is set, otherwise the local one. Returns None if the
 * address is unset or its family is not native. `cache` may be NULL. */
PyObject *rl_socket_get_address(int fd, bool is_peer, rl_address_cache *cache);

/* Returns `address` as the socket module represents it. `cache` may be NULL. */
PyObject *rl_address_to_object(const rl_address *address, rl_address_cache *cache);

/* Stores `object` in `cache` if it is a numeric address of `family`. Returns false, with no
 * exception, for a host name or an invalid address. */
bool rl_address_from_object(PyObject *object, int family, rl_address_cache *cache);
