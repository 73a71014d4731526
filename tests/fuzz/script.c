/* An input is a run of actions, each a letter and its arguments. Arguments are a byte each, and wrap round.
 *
 *   F  port, length (2 bytes), bytes    the peer sends these
 *   Z  port, length (2 bytes)           it sends 16 zeros for each of `length`
 *   O  call, context, tag, signature    the rank makes a call
 *   P  call, kind, peer, size (2 bytes), flags    which posts a step
 *   L  call                             and whose coroutine returns
 *   C  call                             it is cancelled
 *   T                                   the loop turns
 *   B  port                             the link borrows payloads from now on
 *   S  port                             it is stuck
 *   U  port                             it catches up
 *   X  port                             it is cut
 *   N                                   the resumable link gets a new connection
 *   W                                   the striped link gets a third stripe
 *   E  peer                             its window doubles
 *   G  context, tag                     a lane starts its next generation
 *   A  context, tag, peer, undo         a tag's messages with that peer are abandoned, or no longer
 *   R  context                          the context enters its next epoch
 *   Q  context                          it is closed
 *   V  port                             the frame that is arriving there turns out to be spoilt
 *   M  count                            the engine runs out of memory once, after so many allocations
 */
#include "harness.h"

enum { REDUCES = 1, IN_PLACE = 2, INDIRECT = 4, LARGE = 8, OTHER_STRAND = 16, INCOMING_FIRST = 32 };
enum { SCATTERED = 64 };
/* Enough to exceed the window. More would only slow the search. */
enum { MOST_ZEROS = WINDOW + 2 * MAX_EAGER };

static const char *const TAGS[] = {"m#0", "m#1", "c#0", "c#1", "u#0", "m*"};
static const char *const SIGNATURES[] = {"", "a", "b"};
static const char ZEROS[PAYLOAD_UNIT << 16];

typedef struct {
    const uint8_t *next, *end;
    size_t zeros_left;
} script_t;

static size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

static unsigned take(script_t *script, unsigned limit) {
    return script->next < script->end ? *script->next++ % limit : 0;
}

#define take_one_of(script, choices) (choices)[take(script, sizeof(choices) / sizeof *(choices))]

static size_t take_length(script_t *script) {
    size_t low = take(script, 256);
    return low | take(script, 256) << 8;
}

/* It touches what a real kernel on elements of PAYLOAD_UNIT bytes would. */
static void reduce(void *out, const void *a, const void *b, size_t count) {
    check_readable(b, count * PAYLOAD_UNIT);
    memmove(out, a, count * PAYLOAD_UNIT);
}

static void feed(script_t *script, bool zeros) {
    int port = take(script, PORTS);
    size_t length = take_length(script);
    if (zeros) {
        length = smaller(length * PAYLOAD_UNIT, script->zeros_left);
        script->zeros_left -= length;
        rank_feed(port, ZEROS, length);
    } else {
        length = smaller(length, script->end - script->next);
        rank_feed(port, (const char *)script->next, length);
        script->next += length;
    }
}

static void open_call(script_t *script) {
    int call = take(script, CALLS), context = take(script, CONTEXTS);
    const char *tag = take_one_of(script, TAGS);
    rank_open(call, context, tag, take_one_of(script, SIGNATURES));
}

static void post(script_t *script) {
    int call = take(script, CALLS);
    step_t step = {take(script, STEP_CLAIM + 1)};
    int peer = take(script, PEERS + 1);
    size_t size = take_length(script);
    unsigned flags = take(script, 256);
    if (flags & LARGE) size += MAX_EAGER - PAYLOAD_UNIT;
    if (flags & REDUCES && step.kind != STEP_CLAIM) {
        step.kernel = reduce;
        step.dst_itemsize = PAYLOAD_UNIT;
        size -= size % PAYLOAD_UNIT;
    }
    step.to = rank_channel(peer % PEERS);
    step.from = peer < PEERS ? step.to : NULL;
    step.src_size = step.dst_size = size;
    step.is_indirect = flags & INDIRECT;
    step.incoming_first = flags & INCOMING_FIRST;
    rank_post(call, step, !!(flags & OTHER_STRAND), flags & IN_PLACE && step.kind == STEP_EXCHANGE,
              flags & SCATTERED && step.kind <= STEP_RECEIVE && !step.kernel && !step.is_indirect);
}

static void fence(script_t *script) {
    ledger_t *ledger = rank_ledger(take(script, CONTEXTS));
    const char *tag = take_one_of(script, TAGS);
    if (*tag == TAG_OF_MESSAGE || ledger->is_closed) return;
    envelope_t *name = envelope_new(ledger->context, tag, strlen(tag), "", 0);
    ledger_fence(ledger_lane(ledger, name));
    envelope_release(name);
}

static void abandon(script_t *script) {
    ledger_t *ledger = rank_ledger(take(script, CONTEXTS));
    const char *tag = take_one_of(script, TAGS);
    channel_t *channel = rank_channel(take(script, PEERS));
    if (*tag != TAG_OF_MESSAGE || ledger->is_closed) return;
    envelope_t *name = envelope_new(ledger->context, tag, strlen(tag), "", 0);
    if (take(script, 2)) {
        ledger_forget_abandoned(ledger, channel, name);
    } else {
        ledger_abandon(ledger, channel, name);
    }
    envelope_release(name);
}

static void enlarge(channel_t *channel) { channel_enlarge_window(channel, 2 * channel->window); }

static void act(script_t *script) {
    switch (take(script, 256)) {
    case 'F': feed(script, false); break;
    case 'Z': feed(script, true); break;
    case 'O': open_call(script); break;
    case 'P': post(script); break;
    case 'L': rank_leave(take(script, CALLS)); break;
    case 'C': rank_cancel(take(script, CALLS)); break;
    case 'T': rank_turn(); break;
    case 'B': rank_port(take(script, PORTS))->borrows = true; break;
    case 'S': rank_port(take(script, PORTS))->is_full = true; break;
    case 'U': port_catch_up(rank_port(take(script, PORTS))); break;
    case 'X': link_end(&rank_port(take(script, PORTS))->link, (ending_t){PEER_GONE, "it was cut"}); break;
    case 'N': rank_redial(); break;
    case 'W': rank_widen(); break;
    case 'E': enlarge(rank_channel(take(script, PEERS))); break;
    case 'G': fence(script); break;
    case 'A': abandon(script); break;
    case 'R': ledger_renumber(rank_ledger(take(script, CONTEXTS))); break;
    case 'Q': ledger_close(rank_ledger(take(script, CONTEXTS))); break;
    case 'V': port_spoil(rank_port(take(script, PORTS))); break;
    case 'M': fail_allocation_after(take(script, 8)); break;
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    script_t script = {data, data + size, MOST_ZEROS};
    rank_begin();
    while (script.next < script.end) act(&script);
    rank_end();
    return 0;
}
