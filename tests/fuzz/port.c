#include <sanitizer/asan_interface.h>

#include "harness.h"

enum { FRAME_SIZE = 64 << 10 };

static port_t *port_of(link_t *link) { return container_of(link, port_t, link); }

void check_readable(const void *memory, size_t size) {
    const volatile char *forbidden = __asan_region_is_poisoned((void *)memory, size);
    if (forbidden) (void)*forbidden;
}

static bool borrow(port_t *port, transfer_t *transfer, const char *memory, size_t size) {
    check_readable(memory, size);
    if (!transfer || !port->borrows || port->loan_count == MOST_LOANS) return false;
    port->loans[port->loan_count++] = (typeof(*port->loans)){transfer, memory, size};
    return true;
}

static void give_back_all(port_t *port, bool sent) {
    while (port->loan_count) {
        typeof(*port->loans) loan = port->loans[--port->loan_count];
        check_readable(loan.memory, loan.size);
        port->link.sink->ops->returned(port->link.sink, loan.transfer, sent);
    }
}

static bool has_room(link_t *link, size_t size, bool urgent) {
    return !link->has_ended && !port_of(link)->is_full;
}

static bool write_frame(link_t *link, const header_t *head, const char *payload, transfer_t *loan) {
    assert(!link->has_ended && !header_fault(head));
    return borrow(port_of(link), loan, payload, head->length);
}

static uint32_t expose(link_t *link, uint32_t message, char *memory, size_t size, transfer_t *loan) {
    return memory && borrow(port_of(link), loan, memory, size);
}

static bool poll_link(link_t *link) { return false; }

static bool arm(link_t *link) { return true; }

static void stop(link_t *link) { give_back_all(port_of(link), false); }

/* With no `recall`, loans outlast their cancellation. */
static const struct link_ops PORT = {has_room, write_frame, poll_link, arm, .stop = stop, .expose = expose};

void port_init(port_t *port, size_t stretch) {
    *port = (port_t){{&PORT, .frame_size = FRAME_SIZE, .window = WINDOW, .stretch = stretch,
                      .placed_frame_size = stretch}};
}

void port_catch_up(port_t *port) {
    if (port->link.has_ended) return;
    give_back_all(port, true);
    port->is_full = false;
    port->link.sink->ops->resume(port->link.sink);
}

void port_spoil(port_t *port) {
    sink_t *sink = port->link.sink;
    if (!port->link.has_ended && port->deframer.in_frame && sink->ops->spoil) sink->ops->spoil(sink);
}
