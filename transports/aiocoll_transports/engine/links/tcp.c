#define _GNU_SOURCE
#include "tcp.h"

#include <errno.h>
#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

enum {
    /* The kernel cuts a write into packets of just under 64 KiB. A chunk in one frame would leave a last one
     * of a few hundred bytes, which made large calls over loopback a fifth slower. */
    FRAME_SIZE = 160 << 10,
    FRAMES_PER_POLL = 16,
    LAST_WORDS_MS = 6000,
};

static tcp_link_t *tcp_of(link_t *link) { return container_of(link, tcp_link_t, link); }

/* The plain socket */

static ssize_t checked(tcp_link_t *tcp, ssize_t result) {
    if (result > 0) return result;
    if (result < 0 && (errno == EAGAIN || errno == EINTR)) return NOT_NOW;
    if (result < 0 && errno != ECONNRESET && errno != EPIPE) tcp->error = errno;
    return BROKEN;
}

static ssize_t read_socket(tcp_link_t *tcp, struct iovec *parts, int count) {
    if (count == 1) return checked(tcp, recv(tcp->data.fd, parts->iov_base, parts->iov_len, MSG_DONTWAIT));
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = count};
    return checked(tcp, recvmsg(tcp->data.fd, &message, MSG_DONTWAIT));
}

static ssize_t write_socket(tcp_link_t *tcp, struct iovec *parts, int count) {
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = count};
    return checked(tcp, sendmsg(tcp->data.fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL));
}

/* Writing */

static void hold(link_t *link, bool held) {
    tcp_link_t *tcp = tcp_of(link);
    tcp->is_held = held && !tcp->is_unwritable; /* a broken link is read to its end, in turn or not */
    if (tcp->is_held) return;
    tcp->is_readable = true;
    engine_attend(link->engine, link);
}

/* Writes what the kernel takes. Returns whether that was all. */
static bool write_rest(tcp_link_t *tcp) {
    struct iovec *rest = tcp->rest;
    while (rest[0].iov_len || rest[1].iov_len) {
        if (tcp->is_unwritable) return false;
        int first = !rest[0].iov_len;
        ssize_t written = tcp->write(tcp, rest + first, 1 + (!first && rest[1].iov_len));
        if (written == BROKEN) { /* what the peer sent before it went says why, so the link ends by reading */
            tcp->is_unwritable = true;
            hold(&tcp->link, false);
        }
        if (written < 0) return false;
        for (int part = 0; part < 2; part++) {
            size_t step = (size_t)written < rest[part].iov_len ? (size_t)written : rest[part].iov_len;
            if (step)
                rest[part] = (struct iovec){(char *)rest[part].iov_base + step, rest[part].iov_len - step};
            written -= step;
        }
    }
    return true;
}

static bool keep(tcp_link_t *tcp, bool with_payload) {
    size_t ours = tcp->rest[0].iov_len, borrowed = with_payload ? tcp->rest[1].iov_len : 0;
    char *kept = reserve_realloc(tcp->link.engine->reserve, NULL, ours + borrowed);
    if (!kept) return link_out_of_memory(&tcp->link);
    memcpy(kept, tcp->rest[0].iov_base, ours);
    if (borrowed) memcpy(kept + ours, tcp->rest[1].iov_base, borrowed);
    free(tcp->kept);
    tcp->rest[0] = (struct iovec){tcp->kept = kept, ours + borrowed};
    tcp->rest[1].iov_len -= borrowed;
    return true;
}

static void give_back(tcp_link_t *tcp, bool sent) {
    transfer_t *loan = tcp->loan;
    tcp->loan = NULL;
    if (loan) tcp->link.sink->ops->returned(tcp->link.sink, loan, sent);
}

static bool has_room(link_t *link, size_t size, bool urgent) {
    (void)size, (void)urgent;
    return !tcp_of(link)->kept && !link->has_ended;
}

static bool write_frame(link_t *link, const header_t *head, const char *payload, transfer_t *loan) {
    tcp_link_t *tcp = tcp_of(link);
    tcp->rest[0] = (struct iovec){(void *)head, head_length(head)};
    tcp->rest[1] = (struct iovec){(void *)payload, head->length};
    if (write_rest(tcp) || link->has_ended || !keep(tcp, !loan)) return false;
    tcp->loan = loan;
    engine_attend(link->engine, link);
    return loan;
}

static void recall(link_t *link, transfer_t *loan) {
    if (loan == tcp_of(link)->loan && keep(tcp_of(link), true)) give_back(tcp_of(link), true);
}

/* Closing may reset the connection, which loses whatever the peer's kernel has not taken. */
static bool flushed(link_t *link) {
    tcp_link_t *tcp = tcp_of(link);
    int unacknowledged = 0;
    if (tcp->is_unwritable) return true;
    ioctl(tcp->data.fd, SIOCOUTQ, &unacknowledged);
    return !tcp->kept && !unacknowledged;
}

static bool resume_writing(tcp_link_t *tcp) {
    size_t unsent = tcp->rest[0].iov_len + tcp->rest[1].iov_len;
    if (write_rest(tcp)) {
        free(tcp->kept);
        tcp->kept = NULL;
        give_back(tcp, true);
        tcp->link.sink->ops->resume(tcp->link.sink);
    }
    return tcp->rest[0].iov_len + tcp->rest[1].iov_len < unsent;
}

/* Reading */

static bool read_frames(tcp_link_t *tcp) {
    link_t *link = &tcp->link;
    bool progressed = false, has_read = false;
    for (int frames = 0; frames < FRAMES_PER_POLL && !link->has_ended && !tcp->is_held;) {
        if (deframer_parse(&tcp->deframer, link)) {
            progressed = true;
            frames++;
            if (engine_has_work_due(link->engine)) break;
            continue;
        }
        if (has_read || link->has_ended || !(tcp->is_readable || *link->expected)) break;
        struct iovec spaces[2];
        int count = deframer_spaces(&tcp->deframer, link, spaces);
        ssize_t size = count ? tcp->read(tcp, spaces, count) : NOT_NOW;
        /* The descriptor signals only edges, so it is read until it has no more. */
        tcp->is_readable = size > 0;
        if (size == BROKEN)
            link_end(link,
                     (ending_t){tcp->error ? SOCKET_FAILED : PEER_GONE, "its connection closed", tcp->error});
        if (size < 0) break;
        deframer_filled(&tcp->deframer, link, size);
        progressed = has_read = true;
    }
    return progressed || link->has_ended;
}

static void drain(link_t *link) {
    tcp_of(link)->is_readable = true;
    for (int polls = 0; polls < MOST_DRAINING_POLLS && !link->has_ended && read_frames(tcp_of(link));)
        polls++;
}

static void read_side(tcp_link_t *tcp) {
    char ignored[256];
    ssize_t count = recv(tcp->side.fd, ignored, sizeof ignored, MSG_DONTWAIT);
    int error = count < 0 ? errno : 0;
    tcp->side_has_news = count > 0 || error == EINTR;
    if (tcp->side_has_news || error == EAGAIN) return;
    if (error) {
        bool was_reset = error == ECONNRESET || error == ECONNABORTED;
        drain(&tcp->link);
        return link_end(&tcp->link, (ending_t){was_reset ? SOCKET_FAILED : PEER_UNREACHABLE, .error = error});
    }
    /* The peer has closed. Its last bytes and its close are on their way over the data connection, which must
     * now notice for itself if they never come. */
    engine_unwatch(tcp->link.engine, &tcp->side);
    setsockopt(tcp->data.fd, IPPROTO_TCP, TCP_KEEPIDLE, &(int){1}, sizeof(int));
    setsockopt(tcp->data.fd, IPPROTO_TCP, TCP_KEEPINTVL, &(int){1}, sizeof(int));
    setsockopt(tcp->data.fd, IPPROTO_TCP, TCP_USER_TIMEOUT, &(int){LAST_WORDS_MS}, sizeof(int));
    setsockopt(tcp->data.fd, SOL_SOCKET, SO_KEEPALIVE, &(int){1}, sizeof(int));
}

static bool poll_link(link_t *link) {
    tcp_link_t *tcp = tcp_of(link);
    if (tcp->side_has_news) read_side(tcp);
    bool wrote = tcp->kept && !link->has_ended && resume_writing(tcp);
    return read_frames(tcp) || wrote || tcp->side_has_news;
}

static bool arm(link_t *link) { return !poll_link(link); }

static void on_data_ready(descriptor_t *data) { tcp_of(data->link)->is_readable = true; }

static void on_side_ready(descriptor_t *side) { tcp_of(side->link)->side_has_news = true; }

static int start(link_t *link) {
    tcp_link_t *tcp = tcp_of(link);
    int error = engine_watch(link->engine, &tcp->data, EPOLLIN | EPOLLOUT | EPOLLET);
    return error || tcp->side.fd < 0 ? error : engine_watch(link->engine, &tcp->side, EPOLLIN | EPOLLET);
}

static void stop(link_t *link) {
    if (!link->engine) return;
    engine_unwatch(link->engine, &tcp_of(link)->data);
    if (tcp_of(link)->side.fd >= 0) engine_unwatch(link->engine, &tcp_of(link)->side);
    give_back(tcp_of(link), false);
}

static const struct link_ops TCP = {
    has_room, write_frame, poll_link, arm, .start = start, .stop = stop, .recall = recall, .hold = hold,
    .flushed = flushed, .drain = drain,
};

void tcp_init(tcp_link_t *tcp, int data_fd, int side_fd) {
    *tcp = (tcp_link_t){
        .link = {&TCP, .frame_size = FRAME_SIZE, .window = WINDOW, .spin_awaits = EXPECTS_NETWORK},
        .read = read_socket,
        .write = write_socket,
        .data = {data_fd, &tcp->link, on_data_ready},
        .side = {side_fd, &tcp->link, on_side_ready},
        .is_readable = true,
    };
}

void tcp_destroy(tcp_link_t *tcp) {
    deframer_clear(&tcp->deframer);
    free(tcp->kept);
    tcp->kept = NULL;
}
