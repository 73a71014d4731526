# The wire format. A frame is a header, then the tag and signature (together, its envelope), then
# `length` bytes of payload. Numbers are little-endian.
#
#   kind     envelope  payload     meaning
#   EAGER    yes       first part  a message of `size` bytes, paid for with credit
#   OFFER    yes       none        a message of `size` bytes that waits for its receive
#   GRANT    no        none        the offered `message` has met its receive: send it
#   DATA     no        next part   more of `message`
#   CANCEL   no        none        no more of `message` will come
#   CREDIT   no        none        nothing but the `credit` that every frame can return
#   NOTE     no        MessagePack anything rare: aborts, probes, news of deaths, farewells
#
# An OFFER to or from a GPU may be fetched in a side call, whose tags are m< and m>, rather than granted.
# With `strand` 1, that of a `send` can only be fetched.
#
# Over a link that writes into the peer's memory, a message is granted in stretches. Each GRANT then
# allows `size` more bytes, and its `strand` is the link's number for the place where they belong, or
# zero. The DATA of a stretch repeats that number.

from libc.stdint cimport uint8_t, uint16_t, uint32_t, uint64_t


cdef enum Kind:
    EAGER = 1
    OFFER
    GRANT
    DATA
    CANCEL
    CREDIT
    NOTE


cdef struct Header:
    uint8_t kind
    uint8_t epoch               # how often the sender has renumbered this context's calls
    uint16_t tag_length
    uint16_t signature_length
    uint16_t unused
    uint32_t length
    uint32_t credit
    uint32_t message            # the sender's number for a message of several frames
    uint32_t strand             # which of a call's concurrent coroutines it is for
    uint64_t size
    uint64_t context
    uint64_t sequence


cdef enum:
    MAX_TAG = 260
    MAX_SIGNATURE = 4096
    MAX_HEAD = 48 + MAX_TAG + MAX_SIGNATURE
    MAX_PAYLOAD = 1 << 20
    MAX_NOTE = 1 << 16
    # Payloads that more will follow are multiples of this, so no frame splits an element.
    PAYLOAD_UNIT = 16
    # The credit that each side starts with, and what a message costs beyond its bytes.
    WINDOW = 4 << 20
    MESSAGE_COST = 256
    MAX_EAGER = 1 << 20


cdef inline size_t envelope_length(const Header* header) noexcept:
    return header.tag_length + header.signature_length


cdef inline const char* header_fault(const Header* header) noexcept:
    """What is wrong with a header from the network, or NULL."""
    if not EAGER <= header.kind <= NOTE:
        return "a frame of unknown kind"
    if header.tag_length > MAX_TAG or header.signature_length > MAX_SIGNATURE:
        return "a tag or signature that is too long"
    if (header.tag_length > 0) != (header.kind == EAGER or header.kind == OFFER):
        return "a tag where none belongs, or none where one does"
    if header.length > <uint32_t>(MAX_NOTE if header.kind == NOTE else MAX_PAYLOAD):
        return "a frame that is too long"
    if header.length and header.kind != EAGER and header.kind != DATA and header.kind != NOTE:
        return "a payload where none belongs"
    return NULL
