#define _GNU_SOURCE
#include "shm.h"

#include <errno.h>
#include <sys/epoll.h>
#include <sys/socket.h>

enum { FRAMES_PER_POLL = 4 };

/* If the socket is full the peer has signals enough, and if it is broken we shall read so. */
void shm_wake_peer(shm_link_t *shm) { send(shm->socket.fd, "!", 1, MSG_DONTWAIT | MSG_NOSIGNAL); }

static void on_signal(descriptor_t *socket) {
    shm_reader_t *reader = &shm_of(socket->link)->reader;
    char signals[64];
    ssize_t count = recv(socket->fd, signals, sizeof signals, MSG_DONTWAIT);
    if (reader->is_hung_up || count > 0 || (count < 0 && (errno == EAGAIN || errno == EINTR))) return;
    reader->is_hung_up = true;
    reader->hung_up_at = reader->cursor.position;
}

static bool poll_link(link_t *link) {
    shm_link_t *shm = shm_of(link);
    int frames = 0;
    while (frames < FRAMES_PER_POLL && shm_read(shm)) {
        frames++;
        if (engine_has_work_due(link->engine)) break;
    }
    /* After reading, so that the loans which a peer read before its farewell count as sent. */
    return link->has_ended || (shm_awaits_reader(shm) && shm_follow_reader(shm)) || frames;
}

static bool arm(link_t *link) {
    shm_link_t *shm = shm_of(link);
    bool awaits_reader = shm_awaits_reader(shm);
    if (shm->reader.payload) shm->reader.patience = 0;
    shm_trim_ring(shm);
    ring_set_asleep(&shm->reader.cursor, &shm->writer.cursor, true, awaits_reader);
    return !shm_can_read(shm) && !(awaits_reader && (shm_follow_reader(shm) || shm_stop_waiting(shm)));
}

static void disarm(link_t *link) {
    ring_set_asleep(&shm_of(link)->reader.cursor, &shm_of(link)->writer.cursor, false, false);
}

static void drain(link_t *link) {
    for (int frames = 0; frames < MOST_DRAINING_POLLS && !link->has_ended; frames++) {
        shm_of(link)->reader.patience = 0;
        if (!shm_read(shm_of(link))) break;
    }
    if (!link->has_ended) shm_follow_reader(shm_of(link));
}

static int start(link_t *link) { return engine_watch(link->engine, &shm_of(link)->socket, EPOLLIN); }

static void stop(link_t *link) {
    if (!link->engine) return;
    engine_unwatch(link->engine, &shm_of(link)->socket);
    shm_stop_writing(shm_of(link));
}

static const struct link_ops SHM = {
    shm_has_room, shm_write, poll_link, arm, disarm, start, stop, shm_recall, shm_fit, .drain = drain,
};

void shm_init(shm_link_t *shm, int fd, void *rings, bool created_here, segment_t *own, peer_segment_t peer) {
    lane_memory_t *lanes = rings;
    *shm = (shm_link_t){
        .link = {&SHM, .frame_size = CELL_SIZE, .window = WINDOW, .gathers = true,
                 .spin_awaits = EXPECTS_MEMORY,
                 .peer_reads_loans = true},
        .socket = {fd, &shm->link, on_signal},
        .own = own,
        .peer = peer,
        .reader.cursor.ring = &lanes[!created_here].ring,
        .writer = {.cursor.ring = &lanes[created_here].ring, .holder.writer = &shm->writer.cursor},
    };
}
