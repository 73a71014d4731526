/* Frames go straight from buffer to buffer, as function calls. Both ends have one engine. */
#pragma once

#include "link.h"

typedef struct inproc_link {
    link_t link;
    struct inproc_link *peer; /* itself, for the link of a rank to itself */
} inproc_link_t;

/* Needs no lock. */
void inproc_init(inproc_link_t *inproc, inproc_link_t *peer);
