#include "link.h"

void link_open(link_t *link, engine_t *engine, sink_t *sink, const size_t *expected) {
    link->engine = engine;
    link->sink = sink;
    link->expected = expected;
    int error = link->ops->start ? link->ops->start(link) : 0;
    if (error) link_end(link, (ending_t){OUT_OF_MEMORY, .error = error});
    engine_attend(engine, link);
}

void link_stop(link_t *link) {
    if (link->has_ended) return;
    link->has_ended = true;
    if (link->engine) engine_ignore(link->engine, link);
    if (link->ops->stop) link->ops->stop(link);
}

void link_end(link_t *link, ending_t ending) {
    if (link->has_ended) return;
    if (!ending.link) ending.link = link;
    /* First, so that Python knows the cause before it hears of the loans that were not sent. */
    if (link->sink) link->sink->ops->ended(link->sink, ending);
    link_stop(link);
}

void link_drain(link_t *link) {
    if (link->has_ended) return;
    if (link->ops->drain) return link->ops->drain(link);
    for (int polls = 0; polls < MOST_DRAINING_POLLS && !link->has_ended && link->ops->poll(link);) polls++;
}

void link_hand_over(link_t *link, const header_t *header, const char *envelope, const char *payload) {
    sink_t *sink = link->sink;
    if (!sink->ops->begin(sink, header, envelope)) return;
    sink->ops->absorb(sink, payload, header->length);
    sink->ops->finish(sink);
}
