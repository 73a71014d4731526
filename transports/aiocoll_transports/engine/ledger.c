#include "ledger.h"

#include <stdlib.h>

#include "matching.h"

typedef struct {
    entry_t in_table;
    channel_t *channel;
    envelope_t *name;
} abandoned_t;

void ledger_init(ledger_t *ledger, router_t *router, uint64_t context) {
    *ledger = (ledger_t){.router = router, .context = context};
    list_init(&ledger->lanes);
    list_init(&ledger->peers);
    list_init(&ledger->open_to_any);
}

/* Lanes and peers come from malloc, not from the engine, so that they can be freed without the lock. */
static void *allocate(ledger_t *ledger, size_t size) {
    void *memory = malloc(size);
    return memory ? memory : reserve_realloc(ledger->router->engine->reserve, NULL, size);
}

static void free_lane(ledger_t *ledger, lane_t *lane) {
    table_remove(&ledger->lanes_by_tag, &lane->in_table);
    list_remove(&lane->in_ledger);
    if (lane == ledger->any_lane) ledger->any_lane = NULL;
    envelope_release(lane->name);
    free(lane);
}

static void free_abandoned(entry_t *entry) {
    abandoned_t *abandoned = container_of(entry, abandoned_t, in_table);
    envelope_release(abandoned->name);
    free(abandoned);
}

void ledger_destroy(ledger_t *ledger) {
    list_for_each(lane, &ledger->lanes, lane_t, in_ledger) free_lane(ledger, lane);
    table_take_all(&ledger->peers_by_channel);
    list_for_each(peer, &ledger->peers, peer_t, in_ledger) free(peer);
    for (entry_t *entry = table_take_all(&ledger->abandoned), *next; entry; entry = next) {
        next = entry->next;
        free_abandoned(entry);
    }
}

/* Lanes and their calls */

lane_t *ledger_find_lane(ledger_t *ledger, const envelope_t *name) {
    entry_t *entry = table_find(&ledger->lanes_by_tag, name->tag_hash);
    for (; entry; entry = table_match(entry->next, name->tag_hash)) {
        lane_t *lane = container_of(entry, lane_t, in_table);
        if (tags_equal(lane->name, name)) return lane;
    }
    return NULL;
}

lane_t *ledger_lane(ledger_t *ledger, envelope_t *name) {
    lane_t *lane = ledger_find_lane(ledger, name);
    if (lane || !(lane = allocate(ledger, sizeof *lane))) return lane;
    *lane = (lane_t){.name = envelope_retain(name), .is_for_messages = *envelope_tag(name) == TAG_OF_MESSAGE};
    char kind = lane->is_for_messages && name->tag_length > 1 ? envelope_tag(name)[1] : OWN_TAG;
    lane->is_open_to_any = kind != OWN_TAG;
    if (kind == ANY_TAG && name->tag_length == 2) ledger->any_lane = lane;
    list_init(&lane->calls);
    mailbox_init(&lane->mailbox);
    list_append(&ledger->lanes, &lane->in_ledger);
    table_add(&ledger->lanes_by_tag, &lane->in_table, name->tag_hash);
    return lane;
}

call_t *lane_find_call(lane_t *lane, uint64_t sequence) {
    entry_t *entry = table_find(&lane->by_sequence, sequence);
    return entry ? container_of(entry, call_t, in_table) : NULL;
}

call_t *ledger_early_call(ledger_t *ledger, lane_t *lane, uint64_t sequence) {
    call_t *call = lane_find_call(lane, sequence);
    if (!call && (call = call_new(ledger, lane)))
        table_add(&lane->by_sequence, &call->in_table, call->sequence = sequence);
    return call;
}

call_t *ledger_open(ledger_t *ledger, envelope_t *envelope, pool_t *pool, void *owner) {
    lane_t *lane = ledger_lane(ledger, envelope);
    if (!lane) return NULL;
    call_t *call =
        lane->is_for_messages ? call_new(ledger, lane) : ledger_early_call(ledger, lane, lane->next_sequence);
    if (!call) return NULL;
    lane->next_sequence += !lane->is_for_messages;
    call_open(call, envelope, pool, owner);
    return call;
}

static void drop_if_unused(ledger_t *ledger, lane_t *lane) {
    if (lane_is_in_use(lane)) return;
    if (!lane->is_for_messages) return free_lane(ledger, lane);
    lane_t *earlier = ledger->kept_lane;
    ledger->kept_lane = lane;
    if (earlier && !lane_is_in_use(earlier) && earlier != lane) free_lane(ledger, earlier);
}

static void strike_off(call_t *call) {
    mailbox_empty(&call->own_mailbox, NULL);
    list_remove(&call->in_lane);
    if (!call->lane->is_for_messages) table_remove(&call->lane->by_sequence, &call->in_table);
}

void ledger_remove(call_t *call) {
    strike_off(call);
    if (call->owner) drop_if_unused(call->ledger, call->lane);
}

void ledger_tidy(ledger_t *ledger, lane_t *lane, call_t *early) {
    if (early && early->state == CALL_EARLY && list_is_empty(&early->own_mailbox.held)) call_retire(early);
    drop_if_unused(ledger, lane);
}

static void retire_early_calls(lane_t *lane, uint64_t below) {
    list_for_each(call, &lane->calls, call_t, in_lane) {
        if (call->state == CALL_EARLY && call->sequence <= below - 1) call_retire(call);
    }
}

void ledger_fence(lane_t *lane) {
    lane->next_sequence += CALLS_PER_GENERATION - lane->next_sequence % CALLS_PER_GENERATION;
    retire_early_calls(lane, lane->next_sequence);
}

void ledger_close(ledger_t *ledger) {
    ledger->is_closed = true;
    list_for_each(lane, &ledger->lanes, lane_t, in_ledger) {
        mailbox_empty(&lane->mailbox, NULL);
        retire_early_calls(lane, 0); /* which wraps round, to all */
    }
}

/* Renumbering */

uint64_t lane_floor(lane_t *lane) {
    uint64_t floor = lane->next_sequence;
    list_for_each(call, &lane->calls, call_t, in_lane)
        floor = call->sequence < floor ? call->sequence : floor;
    return floor;
}

uint64_t rebased(uint64_t sequence, uint64_t base) {
    bool same_generation = sequence / CALLS_PER_GENERATION == base / CALLS_PER_GENERATION;
    return sequence - (same_generation ? base : base - base % CALLS_PER_GENERATION);
}

void ledger_renumber(ledger_t *ledger) {
    ledger->epoch++;
    list_for_each(lane, &ledger->lanes, lane_t, in_ledger) {
        if (lane->is_for_messages) continue;
        table_take_all(&lane->by_sequence);
        list_for_each(call, &lane->calls, call_t, in_lane) {
            call->epoch = ledger->epoch;
            table_add(&lane->by_sequence, &call->in_table,
                      call->sequence = rebased(call->sequence, lane->next_base));
        }
        lane->next_sequence = rebased(lane->next_sequence, lane->next_base);
        lane->next_base = 0;
        drop_if_unused(ledger, lane);
    }
}

/* Abandoned tags */

static uint64_t key_of(channel_t *channel, const envelope_t *name) { return name->tag_hash ^ (uintptr_t)channel; }

entry_t *ledger_find_abandoned(ledger_t *ledger, channel_t *channel, const envelope_t *name) {
    entry_t *entry = table_find(&ledger->abandoned, key_of(channel, name));
    for (; entry; entry = table_match(entry->next, entry->key)) {
        abandoned_t *abandoned = container_of(entry, abandoned_t, in_table);
        if (abandoned->channel == channel && tags_equal(abandoned->name, name)) break;
    }
    return entry;
}

static bool is_affected(call_t *call, channel_t *channel, const envelope_t *name) {
    list_for_each(transfer, &call->transfers, transfer_t, in_call) {
        if (transfer->state == TRANSFER_OVER) continue;
        arrival_t *arrival = transfer_is_send(transfer) ? NULL : transfer->arrival;
        if ((arrival ? arrival->channel : transfer->channel) == channel &&
            tags_equal(arrival ? arrival->envelope : call->envelope, name))
            return true;
    }
    return false;
}

static void report_abandoned(lane_t *lane, channel_t *channel, envelope_t *name) {
    list_for_each(call, &lane->calls, call_t, in_lane) {
        if (is_affected(call, channel, name))
            call_report(call, (trouble_t){.kind = ABANDONED, .channel = channel, .theirs = name});
    }
}

bool ledger_abandon(ledger_t *ledger, channel_t *channel, envelope_t *name) {
    if (ledger_has_abandoned(ledger, channel, name)) return true;
    abandoned_t *abandoned = allocate(ledger, sizeof *abandoned);
    if (!abandoned) return false;
    *abandoned = (abandoned_t){.channel = channel, .name = envelope_retain(name)};
    table_add(&ledger->abandoned, &abandoned->in_table, key_of(channel, name));
    if (ledger->any_lane) report_abandoned(ledger->any_lane, channel, name);
    lane_t *lane = ledger_find_lane(ledger, name);
    if (!lane) return true;
    report_abandoned(lane, channel, name);
    mailbox_empty(&lane->mailbox, channel);
    drop_if_unused(ledger, lane);
    return true;
}

void ledger_forget_abandoned(ledger_t *ledger, channel_t *channel, const envelope_t *name) {
    entry_t *entry = ledger_find_abandoned(ledger, channel, name);
    if (!entry) return;
    table_remove(&ledger->abandoned, entry);
    free_abandoned(entry);
}

/* Peers */

static peer_t *find_peer(ledger_t *ledger, channel_t *channel) {
    entry_t *entry = table_find(&ledger->peers_by_channel, (uintptr_t)channel);
    return entry ? container_of(entry, peer_t, in_table) : NULL;
}

peer_t *ledger_peer(ledger_t *ledger, channel_t *channel) {
    peer_t *peer = find_peer(ledger, channel);
    if (peer || !(peer = allocate(ledger, sizeof *peer))) return peer;
    *peer = (peer_t){.channel = channel};
    list_append(&ledger->peers, &peer->in_ledger);
    table_add(&ledger->peers_by_channel, &peer->in_table, (uintptr_t)channel);
    return peer;
}

bool ledger_has_lost(ledger_t *ledger, channel_t *channel) {
    peer_t *peer = ledger->departed ? find_peer(ledger, channel) : NULL;
    return peer && peer->has_departed;
}

void ledger_count(call_t *call, channel_t *channel, int64_t sent, int64_t received) {
    call->bytes_sent += sent;
    call->bytes_received += received;
    peer_t *peer = ledger_peer(call->ledger, channel);
    if (!peer) return;
    peer->bytes_sent += sent;
    peer->bytes_received += received;
}
