#include "frames.h"

#include <stdlib.h>

#include "table.h"

_Static_assert(sizeof(header_t) == 40, "the header has no padding");
_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "headers travel as they lie in memory");

fault_t header_fault(const header_t *header) {
    bool starts_message = header->kind == EAGER || header->kind == OFFER;
    bool has_payload =
        header->kind == EAGER || header->kind == DATA || header->kind == NOTE || header->kind == LOST;
    if (header->kind < EAGER || header->kind > WIDTH) return "a frame of unknown kind";
    if (header->envelope_length > MAX_ENVELOPE) return "an envelope that is too long";
    if (header->envelope_length && !starts_message) return "an envelope where none belongs";
    if (header->slot >= ENVELOPE_SLOTS) return "a slot that there is not";
    if (header->length > (header->kind == NOTE ? MAX_NOTE : MAX_PAYLOAD)) return "a frame that is too long";
    if (header->length && !has_payload) return "a payload where none belongs";
    return NULL;
}

uint64_t hash_bytes(const char *bytes, size_t length) {
    uint64_t hash = length, word;
    for (; length >= sizeof word; bytes += sizeof word, length -= sizeof word) {
        memcpy(&word, bytes, sizeof word);
        hash = (hash << 5 ^ hash >> 59 ^ word) * 0x9e3779b97f4a7c15;
    }
    for (word = 0; length; length--) word = word << 8 | (uint8_t)*bytes++;
    return mix(hash ^ word);
}

fault_t envelope_parse(envelope_t *envelope) {
    atomic_init(&envelope->references, 1);
    if (envelope->length < ENVELOPE_PREFIX) return "an envelope that is too short";
    memcpy(&envelope->context, envelope->bytes, sizeof envelope->context);
    memcpy(&envelope->tag_length, envelope->bytes + sizeof envelope->context, sizeof envelope->tag_length);
    int signature_length = envelope->length - ENVELOPE_PREFIX - envelope->tag_length;
    if (!envelope->tag_length || signature_length < 0) return "an envelope with no tag";
    if (envelope->tag_length > MAX_TAG || signature_length > MAX_SIGNATURE)
        return "a tag or signature that is too long";
    envelope->signature_length = signature_length;
    envelope->hash = hash_bytes(envelope->bytes, envelope->length);
    envelope->tag_hash = hash_bytes(envelope_tag(envelope), envelope->tag_length);
    return NULL;
}

envelope_t *envelope_new(uint64_t context, const char *tag, size_t tag_length, const char *signature,
                         size_t signature_length) {
    size_t length = ENVELOPE_PREFIX + tag_length + signature_length;
    envelope_t *envelope = malloc(sizeof *envelope + length);
    if (!envelope) return NULL;
    envelope->length = length;
    memcpy(envelope->bytes, &context, sizeof context);
    memcpy(envelope->bytes + sizeof context, &(uint16_t){tag_length}, sizeof(uint16_t));
    memcpy(envelope->bytes + ENVELOPE_PREFIX, tag, tag_length);
    memcpy(envelope->bytes + ENVELOPE_PREFIX + tag_length, signature, signature_length);
    envelope_parse(envelope);
    return envelope;
}

void envelope_release(envelope_t *envelope) {
    if (envelope && atomic_fetch_sub_explicit(&envelope->references, 1, memory_order_acq_rel) == 1)
        free(envelope);
}
