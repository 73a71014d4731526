/* Frames travel over a non-blocking socket, straight from and to the callers' buffers.
 *
 * A second connection stays idle, with keepalive on. The peer's kernel answers for it whatever the peer's
 * process is doing, so a timeout there means that the host is out of reach. A further stream of the same
 * path has none, and -1 in its place.
 */
#pragma once

#include <sys/types.h>

#include "deframer.h"

/* What a stream returns in place of a count. For BROKEN it sets `error`, unless the peer simply closed. */
enum { NOT_NOW = -1, BROKEN = -2 };

typedef struct tcp_link tcp_link_t;

struct tcp_link {
    link_t link;
    /* The plain socket's, unless TLS has put its own here. */
    ssize_t (*read)(tcp_link_t *, struct iovec *parts, int count);
    ssize_t (*write)(tcp_link_t *, struct iovec *parts, int count);
    int error;

    descriptor_t data, side;
    deframer_t deframer;
    bool is_readable, is_unwritable, is_held, side_has_news;
    /* The rest of a frame that the kernel took only in part: bytes of ours, in `kept`, then borrowed ones. */
    struct iovec rest[2];
    char *kept;
    transfer_t *loan;
};

/* These two need no lock. The descriptors are the caller's, and must stay open until the link stops. */
void tcp_init(tcp_link_t *tcp, int data_fd, int side_fd);
void tcp_destroy(tcp_link_t *tcp);
