#include "matching.h"

#include "copy.h"

static engine_t *engine_of(const arrival_t *arrival) { return arrival->channel->engine; }

/* Arrivals */

arrival_t *arrival_new(channel_t *channel, envelope_t *envelope, size_t size) {
    arrival_t *arrival = engine_allocate_zeroed(channel->engine, sizeof *arrival);
    if (!arrival) return NULL;
    arrival->channel = channel;
    arrival->envelope = envelope_retain(envelope);
    arrival->size = size;
    arrival->serial = ++channel->router->arrivals;
    return arrival;
}

static bool is_in_mid_frame(const arrival_t *arrival) { return arrival->channel->arriving == arrival; }

bool arrival_is_complete(const arrival_t *arrival) {
    return !arrival->is_expected && !is_in_mid_frame(arrival);
}

static void drop_stash(arrival_t *arrival) {
    engine_free(engine_of(arrival), arrival->stash, arrival->size);
    arrival->stash = NULL;
}

/* For a message that must wait. Without memory its bytes are lost, and so is the link. */
static bool make_stash(arrival_t *arrival) {
    if (arrival->stash || arrival->awaits_grant || arrival->is_lost) return true;
    arrival->stash = engine_allocate(engine_of(arrival), arrival->size);
    return arrival->stash || link_out_of_memory(arrival->channel->link);
}

/* Nobody wants it any more. It is freed once the last of its frames has come. */
static void discard(arrival_t *arrival) {
    arrival->state = ARRIVAL_LOOSE;
    arrival->receive = NULL;
    drop_stash(arrival);
    if (arrival->awaits_grant) channel_forget(arrival);
    if (!arrival_is_complete(arrival)) return;
    channel_refund(arrival);
    envelope_release(arrival->envelope);
    engine_free(engine_of(arrival), arrival, sizeof *arrival);
}

static void store(const transfer_t *receive, size_t offset, const char *payload, size_t size) {
    if (!size) return;
    if (receive->pieces) return pieces_scatter(receive->pieces, offset, payload, size);
    char *target = receive->data + offset;
    if (!receive->kernel) {
        if (target == payload) return; /* the peer has written it there */
        copy_part(target, payload, size, receive->size);
    } else if (receive->incoming_first) {
        receive->kernel(target, payload, receive->operand + offset, size / receive->itemsize);
    } else {
        receive->kernel(target, receive->operand + offset, payload, size / receive->itemsize);
    }
}

static transfer_t *landing_receive(const arrival_t *arrival) {
    return arrival->receive && arrival->receive->state == RECEIVE_LANDING ? arrival->receive : NULL;
}

static bool lands_in_place(const transfer_t *receive) { return !receive->kernel && !receive->pieces; }

char *arrival_landing(arrival_t *arrival) {
    if (arrival->stash) return arrival->stash + arrival->received;
    transfer_t *receive = landing_receive(arrival);
    return receive && lands_in_place(receive) ? receive->data + arrival->received : NULL;
}

void arrival_store(arrival_t *arrival, const char *payload, size_t size) {
    if (arrival->stash) {
        copy_bytes(arrival->stash + arrival->received, payload, size);
    } else if (landing_receive(arrival)) {
        store(arrival->receive, arrival->received, payload, size);
    }
}

uint32_t arrival_expose(arrival_t *arrival, size_t offset, size_t size) {
    link_t *link = arrival->channel->link;
    transfer_t *receive = landing_receive(arrival);
    if (!receive) return 0;
    if (!lands_in_place(receive)) return link->ops->expose(link, arrival->number, NULL, size, NULL);
    receive->loans++;
    receive->lender = arrival->channel;
    uint32_t place = link->ops->expose(link, arrival->number, receive->data + offset, size, receive);
    if (!place) transfer_returned(receive, true);
    return place;
}

/* Binding */

static void write_receipt(const transfer_t *receive) {
    arrival_t *arrival = receive->arrival;
    call_t *call = receive->call;
    if (!call->lane->is_for_messages) return;
    envelope_release(call->receipt.envelope);
    call->receipt = (receipt_t){arrival->channel, envelope_retain(arrival->envelope), arrival->serial,
                                receive->data, receive->pieces, arrival->size, arrival->is_lost};
}

static void conclude(transfer_t *receive, size_t counted) {
    arrival_t *arrival = receive->arrival;
    channel_t *channel = arrival->channel;
    write_receipt(receive);
    engine_withdraw(receive->call->engine, &receive->claim);
    discard(arrival);
    transfer_finish(receive, channel, counted);
}

/* Python needs all of such a message before it can act. */
static bool is_descriptor(const arrival_t *arrival) {
    return arrival->is_indirect && arrival->size <= MAX_EAGER;
}

static void announce_claim(transfer_t *receive) {
    engine_raise(receive->call->engine, &receive->claim, MESSAGE_CLAIMED, receive->call->owner);
}

void arrival_progress(arrival_t *arrival) {
    transfer_t *receive = arrival->receive;
    if (arrival->state == ARRIVAL_LOOSE) {
        discard(arrival);
    } else if (landing_receive(arrival)) {
        if (arrival->stash) store(receive, 0, arrival->stash, arrival->received);
        engine_of(arrival)->effort += arrival->stash ? arrival->received : 0;
        drop_stash(arrival);
        if (arrival_is_complete(arrival)) conclude(receive, arrival->size);
    } else if (receive && is_descriptor(arrival) && arrival_is_complete(arrival)) {
        announce_claim(receive);
    }
}

/* The receive stays unfinished until Python has failed its call. */
static void misfit(transfer_t *receive, trouble_kind kind) {
    arrival_t *arrival = receive->arrival;
    call_report(receive->call, (trouble_t){.kind = kind,
                                           .channel = arrival->channel,
                                           .theirs = arrival->envelope,
                                           .number = arrival->number,
                                           .our_size = receive->size,
                                           .their_size = arrival->size});
    receive_reject(receive);
}

static void report(const transfer_t *receive, trouble_kind kind) {
    arrival_t *arrival = receive->arrival;
    call_report(receive->call,
                (trouble_t){.kind = kind, .channel = arrival->channel, .theirs = arrival->envelope});
}

/* With a receipt, so that a `recv` that is cancelled puts the loss back like a message. */
static void report_loss(transfer_t *receive) {
    report(receive, DATA_LOST);
    write_receipt(receive);
    receive_reject(receive);
}

void arrival_lose(arrival_t *arrival) {
    arrival->is_lost = true;
    drop_stash(arrival);
    if (arrival->receive) report_loss(arrival->receive);
}

static void land(transfer_t *receive) {
    arrival_t *arrival = receive->arrival;
    if (receive->size != arrival->size) return misfit(receive, MISFIT_SIZE);
    receive->state = RECEIVE_LANDING;
    if (arrival->awaits_grant) {
        channel_grant(arrival);
    } else if (!is_in_mid_frame(arrival)) { /* in mid-frame the stash may end in half an element */
        arrival_progress(arrival);
    } else if (!arrival->received) {
        drop_stash(arrival);
    }
}

static bool same_signature(const envelope_t *a, const envelope_t *b) {
    return a->signature_length == b->signature_length &&
           !memcmp(envelope_signature(a), envelope_signature(b), a->signature_length);
}

static void bind(arrival_t *arrival, transfer_t *receive) {
    const envelope_t *expected = receive->call->expected;
    arrival->state = ARRIVAL_BOUND;
    arrival->receive = receive;
    receive->arrival = arrival;
    if (arrival->is_lost) return report_loss(receive);
    if (expected && !same_signature(expected, arrival->envelope)) return misfit(receive, MISFIT_TYPE);
    if (!receive->claims && !arrival->is_indirect) return land(receive);
    receive->state = RECEIVE_CLAIMED;
    if (is_descriptor(arrival) && arrival->awaits_grant) channel_grant(arrival); /* it had found no credit */
    if (!make_stash(arrival)) return receive_reject(receive);
    if (!is_descriptor(arrival) || arrival_is_complete(arrival)) announce_claim(receive);
}

void receive_accept(transfer_t *receive, char *data, size_t size) {
    receive->data = data;
    receive->size = size;
    if (receive->arrival) land(receive);
}

void receive_settle(transfer_t *receive) {
    if (receive->arrival) conclude(receive, 0);
}

void receive_reject(transfer_t *receive) {
    if (receive->arrival) discard(receive->arrival);
    receive->arrival = NULL;
}

/* Mailboxes */

static bool pairs(const transfer_t *receive, const arrival_t *arrival) {
    return receive->strand == arrival->strand && (receive->channel == arrival->channel || !receive->channel);
}

static transfer_t *first_receive(mailbox_t *mailbox, const arrival_t *arrival) {
    list_for_each(receive, &mailbox->posted, transfer_t, queued) {
        if (pairs(receive, arrival)) return receive;
    }
    return NULL;
}

/* With no `call`, in the lane's mailbox. If this succeeds, the lane may be gone. */
static bool match(arrival_t *arrival, ledger_t *ledger, lane_t *lane, call_t *call) {
    transfer_t *receive = first_receive(call ? call->mailbox : &lane->mailbox, arrival);
    transfer_t *of_any =
        ledger->any_lane && lane->is_open_to_any ? first_receive(&ledger->any_lane->mailbox, arrival) : NULL;
    if (of_any && (!receive || of_any->call->serial < receive->call->serial)) {
        receive = of_any;
        ledger_tidy(ledger, lane, NULL);
    }
    if (!receive) return false;
    list_remove(&receive->queued);
    bind(arrival, receive);
    return true;
}

/* `link` is the offset of the list's nodes in an arrival. One that is put back goes before later ones. */
static void insert_by_age(list_t *list, arrival_t *arrival, size_t link) {
    list_t *place = list->previous;
    while (place != list && ((arrival_t *)((char *)place - link))->serial > arrival->serial)
        place = place->previous;
    list_insert_after(place, (list_t *)((char *)arrival + link));
}

static void hold(arrival_t *arrival, ledger_t *ledger, lane_t *lane, call_t *call) {
    insert_by_age(call ? &call->own_mailbox.held : &lane->mailbox.held, arrival, offsetof(arrival_t, held));
    if (lane->is_open_to_any) insert_by_age(&ledger->open_to_any, arrival, offsetof(arrival_t, open_to_any));
    arrival->state = ARRIVAL_HELD;
    arrival->ledger = ledger;
    arrival->lane = lane;
    arrival->call = call;
    arrival->channel->unmatched += arrival->awaits_grant;
}

static void unhold(arrival_t *arrival) {
    list_remove(&arrival->held);
    if (arrival->lane->is_open_to_any) list_remove(&arrival->open_to_any);
    arrival->channel->unmatched -= arrival->awaits_grant;
}

static arrival_t *first_held(const transfer_t *receive) {
    call_t *call = receive->call;
    if (call->lane == call->ledger->any_lane) {
        list_for_each(arrival, &call->ledger->open_to_any, arrival_t, open_to_any) {
            if (pairs(receive, arrival)) return arrival;
        }
        return NULL;
    }
    list_for_each(arrival, &call->mailbox->held, arrival_t, held) {
        if (pairs(receive, arrival)) return arrival;
    }
    return NULL;
}

void receive_post(transfer_t *receive) {
    call_t *call = receive->call;
    channel_t *channel = receive->channel;
    receive->state = RECEIVE_POSTED;
    if (channel) channel->receives++;
    arrival_t *arrival = first_held(receive);
    if (arrival) {
        unhold(arrival);
        if (arrival->lane != call->lane) ledger_tidy(call->ledger, arrival->lane, NULL);
        return bind(arrival, receive);
    }
    list_append(&call->mailbox->posted, &receive->queued);
    if (channel && ledger_has_abandoned(call->ledger, channel, call->envelope)) {
        call_report(call, (trouble_t){.kind = ABANDONED, .channel = channel});
    } else if (channel ? ledger_has_lost(call->ledger, channel) : call->ledger->departed) {
        call_report(call, (trouble_t){.kind = STRANDED, .channel = channel});
    } else if (call->is_probed && channel) {
        call_report(call, (trouble_t){.kind = WAITING, .channel = channel});
    }
}

static void stray(arrival_t *arrival) {
    if (arrival->channel->is_closed || !make_stash(arrival)) return discard(arrival);
    arrival->state = ARRIVAL_STRAY;
    arrival->channel->strays++;
    engine_raise(engine_of(arrival), &arrival->strayed, MESSAGE_STRAYED, arrival->channel->owner);
}

static void turn_away(arrival_t *arrival) { arrival->awaits_grant ? stray(arrival) : discard(arrival); }

void mailbox_empty(mailbox_t *mailbox, channel_t *sender) {
    list_for_each(arrival, &mailbox->held, arrival_t, held) {
        if (sender && arrival->channel != sender) continue;
        unhold(arrival);
        if (arrival->call) { /* which may have been renumbered */
            arrival->sequence = arrival->call->sequence;
            arrival->epoch = arrival->ledger->epoch;
        }
        turn_away(arrival);
    }
}

void arrival_withdraw(arrival_t *arrival) {
    transfer_t *receive = arrival->receive;
    channel_forget(arrival);
    if (arrival->state == ARRIVAL_STRAY) {
        arrival->is_withdrawn = true;
    } else if (arrival->state == ARRIVAL_HELD) {
        arrival_t was = *arrival;
        unhold(arrival);
        discard(arrival);
        ledger_tidy(was.ledger, was.lane, was.call);
    } else if (receive) {
        report(receive, WITHDRAWN);
        receive_reject(receive);
    } else {
        discard(arrival);
    }
}

/* Putting back. A `recv` that is cancelled loses no message. */

static void copy_back(char *stash, const char *data, const pieces_t *pieces, size_t size) {
    if (size) pieces ? pieces_gather(pieces, 0, stash, size) : (void)memcpy(stash, data, size);
}

/* Its bytes so far are in its stash. False without memory, which leaves it to the caller. */
static bool put_back(arrival_t *arrival, ledger_t *ledger) {
    lane_t *lane = ledger_lane(ledger, arrival->envelope);
    if (lane && !match(arrival, ledger, lane, NULL)) hold(arrival, ledger, lane, NULL);
    return lane;
}

static bool is_unwanted(ledger_t *ledger, channel_t *channel, const envelope_t *envelope) {
    return ledger->is_closed || ledger_has_abandoned(ledger, channel, envelope);
}

static void unbind(transfer_t *receive) {
    arrival_t *arrival = receive->arrival;
    ledger_t *ledger = receive->call->ledger;
    bool was_stashed = arrival->stash;
    arrival->receive = NULL;
    if (is_unwanted(ledger, arrival->channel, arrival->envelope)) return turn_away(arrival);
    if (!make_stash(arrival)) return discard(arrival);
    if (!was_stashed) copy_back(arrival->stash, receive->data, receive->pieces, arrival->received);
    if (put_back(arrival, ledger)) return;
    link_out_of_memory(arrival->channel->link);
    discard(arrival);
}

void receive_cancel(transfer_t *receive) {
    call_t *call = receive->call;
    list_remove(&receive->queued);
    engine_withdraw(call->engine, &receive->claim);
    receive->arrival && call->lane->is_for_messages ? unbind(receive) : receive_reject(receive);
    transfer_finish(receive, NULL, 0);
}

bool receipt_put_back(const receipt_t *receipt, ledger_t *ledger) {
    if (is_unwanted(ledger, receipt->channel, receipt->envelope)) return true;
    arrival_t *arrival = arrival_new(receipt->channel, receipt->envelope, receipt->size);
    if (!arrival) return false;
    arrival->is_lost = receipt->is_lost;
    arrival->serial = receipt->serial;
    if (!arrival->is_lost) {
        if (!(arrival->stash = engine_allocate(engine_of(arrival), arrival->size)))
            return discard(arrival), false;
        copy_back(arrival->stash, receipt->data, receipt->pieces, arrival->received = receipt->size);
    }
    return put_back(arrival, ledger) || (discard(arrival), false);
}

/* Routing */

static admission admit(arrival_t *arrival, ledger_t *ledger, uint64_t sequence) {
    if (ledger_has_abandoned(ledger, arrival->channel, arrival->envelope)) return TOO_LATE;
    lane_t *lane = ledger_lane(ledger, arrival->envelope);
    call_t *call = NULL;
    if (!lane) return NO_MEMORY;
    if (!lane->is_for_messages) {
        bool is_early = sequence >= lane->next_sequence;
        call = is_early ? ledger_early_call(ledger, lane, sequence) : lane_find_call(lane, sequence);
        if (!call) return is_early ? NO_MEMORY : TOO_LATE;
        if (!is_early && !call_is_running(call)) return TOO_LATE;
        if (!is_early && !same_signature(call->envelope, arrival->envelope)) {
            call_report(
                call,
                (trouble_t){.kind = MISMATCHED, .channel = arrival->channel, .theirs = arrival->envelope});
            return TOO_LATE;
        }
    }
    if (match(arrival, ledger, lane, call)) return ADMITTED;
    channel_t *channel = arrival->channel;
    bool is_excess = arrival->awaits_grant && channel->unmatched >= channel->router->max_unmatched;
    if (is_excess || !make_stash(arrival)) {
        ledger_tidy(ledger, lane, call);
        return is_excess ? TOO_MANY : NO_MEMORY;
    }
    hold(arrival, ledger, lane, call);
    return ADMITTED;
}

void router_route(arrival_t *arrival) {
    channel_t *channel = arrival->channel;
    entry_t *entry = table_find(&channel->router->ledgers, arrival->envelope->context);
    ledger_t *ledger = entry ? container_of(entry, ledger_t, in_router) : NULL;
    bool is_numbered = *envelope_tag(arrival->envelope) != TAG_OF_MESSAGE;
    if (channel->strays || !ledger || ledger->is_closed || ledger_has_lost(ledger, channel) ||
        (is_numbered && arrival->epoch != ledger->epoch))
        return stray(arrival);
    admission verdict = admit(arrival, ledger, arrival->sequence);
    if (verdict == NO_MEMORY) link_out_of_memory(channel->link);
    if (verdict != ADMITTED) turn_away(arrival);
}

admission stray_admit(arrival_t *stray, ledger_t *ledger, uint64_t sequence) {
    channel_t *channel = stray->channel;
    if (stray->is_withdrawn) return stray_discard(stray), ADMITTED;
    admission verdict = admit(stray, ledger, sequence);
    channel->strays -= verdict == ADMITTED;
    if (verdict == NO_MEMORY) link_out_of_memory(channel->link);
    return verdict;
}

void stray_discard(arrival_t *stray) {
    stray->channel->strays--;
    discard(stray);
}

bool router_lets_pass(channel_t *channel, header_t *header) {
    router_t *router = channel->router;
    if (channel->is_loopback) return true;
    if (router->is_shut) return false;
    if (router->allowance < 0 || !header) return true;
    if (header->length < router->allowance) {
        router->allowance -= header->length;
        return true;
    }
    if (header->length > router->allowance)
        header->length = router->allowance - router->allowance % PAYLOAD_UNIT;
    router->allowance -= header->length;
    router->is_shut = true;
    engine_raise(router->engine, &router->spent, ALLOWANCE_SPENT, router->owner);
    return header->length;
}
