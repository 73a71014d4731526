#define _GNU_SOURCE
#include "shm.h"

#include <errno.h>
#include <sys/epoll.h>
#include <sys/socket.h>

enum {
    FRAME_SIZE = 64 << 10,
    /* Kept free of data, so that a farewell can be written while the peer is not reading. */
    URGENT_RESERVE = 8 << 10,
    FRAMES_PER_POLL = 4,
    ALIGNED_FROM = 512,
};

static shm_link_t *shm_of(link_t *link) { return container_of(link, shm_link_t, link); }

/* Payloads start on a cache line, unless they are small enough to share the header's. */
static size_t payload_offset(const header_t *header) {
    if (header->length < ALIGNED_FROM) return head_length(header);
    return ring_footprint(head_length(header)) - RING_WORD;
}

/* If the socket is full the peer has signals enough, and if it is broken we shall read so. */
static void wake_peer(shm_link_t *shm) { send(shm->socket.fd, "!", 1, MSG_DONTWAIT | MSG_NOSIGNAL); }

static void on_signal(descriptor_t *socket) {
    shm_link_t *shm = shm_of(socket->link);
    char signals[64];
    ssize_t count = recv(socket->fd, signals, sizeof signals, MSG_DONTWAIT);
    if (shm->is_hung_up || count > 0 || (count < 0 && (errno == EAGAIN || errno == EINTR))) return;
    shm->is_hung_up = true;
    shm->hung_up_at = shm->reader.position;
}

static bool has_room(link_t *link, size_t size, bool urgent) {
    shm_link_t *shm = shm_of(link);
    if (link->has_ended) return false;
    size += RING_LINE;
    shm->spare_wanted = urgent ? 0 : URGENT_RESERVE;
    shm->room_wanted = ring_has_room(&shm->writer, size, shm->spare_wanted) ? 0 : size;
    return !shm->room_wanted;
}

static bool room_has_come(shm_link_t *shm) {
    return shm->room_wanted && ring_has_room(&shm->writer, shm->room_wanted, shm->spare_wanted);
}

static bool write_frame(link_t *link, const header_t *head, const char *payload, transfer_t *loan) {
    (void)loan;
    shm_link_t *shm = shm_of(link);
    size_t size = payload_offset(head) + head->length;
    char *record = ring_reserve(&shm->writer, size);
    if (head->length) memcpy(record + payload_offset(head), payload, head->length);
    memcpy(record, head, head_length(head));
    if (ring_publish(&shm->writer, size)) wake_peer(shm);
    return false;
}

/* Returns whether there was a frame, and the link goes on. The peer may change the record while we read it,
 * so what is checked is copied first. */
static bool read_frame(shm_link_t *shm) {
    link_t *link = &shm->link;
    header_t header;
    ptrdiff_t room = ring_peek(&shm->reader);
    if (!room) {
        if (shm->is_hung_up) link_end(link, (ending_t){PEER_GONE, .text = "its process ended"});
        return false;
    }
    if (shm->is_hung_up && shm->reader.position - shm->hung_up_at >= RING_CAPACITY)
        return link_blame_peer(link, "records that lead round the ring for ever");
    if (room < (ptrdiff_t)sizeof header) return link_blame_peer(link, "a record that does not fit the ring");
    const char *record = ring_record(&shm->reader);
    memcpy(&header, record, sizeof header);
    __asm__ volatile("" : "+m"(header)); /* or the compiler may read the record again in place of the copy */
    if (!link_checks_header(link, &header)) return false;
    if (payload_offset(&header) + header.length > (size_t)room)
        return link_blame_peer(link, "a frame that does not fit its record");
    link_hand_over(link, &header, record + sizeof header, record + payload_offset(&header));
    if (link->has_ended) return false;
    if (ring_consume(&shm->reader, room)) wake_peer(shm);
    return true;
}

static bool poll_link(link_t *link) {
    shm_link_t *shm = shm_of(link);
    int frames = 0;
    while (frames < FRAMES_PER_POLL && read_frame(shm)) {
        frames++;
        if (engine_has_work_due(link->engine)) break;
    }
    if (link->has_ended) return true;
    if (room_has_come(shm)) {
        shm->room_wanted = 0;
        link->sink->ops->resume(link->sink);
    }
    return frames;
}

static bool arm(link_t *link) {
    shm_link_t *shm = shm_of(link);
    ring_set_asleep(&shm->reader, &shm->writer, true, shm->room_wanted);
    return !room_has_come(shm) && !ring_peek(&shm->reader) && !shm->is_hung_up;
}

static void disarm(link_t *link) {
    ring_set_asleep(&shm_of(link)->reader, &shm_of(link)->writer, false, false);
}

static int start(link_t *link) { return engine_watch(link->engine, &shm_of(link)->socket, EPOLLIN); }

static void stop(link_t *link) {
    if (link->engine) engine_unwatch(link->engine, &shm_of(link)->socket);
}

static const struct link_ops SHM = {
    has_room, write_frame, poll_link, arm, disarm, .start = start, .stop = stop,
};

void shm_init(shm_link_t *shm, int fd, void *segment, bool created_here) {
    ring_t *rings = segment;
    *shm = (shm_link_t){
        .link = {&SHM, .frame_size = FRAME_SIZE, .window = WINDOW, .spin_awaits = EXPECTS_MEMORY},
        .socket = {fd, &shm->link, on_signal},
        .writer.ring = &rings[created_here],
        .reader.ring = &rings[!created_here],
    };
}
