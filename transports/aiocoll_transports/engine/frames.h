/* The wire format. A frame is a header, perhaps an envelope, and `length` bytes of payload. Numbers are
 * little-endian.
 *
 *   kind     payload      meaning
 *   EAGER    first part   a message of `size` bytes, paid for with credit
 *   OFFER    none         a message of `size` bytes that waits for its receive
 *   GRANT    none         the offered `message` has met its receive: send it
 *   DATA     next part    more of `message`
 *   CANCEL   none         no more of `message` will come
 *   CREDIT   none         the `credit` that every frame can return, and `size` more that enlarge the window
 *   NOTE     MessagePack  anything rare: aborts, probes, news of deaths, farewells
 *
 * Three more pass between the two ends of a link, and never reach its channel:
 *
 *   ACK      none         `sequence` frames have been read whole (resumable.h)
 *   LOST     a head       the header and envelope of a frame whose payload was lost (resumable.h)
 *   WIDTH    none         the sender has `size` stripes, and from now on uses `sequence` of them (stripes.h)
 *
 * An envelope says whose a message is: the context (8 bytes), the tag's length (2 bytes), the tag and the
 * signature. Each side of a channel remembers ENVELOPE_SLOTS of them. EAGER and OFFER name a slot, and carry
 * the envelope only if the slot holds another, so a repeated small call fits one cache line.
 *
 * An `indirect` message is not the bytes that its receive wants. A small one describes where they lie, and a
 * large one is an offer that cannot be granted. The engine hands the receive to Python, which fetches them.
 *
 * Over a link that writes into the peer's memory, a message is granted in stretches. Each GRANT then allows
 * `size` more bytes, and its `strand` is the link's number for the place where they belong, or zero. The
 * DATA of a stretch repeats that number.
 */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

enum { EAGER = 1, OFFER, GRANT, DATA, CANCEL, CREDIT, NOTE, ACK, LOST, WIDTH };

typedef struct {
    uint8_t kind;
    uint8_t epoch; /* how often the sender has renumbered this context's calls */
    uint16_t envelope_length;
    uint32_t length : 24, slot : 7, indirect : 1;
    uint32_t credit;
    uint32_t message; /* the sender's number for it */
    uint64_t strand;  /* which of a call's concurrent coroutines it is for */
    uint64_t size;
    uint64_t sequence;
} header_t;

enum {
    MAX_TAG = 260,
    MAX_SIGNATURE = 4096,
    ENVELOPE_PREFIX = 10,
    MAX_ENVELOPE = ENVELOPE_PREFIX + MAX_TAG + MAX_SIGNATURE,
    ENVELOPE_SLOTS = 32,
    MAX_PAYLOAD = 1 << 20,
    MAX_NOTE = 1 << 16,
    /* Payloads that more will follow are multiples of this, so no frame splits an element. */
    PAYLOAD_UNIT = 16,
    /* The credit that each side starts with, and what a message costs beyond its bytes and its envelope. */
    WINDOW = 4 << 20,
    MESSAGE_COST = 256,
    MAX_WINDOW = 64 << 20,
    MAX_EAGER = 1 << 20,
};

/* The first byte of a tag. Messages have no sequence, and the library's own upkeep is not counted. */
enum { TAG_OF_MESSAGE = 'm', TAG_OF_UPKEEP = 'u' };
/* The second byte of a message's tag, where it is not a user's: that of a `recv` of any of those, and of the
 * library's own messages. */
enum { ANY_TAG = '*', OWN_TAG = '!' };

/* What a peer has done wrong, to follow "it broke the protocol by sending"; or null. */
typedef const char *fault_t;

static inline size_t head_length(const header_t *header) { return sizeof *header + header->envelope_length; }

fault_t header_fault(const header_t *header);

/* It never changes once it is made, and any thread may drop a reference. */
typedef struct {
    atomic_size_t references;
    uint64_t hash, tag_hash, context;
    uint16_t length, tag_length, signature_length;
    char bytes[]; /* as on the wire */
} envelope_t;

/* Null without memory. The lengths must be within their limits. */
envelope_t *envelope_new(uint64_t context, const char *tag, size_t tag_length, const char *signature,
                         size_t signature_length);
/* Fills in an envelope whose `bytes` and `length` have come from a peer. */
fault_t envelope_parse(envelope_t *envelope);
void envelope_release(envelope_t *envelope);
uint64_t hash_bytes(const char *bytes, size_t length);

static inline envelope_t *envelope_retain(envelope_t *envelope) {
    atomic_fetch_add_explicit(&envelope->references, 1, memory_order_relaxed);
    return envelope;
}

static inline const char *envelope_tag(const envelope_t *envelope) {
    return envelope->bytes + ENVELOPE_PREFIX;
}

static inline const char *envelope_signature(const envelope_t *envelope) {
    return envelope_tag(envelope) + envelope->tag_length;
}

static inline bool tags_equal(const envelope_t *a, const envelope_t *b) {
    return a == b || (a->tag_length == b->tag_length && !memcmp(envelope_tag(a), envelope_tag(b), a->tag_length));
}

/* Hashes only find candidates: the bytes decide. */
static inline bool envelopes_equal(const envelope_t *a, const envelope_t *b) {
    return a == b || (a->hash == b->hash && a->length == b->length && !memcmp(a->bytes, b->bytes, a->length));
}
