#include "channel.h"

#include <stdlib.h>

#include "matching.h"

enum { BULK_FRAME = 32 << 10 };

typedef struct {
    list_t queued;
    uint8_t kind;
    uint32_t number;
    size_t length;
    char payload[];
} urgent_t;

static channel_t *channel_of(sink_t *sink) { return container_of(sink, channel_t, sink); }

static size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

static bool is_linked(const channel_t *channel) { return channel->link && !channel->link->has_ended; }

static size_t cost_of(size_t size, const envelope_t *envelope) {
    return size + MESSAGE_COST + envelope->length;
}

static void enqueue(channel_t *channel, list_t *queue, list_t *node) {
    list_append(queue, node);
    channel->backlog++;
}

static void dequeue(channel_t *channel, list_t *node) {
    channel->backlog -= list_is_linked(node);
    list_remove(node);
}

/* Outgoing */

static bool write_frame(channel_t *channel, header_t *head, const char *payload, transfer_t *loan) {
    head->credit = channel->owed;
    channel->charged -= channel->owed;
    channel->owed = 0;
    channel->engine->effort += head->length + EFFORT_PER_STEP;
    return channel->link->ops->write(channel->link, head, payload, loan);
}

/* Never written on the spot: we may be inside the link, which is delivering a frame. */
static bool queue_urgent(channel_t *channel, uint8_t kind, uint32_t number, const char *payload,
                         size_t length) {
    if (channel->is_closed) return true;
    urgent_t *urgent = engine_allocate(channel->engine, sizeof *urgent + length);
    if (!urgent) return channel->link && link_out_of_memory(channel->link);
    *urgent = (urgent_t){.kind = kind, .number = number, .length = length};
    if (length) memcpy(urgent->payload, payload, length);
    enqueue(channel, &channel->urgent, &urgent->queued);
    engine_schedule(channel->engine, &channel->flush);
    return true;
}

bool channel_send_note(channel_t *channel, const char *bytes, size_t length) {
    return queue_urgent(channel, NOTE, 0, bytes, length);
}

static arrival_t *find_arrival(channel_t *channel, uint32_t number) {
    entry_t *entry = table_find(&channel->receiving, number);
    return entry ? container_of(entry, arrival_t, numbered) : NULL;
}

/* Prepares the next stretch while the last one is filled. */
static void grant_ahead(arrival_t *arrival) {
    bool is_wanted = arrival->granted <= arrival->received + arrival->channel->link->stretch;
    if (is_wanted && !arrival->grant_is_queued && arrival->granted < arrival->size) channel_grant(arrival);
}

static void grant_stretch(channel_t *channel, header_t *header) {
    arrival_t *arrival = find_arrival(channel, header->message);
    if (!arrival || !arrival->grant_is_queued) return; /* it was withdrawn, and its number perhaps reused */
    size_t offset = arrival->granted;
    header->size = smaller(arrival->size - offset, channel->link->stretch);
    arrival->granted += header->size;
    arrival->grant_is_queued = false;
    grant_ahead(arrival);
    /* That may have ended the link for want of memory, and it would never give a new loan back. */
    if (is_linked(channel)) header->strand = arrival_expose(arrival, offset, header->size);
}

static bool write_urgent(channel_t *channel, urgent_t *urgent) {
    header_t header = {.kind = urgent->kind, .length = urgent->length, .message = urgent->number};
    if (!channel->link->ops->has_room(channel->link, sizeof header + header.length, true)) return false;
    if (!is_linked(channel) || !router_lets_pass(channel, NULL)) return false;
    dequeue(channel, &urgent->queued);
    if (header.kind == GRANT && channel->link->stretch) grant_stretch(channel, &header);
    if (header.kind == CREDIT) {
        header.size = channel->wanted_window - channel->window;
        channel->window = channel->wanted_window;
    }
    if (is_linked(channel)) write_frame(channel, &header, urgent->payload, NULL);
    engine_free(channel->engine, urgent, sizeof *urgent + urgent->length);
    return true;
}

/* Gives the next frame of `send` the place of its stretch, and ends it no later than that. */
static void fit_to_stretch(header_t *header, transfer_t *send, const link_t *link) {
    if (send->written == send->stretches[0].end && send->stretch_count > 1)
        memmove(send->stretches, send->stretches + 1, --send->stretch_count * sizeof *send->stretches);
    header->strand = send->stretches[0].place;
    size_t frame_size = header->strand ? link->placed_frame_size : link->frame_size;
    header->length = smaller(send->stretches[0].end - send->written, frame_size);
}

static void describe_message(channel_t *channel, header_t *header, const transfer_t *send) {
    const call_t *call = send->call;
    header->kind = EAGER;
    header->epoch = call->epoch;
    header->sequence = call->sequence;
    header->strand = send->strand;
    header->size = send->size;
    header->indirect = send->is_indirect;
    header->slot = call->envelope->hash % ENVELOPE_SLOTS;
    const envelope_t *told = channel->told[header->slot];
    if (!told || !envelopes_equal(told, call->envelope)) header->envelope_length = call->envelope->length;
    if (send->size > MAX_EAGER || cost_of(send->size, call->envelope) > channel->credit) {
        header->kind = OFFER;
        header->length = 0;
    }
}

static void begin_message(channel_t *channel, const header_t *header, char *envelope_place,
                          transfer_t *send) {
    envelope_t *envelope = send->call->envelope, **told = &channel->told[header->slot];
    if (header->envelope_length) {
        memcpy(envelope_place, envelope->bytes, envelope->length);
        envelope_release(*told);
        *told = envelope_retain(envelope);
    }
    if (header->kind == EAGER) channel->credit -= cost_of(send->size, envelope);
    while (!++channel->last_number || channel_find_send(channel, channel->last_number)) continue;
    send->numbered.key = channel->last_number;
    if (header->kind == OFFER || header->length < send->size)
        table_add(&channel->sending, &send->numbered, channel->last_number);
}

static void forget_number(transfer_t *send) {
    bool is_numbered = send->state == SEND_OFFERED || send->state == SEND_STREAMING;
    if (is_numbered) table_remove(&send->channel->sending, &send->numbered);
}

static const char *gather_frame(transfer_t *send, size_t length) {
    send->gathered = send_next_offset(send);
    char *place = send->data + send->gathered;
    pieces_gather(send->pieces, send->written, place, length);
    send->gathered += length;
    return place;
}

/* Writes the next frame of `send`, unless there is no room. */
static bool write_part(channel_t *channel, transfer_t *send) {
    link_t *link = channel->link;
    struct {
        header_t header;
        char envelope[MAX_ENVELOPE];
    } head;
    header_t *header = &head.header;
    *header = (header_t){.kind = DATA, .length = smaller(send->size - send->written, link->frame_size)};
    if (send->state == SEND_QUEUED) {
        describe_message(channel, header, send);
    } else if (send->stretch_count) {
        fit_to_stretch(header, send, link);
    }
    bool fits = link->ops->fit ? link->ops->fit(link, header, send)
                               : link->ops->has_room(link, head_length(header) + header->length, false);
    if (!fits || !is_linked(channel) || !router_lets_pass(channel, header)) return false;

    const char *payload = send->data ? send->data + send->written : NULL;
    if (send->pieces) payload = link->gathers ? NULL : gather_frame(send, header->length);
    dequeue(channel, &send->queued);
    channel->stream_next = send->state == SEND_QUEUED;
    if (send->state == SEND_QUEUED) begin_message(channel, header, head.envelope, send);
    header->message = send->numbered.key;
    send->written += header->length;
    if (header->kind == OFFER) {
        send->state = SEND_OFFERED;
    } else if (send->written == send->size) {
        forget_number(send);
        send->state = SEND_WRITTEN;
    } else {
        send->state = SEND_STREAMING;
        if (!send->stretch_count || send->written < send->granted)
            enqueue(channel, &channel->streaming, &send->queued);
    }
    send->loans++;
    send->lender = channel;
    if (!write_frame(channel, header, payload, send)) transfer_returned(send, !link->has_ended);
    return true;
}

static bool write_next(channel_t *channel) {
    urgent_t *urgent = list_first(&channel->urgent, urgent_t, queued);
    if (urgent) return write_urgent(channel, urgent);
    transfer_t *fresh = list_first(&channel->fresh, transfer_t, queued);
    transfer_t *streaming = list_first(&channel->streaming, transfer_t, queued);
    return write_part(channel, streaming && (channel->stream_next || !fresh) ? streaming : fresh);
}

void channel_flush(channel_t *channel) {
    engine_t *engine = channel->engine;
    if (!channel->backlog || !is_linked(channel)) return;
    if (channel->link->needs_gil && !engine->has_gil) return engine_leave_to_python(engine, &channel->flush);
    if (channel->is_flushing) return engine_schedule(engine, &channel->flush);
    channel->is_flushing = true;
    while (write_next(channel) && channel->backlog && is_linked(channel)) {
        if (!engine_is_spent(engine)) continue;
        engine_schedule(engine, &channel->flush);
        break;
    }
    channel->is_flushing = false;
    if (channel->backlog) engine_attend(engine, channel->link);
}

static void run_flush(job_t *job) { channel_flush(container_of(job, channel_t, flush)); }

bool channel_flushed(channel_t *channel) {
    return channel->is_closed || (!channel->backlog && (!channel->link || link_flushed(channel->link)));
}

void channel_expect(channel_t *channel) {
    channel->expected++;
    if (channel->link) {
        engine_attend(channel->engine, channel->link);
    } else if (!channel->is_wanted && !channel->is_closed) {
        engine_raise(channel->engine, &channel->wanted, LINK_WANTED, channel->owner);
    }
}

void channel_submit(transfer_t *send) {
    enqueue(send->channel, &send->channel->fresh, &send->queued);
    channel_flush(send->channel);
}

void channel_drop(transfer_t *send) {
    channel_t *channel = send->channel;
    /* Even if it is all written, the link may yet spoil a frame. */
    if (send->state != SEND_QUEUED) queue_urgent(channel, CANCEL, send->numbered.key, NULL, 0);
    forget_number(send);
    dequeue(channel, &send->queued);
    transfer_finish(send, channel, send->written);
}

transfer_t *channel_find_send(channel_t *channel, uint32_t number) {
    entry_t *entry = table_find(&channel->sending, number);
    return entry ? container_of(entry, transfer_t, numbered) : NULL;
}

const char *channel_expose_offer(transfer_t *send) {
    if (send->pieces) pieces_gather(send->pieces, 0, send->data, send->size);
    send->pieces = NULL;
    return send->data;
}

void channel_settle_offer(transfer_t *send) {
    forget_number(send);
    send->state = SEND_WRITTEN;
    if (!send->loans) transfer_finish(send, send->channel, 0);
}

/* Incoming */

void channel_enlarge_window(channel_t *channel, size_t window) {
    if (smaller(window, MAX_WINDOW) <= channel->wanted_window) return;
    channel->wanted_window = smaller(window, MAX_WINDOW);
    queue_urgent(channel, CREDIT, 0, NULL, 0);
}

void channel_grant(arrival_t *arrival) {
    arrival->awaits_grant = false;
    arrival->grant_is_queued = true;
    queue_urgent(arrival->channel, GRANT, arrival->number, NULL, 0);
}

void channel_refund(arrival_t *arrival) {
    channel_t *channel = arrival->channel;
    bool was_little = channel->owed < WINDOW / 4;
    channel->owed += arrival->cost;
    arrival->cost = 0;
    if (was_little && channel->owed >= WINDOW / 4) queue_urgent(channel, CREDIT, 0, NULL, 0);
}

void channel_forget(arrival_t *arrival) {
    if (arrival->is_expected) table_remove(&arrival->channel->receiving, &arrival->numbered);
    arrival->is_expected = false;
}

static bool part_fits(channel_t *channel, size_t length, size_t outstanding) {
    bool fits = length == outstanding || (length < outstanding && length && length % PAYLOAD_UNIT == 0);
    return fits || link_blame_peer(channel->link, "a part that does not fit its message");
}

static bool take_grant(channel_t *channel, const header_t *header) {
    transfer_t *send = channel_find_send(channel, header->message); /* it may have been dropped meanwhile */
    if (!send || (send->state != SEND_OFFERED && !send->stretch_count)) return true;
    if (!send->data && send->size)
        return link_blame_peer(channel->link, "a grant of bytes that must be fetched");
    if (channel->link->stretch) {
        if (!part_fits(channel, header->size, send->size - send->granted)) return false;
        if (send->stretch_count == MOST_STRETCHES) return link_blame_peer(channel->link, "too many grants");
        send->stretches[send->stretch_count].end = send->granted += header->size;
        send->stretches[send->stretch_count++].place = header->strand;
    }
    if (!list_is_linked(&send->queued)) {
        send->state = SEND_STREAMING;
        enqueue(channel, &channel->streaming, &send->queued);
        engine_schedule(channel->engine, &channel->flush);
    }
    return true;
}

static bool learn_envelope(channel_t *channel, const header_t *header, const char *bytes) {
    envelope_t *envelope =
        reserve_realloc(channel->engine->reserve, NULL, sizeof *envelope + header->envelope_length);
    if (!envelope) return link_out_of_memory(channel->link);
    envelope->length = header->envelope_length;
    memcpy(envelope->bytes, bytes, envelope->length);
    fault_t fault = envelope_parse(envelope);
    envelope_release(fault ? envelope : channel->heard[header->slot]);
    if (fault) return link_blame_peer(channel->link, fault);
    channel->heard[header->slot] = envelope;
    return true;
}

static bool begin_arrival(channel_t *channel, const header_t *header, const char *envelope_bytes) {
    link_t *link = channel->link;
    if (header->envelope_length && !learn_envelope(channel, header, envelope_bytes)) return false;
    envelope_t *envelope = channel->heard[header->slot];
    if (!envelope) return link_blame_peer(link, "a message whose slot holds no envelope");
    size_t cost = header->kind == EAGER ? cost_of(header->size, envelope) : 0;
    if (header->kind == EAGER) {
        if (header->size > MAX_EAGER || channel->charged + cost > channel->window)
            return link_blame_peer(link, "a message that it had no credit for");
        if (!part_fits(channel, header->length, header->size)) return false;
    }
    bool more_follows = header->kind == OFFER || header->length < header->size;
    if (more_follows && (!header->message || find_arrival(channel, header->message)))
        return link_blame_peer(link, "two messages under one number");

    arrival_t *arrival = arrival_new(channel, envelope, header->size);
    if (!arrival) return link_out_of_memory(link);
    arrival->epoch = header->epoch;
    arrival->sequence = header->sequence;
    arrival->strand = header->strand;
    arrival->is_indirect = header->indirect;
    arrival->awaits_grant = header->kind == OFFER;
    channel->charged += arrival->cost = cost;
    if ((arrival->is_expected = more_follows))
        table_add(&channel->receiving, &arrival->numbered, arrival->number = header->message);
    if (header->kind == EAGER) channel->arriving = arrival;
    router_route(arrival);
    return !link->has_ended;
}

static bool begin_note(channel_t *channel, size_t length) {
    channel->note = engine_allocate(channel->engine, sizeof(note_t) + length);
    if (!channel->note) return link_out_of_memory(channel->link);
    *channel->note = (note_t){.length = length};
    return true;
}

void note_free(engine_t *engine, note_t *note) { engine_free(engine, note, sizeof *note + note->length); }

static bool begin(sink_t *sink, const header_t *header, const char *envelope) {
    channel_t *channel = channel_of(sink);
    if (!is_linked(channel)) return false;
    channel->arriving_number = header->message;
    channel->link->is_bulk = header->length >= BULK_FRAME;
    if ((channel->credit += header->credit) > channel->peer_window)
        return link_blame_peer(channel->link, "more credit than it was given");
    arrival_t *arrival;
    switch (header->kind) {
    case EAGER:
    case OFFER: return begin_arrival(channel, header, envelope);
    case GRANT: return take_grant(channel, header);
    case NOTE: return begin_note(channel, header->length);
    case DATA:
        if (!(arrival = find_arrival(channel, header->message)) || arrival->awaits_grant)
            return link_blame_peer(channel->link, "data that was neither announced nor granted");
        if (!part_fits(channel, header->length, arrival->size - arrival->received)) return false;
        channel->arriving = arrival;
        return true;
    case CANCEL:
        if ((arrival = find_arrival(channel, header->message))) arrival_withdraw(arrival);
        return true;
    case CREDIT:
        if (header->size > MAX_WINDOW - channel->peer_window)
            return link_blame_peer(channel->link, "a window that is too large");
        channel->peer_window += header->size;
        channel->credit += header->size;
        return true;
    default: return link_blame_peer(channel->link, "a frame that is not for this kind of link");
    }
}

static char *landing(sink_t *sink) {
    channel_t *channel = channel_of(sink);
    if (channel->note) return channel->note->bytes + channel->note->filled;
    return channel->arriving ? arrival_landing(channel->arriving) : NULL;
}

static void landed(sink_t *sink, size_t size) {
    channel_t *channel = channel_of(sink);
    if (channel->note) channel->note->filled += size;
    if (channel->arriving) channel->arriving->received += size;
}

static void absorb(sink_t *sink, const char *payload, size_t size) {
    channel_t *channel = channel_of(sink);
    if (!size) return;
    if (channel->note) memcpy(landing(sink), payload, size);
    if (channel->arriving) arrival_store(channel->arriving, payload, size);
    landed(sink, size);
}

static void finish(sink_t *sink) {
    channel_t *channel = channel_of(sink);
    arrival_t *arrival = channel->arriving;
    if (channel->note) engine_raise(channel->engine, &channel->note->event, NOTE_ARRIVED, channel->owner);
    channel->note = NULL;
    channel->arriving = NULL;
    if (!arrival) return;
    if (arrival->received == arrival->size && !arrival->is_spoilt) {
        channel_forget(arrival);
    } else if (arrival->granted) {
        grant_ahead(arrival);
    }
    arrival_progress(arrival);
}

static void resume(sink_t *sink) { engine_schedule(channel_of(sink)->engine, &channel_of(sink)->flush); }

static void returned(sink_t *sink, transfer_t *loan, bool sent) {
    (void)sink;
    transfer_returned(loan, sent);
}

static void ended(sink_t *sink, ending_t ending) {
    channel_t *channel = channel_of(sink);
    channel->ending = ending;
    if (!channel->is_closed) engine_raise(channel->engine, &channel->ended, LINK_ENDED, channel->owner);
}

/* The message keeps its place, but can never be complete. The news of why is still to come, in a note or as
 * the link's end, and the message is withdrawn only after that. */
static bool spoil(sink_t *sink) {
    channel_t *channel = channel_of(sink);
    arrival_t *arrival = channel->arriving;
    if (!arrival) return link_blame_peer(channel->link, "a note that it then withdrew");
    if (!arrival->is_expected)
        table_add(&channel->receiving, &arrival->numbered, arrival->number = channel->arriving_number);
    arrival->is_expected = arrival->is_spoilt = true;
    return true;
}

static bool can_wait(sink_t *sink) {
    channel_t *channel = channel_of(sink);
    bool is_early = channel->arriving && channel->arriving->state == ARRIVAL_HELD;
    return is_early && !channel->receives && !channel->sending.count;
}

static void lose(sink_t *sink, size_t size) {
    arrival_t *arrival = channel_of(sink)->arriving;
    if (!arrival) return (void)link_blame_peer(channel_of(sink)->link, "the loss of a note");
    arrival->received += size;
    arrival_lose(arrival);
}

static const struct sink_ops SINK = {
    begin, landing, landed, absorb, finish, resume, returned, ended, spoil, can_wait, lose,
};

/* Beginning and end */

void channel_init(channel_t *channel, router_t *router, void *owner, bool is_loopback) {
    *channel = (channel_t){
        {&SINK}, router->engine, router, owner, .is_loopback = is_loopback, .flush.run = run_flush};
    channel->window = channel->wanted_window = channel->peer_window = WINDOW;
    list_init(&channel->urgent);
    list_init(&channel->fresh);
    list_init(&channel->streaming);
}

void channel_attach(channel_t *channel, link_t *link) {
    channel->link = link;
    channel->credit = link->window;
    link_open(link, channel->engine, &channel->sink, &channel->expected);
    engine_schedule(channel->engine, &channel->flush);
}

static void drop_urgent(channel_t *channel) {
    list_for_each(urgent, &channel->urgent, urgent_t, queued) {
        dequeue(channel, &urgent->queued);
        engine_free(channel->engine, urgent, sizeof *urgent + urgent->length);
    }
}

void channel_unwant(channel_t *channel) {
    drop_urgent(channel);
    channel->is_wanted = false;
    if (channel->expected) engine_raise(channel->engine, &channel->wanted, LINK_WANTED, channel->owner);
}

static void drop_events(channel_t *channel) {
    list_for_each(event, &channel->engine->events, event_t, queued) {
        if (event->owner != channel->owner) continue;
        engine_withdraw(channel->engine, event);
        if (event->kind == NOTE_ARRIVED) {
            note_free(channel->engine, container_of(event, note_t, event));
        } else if (event->kind == MESSAGE_STRAYED) {
            stray_discard(container_of(event, arrival_t, strayed));
        }
    }
}

void channel_close(channel_t *channel) {
    if (channel->is_closed) return;
    channel->is_closed = true;
    if (channel->link) link_stop(channel->link);
    list_remove(&channel->flush.queued);
    drop_urgent(channel);
    arrival_t *cut_short = channel->arriving;
    channel->arriving = NULL;
    if (cut_short) arrival_withdraw(cut_short);
    for (entry_t *entry = table_take_all(&channel->receiving), *next; entry; entry = next) {
        next = entry->next;
        arrival_t *arrival = container_of(entry, arrival_t, numbered);
        arrival->is_expected = false;
        arrival_withdraw(arrival);
    }
    drop_events(channel);
    if (channel->note) note_free(channel->engine, channel->note);
    channel->note = NULL;
    for (int slot = 0; slot < ENVELOPE_SLOTS; slot++) {
        envelope_release(channel->told[slot]);
        envelope_release(channel->heard[slot]);
        channel->told[slot] = channel->heard[slot] = NULL;
    }
}
