/* All that the engine tells Python. Events wait in one queue, and are handled in the order in which they
 * arose, outside the lock. Whatever is rare is decided by their handlers.
 *
 * Most events lie inside the thing that they are about, so raising them cannot fail.
 */
#pragma once

#include "list.h"

typedef enum {
    /* kind              owner    what has happened                         what Python does                */
    CALL_ENDED,       /* call     nothing holds its buffers any more        retires it                      */
    CALL_IN_TROUBLE,  /* call     see `trouble_t`                           words the error and fails it    */
    CALL_STARVED,     /* call     there was no memory for its next step     fails it                        */
    MESSAGE_CLAIMED,  /* call     a receive has met bytes it cannot place   accepts or fetches them         */
    STEP_DONE,        /* step     work that a coroutine posted is done      resumes the coroutine           */
    NOTE_ARRIVED,     /* channel  see `note_t`                              decodes and heeds it            */
    MESSAGE_STRAYED,  /* channel  a message has no plain way to a mailbox   admits or refuses it            */
    LINK_WANTED,      /* channel  a transfer waits, and there is no link    dials                           */
    LINK_BROKEN,      /* channel  a resumable link has lost its connection  dials again                     */
    LINK_ENDED,       /* channel  see `ending_t`                            gives up the peer, or leaves    */
    ALLOWANCE_SPENT,  /* router   an injected fault is due                  kills or stalls the rank        */
} event_kind;

typedef struct {
    list_t queued;
    event_kind kind;
    void *owner; /* a Python object, which the engine never looks into */
} event_t;
